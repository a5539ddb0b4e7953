package io.coldlog.bench;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;

/**
 * A storage plugin that does the least work that Kafka's interface allows, and so gives the upper bound for any plugin.
 * It maps its segments and touches their pages when the broker starts. A fetch then only copies from memory into the
 * broker's buffer, with no system call and no checksum.
 */
public final class NoCostStorageManager implements RemoteStorageManager {
    private static final String LOG = "LOG";

    private final Map<Uuid, ByteBuffer> logs = new ConcurrentHashMap<>();
    private Path dir;

    /** Creates the plugin. The broker calls this. */
    public NoCostStorageManager() {}

    @Override
    public void configure(Map<String, ?> configs) {
        dir = Path.of(configs.get("dir").toString());
        try (var files = Files.newDirectoryStream(Files.createDirectories(dir), "*." + LOG)) {
            for (Path log : files) {
                logs.put(Uuid.fromString(log.getFileName().toString().replace("." + LOG, "")), map(log));
            }
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    @Override
    public Optional<CustomMetadata> copyLogSegmentData(RemoteLogSegmentMetadata segment, LogSegmentData data)
            throws RemoteStorageException {
        try {
            Files.copy(data.offsetIndex(), file(segment, IndexType.OFFSET));
            Files.copy(data.timeIndex(), file(segment, IndexType.TIMESTAMP));
            if (data.transactionIndex().isPresent()) {
                Files.copy(data.transactionIndex().get(), file(segment, IndexType.TRANSACTION));
            }
            Files.copy(data.producerSnapshotIndex(), file(segment, IndexType.PRODUCER_SNAPSHOT));
            Files.copy(new BufferStream(data.leaderEpochIndex().duplicate()), file(segment, IndexType.LEADER_EPOCH));
            logs.put(id(segment), map(Files.createLink(file(segment, LOG), data.logSegment())));
            return Optional.empty();
        } catch (IOException e) {
            throw new RemoteStorageException(e);
        }
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start) throws RemoteStorageException {
        return fetchLogSegment(segment, start, segment.segmentSizeInBytes() - 1);
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start, int last)
            throws RemoteStorageException {
        ByteBuffer log = logs.get(id(segment));
        if (log == null) {
            throw new RemoteResourceNotFoundException(file(segment, LOG) + " does not exist");
        }
        return new BufferStream(log.slice(start, Math.min(last, log.limit() - 1) + 1 - start));
    }

    @Override
    public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        Path index = file(segment, type);
        if (!Files.exists(index)) {
            throw new RemoteResourceNotFoundException(index + " does not exist");
        }
        try {
            return Files.newInputStream(index);
        } catch (IOException e) {
            throw new RemoteStorageException(e);
        }
    }

    @Override
    public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        logs.remove(id(segment));
        try (var files = Files.newDirectoryStream(dir, id(segment) + ".*")) {
            for (Path file : files) {
                Files.delete(file);
            }
        } catch (IOException e) {
            throw new RemoteStorageException(e);
        }
    }

    @Override
    public void close() {}

    private static Uuid id(RemoteLogSegmentMetadata segment) {
        return segment.remoteLogSegmentId().id();
    }

    private Path file(RemoteLogSegmentMetadata segment, Object extension) {
        return dir.resolve(id(segment) + "." + extension);
    }

    private static ByteBuffer map(Path file) throws IOException {
        try (FileChannel channel = FileChannel.open(file)) {
            return channel.map(FileChannel.MapMode.READ_ONLY, 0, channel.size()).load();
        }
    }

    /** Reads a buffer. Kafka's own class for this is internal, and moves between versions. */
    private static final class BufferStream extends InputStream {
        private final ByteBuffer buffer;

        BufferStream(ByteBuffer buffer) {
            this.buffer = buffer;
        }

        @Override
        public int read() {
            return buffer.hasRemaining() ? buffer.get() & 0xff : -1;
        }

        @Override
        public int read(byte[] into, int offset, int length) {
            if (length > 0 && !buffer.hasRemaining()) {
                return -1;
            }
            int count = Math.min(length, buffer.remaining());
            buffer.get(into, offset, count);
            return count;
        }
    }
}
