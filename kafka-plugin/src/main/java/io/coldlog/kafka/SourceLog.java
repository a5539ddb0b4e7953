package io.coldlog.kafka;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import io.coldlog.internal.v1.LocalFile;
import io.coldlog.internal.v1.LogSource;
import io.coldlog.internal.v1.Streamed;
import java.io.Closeable;
import java.io.EOFException;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.zip.CRC32C;
import org.apache.kafka.common.utils.Utils;

/** The {@code .log} file of a segment being copied. It is opened at the start, because the broker may rename it. */
final class SourceLog implements Closeable {
    /** The chunk size. It is under half of G1's smallest region, so no chunk is a humongous object in the heap. */
    private static final int CHUNK_BYTES = 500 << 10;

    private final LocalFile file;
    private final long size;
    private final FileChannel channel;

    SourceLog(Path path, long size) throws IOException {
        LocalFile.Builder local =
                LocalFile.newBuilder().setPath(path.toAbsolutePath().toString());
        if (path.getFileSystem().supportedFileAttributeViews().contains("unix")) {
            local.setInode((Long) Files.getAttribute(path, "unix:ino"));
        }
        file = local.build();
        this.size = size;
        channel = FileChannel.open(path);
    }

    long size() {
        return size;
    }

    /** Describes the file so that the sidecar can open it directly. */
    LogSource byPath() {
        return LogSource.newBuilder().setSize(size).setFile(file).build();
    }

    /** Describes the file for streaming. Reads the whole file, since the checksum is sent before the bytes. */
    LogSource streamed() throws IOException {
        CRC32C crc = new CRC32C();
        ByteBuffer buffer = ByteBuffer.allocate(CHUNK_BYTES);
        for (long position = 0; position < size; position += buffer.limit()) {
            crc.update(fill(buffer, position));
        }
        return LogSource.newBuilder()
                .setSize(size)
                .setStreamed(Streamed.newBuilder().setCrc32C((int) crc.getValue()))
                .build();
    }

    /** Reads the chunk that starts at {@code position}. */
    ByteString chunkAt(long position) throws IOException {
        return UnsafeByteOperations.unsafeWrap(fill(ByteBuffer.allocate(CHUNK_BYTES), position));
    }

    private ByteBuffer fill(ByteBuffer buffer, long position) throws IOException {
        buffer.clear().limit((int) Math.min(buffer.capacity(), size - position));
        while (buffer.hasRemaining()) {
            if (channel.read(buffer, position + buffer.position()) < 0) {
                throw new EOFException(String.format("%s has %d bytes, not %d", file.getPath(), channel.size(), size));
            }
        }
        return buffer.flip();
    }

    /** Closes the file and ignores errors, so that a finished copy is never reported as failed. */
    @Override
    public void close() {
        Utils.closeQuietly(channel, file.getPath());
    }
}
