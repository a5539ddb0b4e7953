package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.common.config.ConfigException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class SidecarCommandTest {
    private static final LogDirs LOG_DIRS =
            new LogDirs(List.of(Path.of("/disk 1/log"), Path.of("/disk2/log")), Optional.of("5V-86eJS0SdS"));

    @Test
    void theSidecarGetsEveryLogDirAndADataDirBesideTheFirst() {
        SidecarCommand command = command(Map.of("store", " s3://logs/prod ", "broker.id", "1"));
        assertEquals("unix:/disk 1/coldlog-log/coldlog.sock", command.address.toString());
        assertTrue(command.builder.command().containsAll(List.of("--log-dir=/disk 1/log", "--log-dir=/disk2/log")));
        assertEquals("s3://logs/prod", command.builder.environment().get("COLDLOG_STORE"));
        assertFalse(command.builder.command().toString().contains("s3://"));
        assertEquals("broker-1-5V86eJ", command.builder.environment().get("COLDLOG_NAME"));
    }

    @Test
    void theDataDirAvoidsAFailedDiskAndThenStaysWhereItIs(@TempDir Path disks) throws Exception {
        var logDirs = new LogDirs(List.of(disks.resolve("1/log"), disks.resolve("2/log")), Optional.empty());
        for (String created : List.of("2", "2/coldlog-log", "1")) {
            Files.createDirectory(disks.resolve(created));
            var command =
                    SidecarCommand.fromSettings(Map.of("store", "/a"), logDirs).orElseThrow();
            assertTrue(command.builder.command().contains("--data-dir=" + disks.resolve("2/coldlog-log")), created);
        }
    }

    @Test
    void anAddressSelectsASeparateSidecar() {
        assertEquals(
                Optional.empty(), SidecarCommand.fromSettings(Map.of("address", "unix:/s", "store", "/a"), LOG_DIRS));
    }

    @Test
    void aWrongSettingIsNamed() {
        Map.<Map<String, String>, String>of(
                        Map.of(), "rsm.config.address",
                        Map.of("store", "/a", "config.file", "/b"), "not both",
                        Map.of("store", "/a", "data.directory", "/b"), "rsm.config.data.directory: no such setting",
                        Map.of("store", "/a", "data.dir", "/disk2/x/../log/coldlog"), "is in a log dir",
                        Map.of("store", "/a", "data.dir", "/" + "a".repeat(100)), "too long")
                .forEach((settings, expected) -> {
                    String message = assertThrows(ConfigException.class, () -> command(settings))
                            .getMessage();
                    assertTrue(message.contains(expected), message);
                });
    }

    @Test
    void aMissingOrUnrunnableProgramIsNamed(@TempDir Path dir) throws Exception {
        for (Path program : List.of(dir.resolve("missing"), Files.createFile(dir.resolve("not-executable")))) {
            SidecarCommand command = command(Map.of("store", "/a"));
            command.builder.command().set(0, program.toString());
            String message = assertThrows(ConfigException.class, () -> EmbeddedSidecar.start(command))
                    .getMessage();
            assertTrue(message.contains(program.toString()) && message.contains("beside the plugin's jar"), message);
            assertEquals(Optional.empty(), EmbeddedSidecar.runningAddress());
        }
    }

    private static SidecarCommand command(Map<String, String> settings) {
        return SidecarCommand.fromSettings(settings, LOG_DIRS).orElseThrow();
    }
}
