package io.coldlog.e2e;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Sidecar;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogMetadataManager;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;

/** Both packaged managers and their sidecar, for tests that call them directly as a broker would. */
final class PackagedPlugins implements AutoCloseable {
    final Sidecar sidecar;
    final String address;
    final RemoteStorageManager storage = load("ColdlogStorageManager", RemoteStorageManager.class);
    final RemoteLogMetadataManager metadata = load("ColdlogMetadataManager", RemoteLogMetadataManager.class);
    private final Path dir;

    PackagedPlugins(Archive archive, Path dir) throws Exception {
        this.dir = dir;
        sidecar = new Sidecar(archive, dir, dir.resolve("sidecar.log"));
        address = sidecar.start("unix:" + dir.resolve("s"), List.of(dir));
        storage.configure(Map.of("address", address));
        metadata.configure(Map.of("address", address));
    }

    static <T> T load(String name, Class<T> kind) throws ReflectiveOperationException {
        return PackagedPluginTest.JAR
                .loadClass("io.coldlog.kafka." + name)
                .asSubclass(kind)
                .getConstructor()
                .newInstance();
    }

    void copy(RemoteLogSegmentMetadata segment, byte[] log) throws Exception {
        Path empty = Files.write(dir.resolve("empty"), new byte[0]);
        Path file = Files.write(dir.resolve("segment.log"), log);
        storage.copyLogSegmentData(
                segment, new LogSegmentData(file, empty, empty, Optional.empty(), empty, ByteBuffer.allocate(0)));
    }

    @Override
    public void close() throws IOException {
        sidecar.close();
        storage.close();
        metadata.close();
    }
}
