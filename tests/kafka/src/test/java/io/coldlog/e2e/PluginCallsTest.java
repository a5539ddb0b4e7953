package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;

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
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** The packaged plugin and the real sidecar, with the test in the broker's place. */
class PluginCallsTest {
    private static final int RECORDS = 3_000;
    private static final byte[] LOG = new Batches(2, "none", TimestampType.CREATE_TIME).write(0, RECORDS);
    private static final byte[] EPOCHS = "0\n1\n0 0\n".getBytes(UTF_8);
    private static final ClassLoader JAR = loadJar();

    private final RemoteLogSegmentMetadata segment = new RemoteLogSegmentMetadata(
            RemoteLogSegmentId.generateNew(new TopicIdPartition(Uuid.randomUuid(), 0, "direct")),
            0,
            RECORDS - 1,
            Batches.read(LOG).get(RECORDS - 1).timestamp(),
            1,
            0,
            LOG.length,
            Map.of(0, 0L));

    @TempDir
    Path dir;

    private Archive archive;
    private Sidecar sidecar;
    private RemoteStorageManager plugin;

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

    @ParameterizedTest
    @ValueSource(booleans = {true, false})
    void copyFetchAndDeleteNeedOnlyTheAddress(boolean unixSocket) throws Exception {
        connect(unixSocket ? "unix:" + dir.resolve("s") : "127.0.0.1:0", List.of(dir));
        copy(LOG);
        copy(LOG);

        assertArrayEquals(LOG, bytes(plugin.fetchLogSegment(segment, 0)));
        assertArrayEquals(
                Arrays.copyOfRange(LOG, 1_000_000, 2_500_001),
                bytes(plugin.fetchLogSegment(segment, 1_000_000, 2_500_000)));
        assertArrayEquals(EPOCHS, bytes(plugin.fetchIndex(segment, IndexType.LEADER_EPOCH)));
        assertArrayEquals(new byte[0], bytes(plugin.fetchIndex(segment, IndexType.OFFSET)));
        assertThrows(RemoteResourceNotFoundException.class, () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));

        plugin.deleteLogSegmentData(segment);
        plugin.deleteLogSegmentData(segment);
        assertEquals(List.of(), archive.topics());
        assertThrows(IOException.class, () -> bytes(plugin.fetchLogSegment(segment, 0)));
        assertThrows(RemoteResourceNotFoundException.class, () -> plugin.fetchIndex(segment, IndexType.OFFSET));
        assertThrowsExactly(RemoteStorageException.class, () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));
    }

    @ParameterizedTest
    @ValueSource(booleans = {true, false})
    void aCorruptSegmentIsRefusedAndKafkaMayCleanUp(boolean byPath) throws Exception {
        connect("127.0.0.1:0", byPath ? List.of(dir) : List.of());
        byte[] corrupt = LOG.clone();
        corrupt[1_000] ^= 1;

        String message = assertThrowsExactly(RemoteStorageException.class, () -> copy(corrupt))
                .getMessage();
        assertTrue(message.contains("INVALID_ARGUMENT"), message);
        assertEquals(List.of(), archive.topics());
    }

    @Test
    void anInterruptedFetchIsNeverAnAbsentIndex() throws Exception {
        connect("127.0.0.1:0", List.of(dir));
        copy(LOG);

        Thread.currentThread().interrupt();
        assertThrowsExactly(RemoteStorageException.class, () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));
        assertTrue(Thread.interrupted());
        assertArrayEquals(EPOCHS, bytes(plugin.fetchIndex(segment, IndexType.LEADER_EPOCH)));
    }

    private void connect(String listen, List<Path> logDirs) throws Exception {
        plugin.configure(Map.of("address", sidecar.start(listen, logDirs)));
    }

    private void copy(byte[] log) throws Exception {
        Path empty = Files.write(dir.resolve("empty"), new byte[0]);
        Path file = Files.write(dir.resolve("00000000000000000000.log"), log);
        plugin.copyLogSegmentData(
                segment, new LogSegmentData(file, empty, empty, Optional.empty(), empty, ByteBuffer.wrap(EPOCHS)));
    }

    private static byte[] bytes(InputStream stream) throws IOException {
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
