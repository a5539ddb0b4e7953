package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Broker;
import io.coldlog.harness.Project;
import java.nio.file.Path;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests that the plugin refuses Kafka 3.8. Run it with {@code -Dkafka.version=3.8.1}, as {@code make test-full} does. */
class UnsupportedKafka {
    @TempDir
    Path dir;

    @Test
    void theBrokerStopsAtStartUpWithTheReason() throws Exception {
        var settings = Broker.coldlogSettings("unix:" + dir.resolve("coldlog.sock"));
        try (var broker =
                new Broker(Project.kafkaVersion(), dir.resolve("kafka"), dir.resolve("broker.log"), settings)) {
            assertThrows(AssertionError.class, broker::start);
            String log = broker.logSince(0);
            assertTrue(
                    log.contains("version, 3.8.1. Up to Kafka 3.8, failed uploads count against retention.bytes"), log);
        }
    }
}
