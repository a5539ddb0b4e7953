package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Project;
import java.util.List;
import java.util.zip.ZipEntry;
import java.util.zip.ZipFile;
import org.junit.jupiter.api.Test;

/**
 * Tests that a broker loads the packaged jar through {@code remote.log.storage.manager.class.path}, without conflicts.
 */
class PluginLoadingTest extends BrokerTest {
    @Test
    void thePluginLogsThroughTheBrokersLogger() throws Exception {
        String log = broker.logSince(0);
        assertTrue(log.contains("Kafka version: " + Project.kafkaVersion()));
        // Epoll shows that the native library still loads after relocation.
        String transport = System.getProperty("os.name").equals("Linux") ? "EPOLL" : "NIO";
        String line = "INFO Tiering through the coldlog sidecar at unix:%s (%s) (%s)"
                .formatted(stack.socket(), transport, "io.coldlog.kafka.ColdlogStorageManager");
        assertTrue(log.contains(line), line);
        assertEquals(
                List.of(), log.lines().filter(text -> text.startsWith("SLF4J")).toList());
    }

    @Test
    void everyBundledLibraryIsRelocated() throws Exception {
        try (var jar = new ZipFile(Project.pluginJar().toFile())) {
            List<String> unrelocated = jar.stream()
                    .map(ZipEntry::getName)
                    .filter(name -> name.matches(".*\\.(class|so)|META-INF/services/.+"))
                    .filter(name -> !name.matches("(META-INF/services/|META-INF/native/lib)?io.coldlog.*"))
                    .toList();
            assertEquals(List.of(), unrelocated);
        }
    }
}
