package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.apache.kafka.common.config.ConfigException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.NullAndEmptySource;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests the parsing of the {@code address} setting. */
class AddressTest {
    @Test
    void parsesUnixAndTcpAddresses() {
        assertEquals(
                "/run/cold log.sock", ((Address.Unix) Address.parse("rsm.config.", "unix:/run/cold log.sock ")).path);
        assertEquals("/run/s", ((Address.Unix) Address.parse("rsm.config.", "unix:///run/s")).path);
        assertEquals("data/s", ((Address.Unix) Address.parse("rsm.config.", "unix:data/s")).path);
        assertEquals("localhost", ((Address.Tcp) Address.parse("rsm.config.", "localhost:7070")).host);
        assertEquals("[::1]", ((Address.Tcp) Address.parse("rsm.config.", "[::1]:7070")).host);
        assertEquals(7070, ((Address.Tcp) Address.parse("rsm.config.", "[::1]:7070")).port);
    }

    @ParameterizedTest
    @NullAndEmptySource
    @ValueSource(
            strings = {"localhost", ":1", "localhost:0", "localhost:65536", "http://localhost:1", "/run/s", "unix:"})
    void anInvalidAddressNamesTheSetting(String setting) {
        String message = assertThrows(ConfigException.class, () -> Address.parse("rsm.config.", setting))
                .getMessage();
        assertTrue(message.contains("rsm.config.address"), message);
    }

    @Test
    void rejectsASocketPathThatIsTooLong() {
        assertThrows(ConfigException.class, () -> Address.parse("rsm.config.", "unix:/" + "a".repeat(107)));
    }
}
