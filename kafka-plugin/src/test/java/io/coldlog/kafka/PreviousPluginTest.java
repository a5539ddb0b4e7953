package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotSame;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import java.util.zip.ZipEntry;
import java.util.zip.ZipOutputStream;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests how the previous plugin is loaded and configured. */
class PreviousPluginTest {
    private static final String NAME = FakePlugin.class.getName();
    /** This file and the manifest are also on the test's class path. */
    private static final String CLASS_FILE = NAME.replace('.', '/') + ".class";

    private static final String MANIFEST = "META-INF/MANIFEST.MF";

    private final List<String> calls = new ArrayList<>();
    private final List<ClassLoader> contexts = new ArrayList<>();
    private final Function<String, RemoteStorageException> script = call -> {
        calls.add(call);
        contexts.add(Thread.currentThread().getContextClassLoader());
        return call.equals("delete") ? new RemoteStorageException("down") : null;
    };

    @Test
    void thePluginReceivesItsSettingsAndTheBrokerId() throws Exception {
        var configs = Map.of(
                "address",
                "unix:/a",
                "broker.id",
                7,
                "node.id",
                7,
                "previous.class.name",
                NAME + " ",
                "previous.storage.bucket",
                "old",
                "previous.script",
                script);
        PreviousPlugin.load(configs).orElseThrow().close();
        assertEquals(List.of("configure {broker.id=7, node.id=7, storage.bucket=old}", "close"), calls);
    }

    @ParameterizedTest
    @ValueSource(strings = {"DIR/*", "DIR/old.JAR", "DIR/absent/*::DIR/absent.jar:DIR/*"})
    void thePluginsLoaderTakesPrecedenceAndIsTheContextLoaderOfEachCall(String path, @TempDir Path parent)
            throws Exception {
        Path dir = Files.createDirectory(parent.resolve("옛 plugin"));
        writeJar(dir.resolve("old.JAR"));
        ClassLoader before = Thread.currentThread().getContextClassLoader();
        var configs = Map.of(
                "previous.class.name", NAME,
                "previous.class.path", path.replace("DIR", dir.toString()),
                "previous.script", script);

        ClassLoader pluginLoader;
        try (var previous = PreviousPlugin.load(configs).orElseThrow()) {
            pluginLoader = previous.call(plugin -> plugin.getClass().getClassLoader());
            assertNotSame(FakePlugin.class.getClassLoader(), pluginLoader);
            var manifests = Collections.list(pluginLoader.getResources(MANIFEST));
            assertTrue(manifests.size() > 1 && manifests.get(0).toString().contains("old.JAR"), manifests::toString);
            assertEquals(manifests.get(0), pluginLoader.getResource(MANIFEST));
            assertThrows(
                    RemoteStorageException.class,
                    () -> previous.call(plugin -> {
                        plugin.deleteLogSegmentData(PluginFixture.SEGMENT);
                        return null;
                    }));
        }
        assertEquals(List.of(pluginLoader, pluginLoader, pluginLoader), contexts);
        assertSame(before, Thread.currentThread().getContextClassLoader());
    }

    @ParameterizedTest
    @CsvSource({
        "previous.class, a.B, rsm.config.previous.class.name: expected what remote.log.storage.manager.class.name",
        "previous.class.name, a.B, no such class in rsm.config.previous.class.path",
        "previous.class.name, java.lang.String, is not the broker's RemoteStorageManager",
        "previous.class.name, java.lang.Integer, cannot create the previous plugin",
        "previous.class.name, io.coldlog.kafka.FakePlugin, rejected its settings"
    })
    void aWrongSettingStopsTheBroker(String key, String value, String message) {
        try (var plugin = new ColdlogStorageManager()) {
            var configs = Map.of("address", "unix:/never/dialled", key, value);
            var failure = assertThrows(KafkaException.class, () -> plugin.configure(configs));
            assertTrue(failure.getMessage().contains(message), failure::toString);
        }
    }

    private static void writeJar(Path jar) throws IOException {
        try (var out = new ZipOutputStream(Files.newOutputStream(jar));
                var classFile = FakePlugin.class.getResourceAsStream("/" + CLASS_FILE)) {
            out.putNextEntry(new ZipEntry(MANIFEST));
            out.write("Manifest-Version: 1.0\n".getBytes(UTF_8));
            out.putNextEntry(new ZipEntry(CLASS_FILE));
            classFile.transferTo(out);
        }
    }
}
