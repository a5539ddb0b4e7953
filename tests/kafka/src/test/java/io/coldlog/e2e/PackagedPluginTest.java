package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Project;
import io.coldlog.harness.Sidecar;
import io.coldlog.harness.Store;
import java.io.IOException;
import java.io.InputStream;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.io.TempDir;

/** A base class for tests that call the packaged plugin directly, as a broker would, against a real sidecar. */
abstract class PackagedPluginTest {
    private static final int RECORDS = 3_000;
    static final byte[] LOG = new RecordBatchFormat(2, "none", TimestampType.CREATE_TIME).write(0, RECORDS);
    static final byte[] EPOCHS = "0\n1\n0 0\n".getBytes(UTF_8);
    static final ClassLoader JAR = loadJar();

    final RemoteLogSegmentMetadata segment = new RemoteLogSegmentMetadata(
            RemoteLogSegmentId.generateNew(new TopicIdPartition(Uuid.randomUuid(), 0, "direct")),
            0,
            RECORDS - 1,
            RecordBatchFormat.read(LOG).get(RECORDS - 1).timestamp(),
            1,
            0,
            LOG.length,
            Map.of(0, 0L));

    @TempDir
    Path dir;

    Archive archive;
    Sidecar sidecar;
    RemoteStorageManager plugin;

    @BeforeEach
    void prepare() throws Exception {
        archive = new Archive(Store.of(SharedStack.STORE_KIND, dir), dir);
        sidecar = new Sidecar(archive, dir.resolve("sidecar"), dir.resolve("sidecar.log"));
        plugin = JAR.loadClass("io.coldlog.kafka.ColdlogStorageManager")
                .asSubclass(RemoteStorageManager.class)
                .getConstructor()
                .newInstance();
    }

    @AfterEach
    void stop() throws IOException {
        sidecar.close();
        plugin.close();
    }

    void copy(byte[] log) throws Exception {
        Path empty = Files.write(dir.resolve("empty"), new byte[0]);
        Path file = Files.write(dir.resolve("00000000000000000000.log"), log);
        plugin.copyLogSegmentData(
                segment, new LogSegmentData(file, empty, empty, Optional.empty(), empty, ByteBuffer.wrap(EPOCHS)));
    }

    static byte[] bytes(InputStream stream) throws IOException {
        try (stream) {
            return stream.readAllBytes();
        }
    }

    private static ClassLoader loadJar() {
        try {
            URL[] jar = {Project.pluginJar().toUri().toURL()};
            return new URLClassLoader(jar, PluginCallsTest.class.getClassLoader());
        } catch (IOException e) {
            throw new IllegalStateException(e);
        }
    }
}
