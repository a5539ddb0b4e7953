package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.apache.kafka.common.config.ConfigException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.NullAndEmptySource;
import org.junit.jupiter.params.provider.ValueSource;

class AddressTest {
    @Test
    void readsBothForms() {
        assertEquals(new Address.Unix("/run/cold log.sock"), Address.parse("unix:/run/cold log.sock "));
        assertEquals(new Address.Unix("/run/s"), Address.parse("unix:///run/s"));
        assertEquals(new Address.Unix("data/s"), Address.parse("unix:data/s"));
        assertEquals(new Address.Tcp("localhost", 7070), Address.parse("localhost:7070"));
        assertEquals(new Address.Tcp("[::1]", 7070), Address.parse("[::1]:7070"));
    }

    @ParameterizedTest
    @NullAndEmptySource
    @ValueSource(
            strings = {"localhost", ":1", "localhost:0", "localhost:65536", "http://localhost:1", "/run/s", "unix:"})
    void namesTheSettingWhenItIsWrong(String setting) {
        String message = assertThrows(ConfigException.class, () -> Address.parse(setting))
                .getMessage();
        assertTrue(message.contains("rsm.config.address"), message);
    }

    @Test
    void refusesAPathThatNoSocketCanHave() {
        assertThrows(ConfigException.class, () -> Address.parse("unix:/" + "a".repeat(107)));
    }
}
