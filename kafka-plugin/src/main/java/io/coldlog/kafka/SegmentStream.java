package io.coldlog.kafka;

import io.coldlog.internal.v1.ReadRequest;
import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.time.Duration;
import java.util.Objects;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/**
 * A byte range of a remote segment.
 *
 * <p>Kafka asks for all the rest of a segment, reads about 1 MiB and closes the stream. So this makes bounded calls
 * as it is read, and leaves read-ahead to the sidecar. It never ends before the range does: Kafka would take that
 * for the end of the segment and skip to the next.
 */
final class SegmentStream extends InputStream {
    /** A default fetch, and room for the batches that the broker skips after its index lookup. */
    private static final long FIRST_CALL_BYTES = (1 << 20) + (64 << 10);
    /** Later calls take what the reader asks for, but no less than a floor that doubles between these two. */
    private static final long MIN_FLOOR_BYTES = 256 << 10;

    private static final long MAX_FLOOR_BYTES = 16 << 20;
    private static final long MAX_CALL_BYTES = 64 << 20;

    /** Kafka drops a stream without closing it when it finds a batch corrupt. */
    private static final Cleaner CLEANER = Cleaner.create();

    private final Connection connection;
    private final BlockFiles files;
    private final Duration timeout;
    private final RemoteLogSegmentMetadata segment;
    private final long start;
    private final long end;
    private long position;
    private long floor = MIN_FLOOR_BYTES;
    private boolean acceptsFiles;
    private BlockFiles.Block block;
    private RangeRead range;
    private Cleaner.Cleanable rangeCloser;
    private boolean closed;

    /** {@code end} is exclusive. */
    SegmentStream(
            Connection connection,
            BlockFiles files,
            Duration timeout,
            RemoteLogSegmentMetadata segment,
            long start,
            long end) {
        this.connection = connection;
        this.timeout = timeout;
        this.segment = segment;
        this.files = files;
        this.start = start;
        this.end = end;
        acceptsFiles = connection.isLocal() && files.areUsable();
        position = start;
    }

    @Override
    public int read() throws IOException {
        byte[] one = new byte[1];
        return read(one, 0, 1) < 0 ? -1 : Byte.toUnsignedInt(one[0]);
    }

    @Override
    public int read(byte[] into, int offset, int length) throws IOException {
        Objects.checkFromIndexSize(offset, length, into.length);
        if (closed) {
            throw new IOException("the stream of " + Segments.describe(segment) + " is closed");
        }
        if (length == 0) {
            return 0;
        }
        if (position == end) {
            return -1;
        }
        try {
            int count = readSome(into, offset, (int) Math.min(length, end - position));
            position += count;
            return count;
        } catch (IOException | StatusException e) {
            // Kafka does not close a stream that has failed.
            close();
            throw new IOException(Segments.failure("read position " + position + " of", segment, e), e);
        } finally {
            Reference.reachabilityFence(this);
        }
    }

    private int readSome(byte[] into, int offset, int length) throws IOException, StatusException {
        int count = 0;
        if (range == null || !range.hasRemaining()) {
            count = readFile(into, offset, length);
            if (count == 0) {
                startCall(length);
            }
        }
        if (count == 0) {
            count = range.read(into, offset, length);
        }
        if (count == 0) {
            files.borrow(segment.remoteLogSegmentId().id(), range.files());
            count = readFile(into, offset, length);
        }
        if (count == 0) {
            acceptsFiles = false;
            startCall(length);
            count = range.read(into, offset, length);
        }
        if (count == 0) {
            throw new IOException("the sidecar sent files that were not asked for");
        }
        return count;
    }

    /** Reads nothing if no sound file on loan has the next byte. */
    private int readFile(byte[] into, int offset, int length) {
        int count = block == null ? 0 : block.copy(position, into, offset, length);
        if (count > 0 || !acceptsFiles) {
            return count;
        }
        BlockFiles.Block used = block;
        block = null;
        try {
            block = files.open(segment.remoteLogSegmentId().id(), position, used);
        } catch (IOException e) {
            // The sidecar reads the file itself then, and replaces it if it is damaged.
            acceptsFiles = false;
        }
        return block == null ? 0 : block.copy(position, into, offset, length);
    }

    private void startCall(int wanted) throws StatusException {
        long least = position == start ? FIRST_CALL_BYTES : floor;
        long length = Math.min(end - position, Math.min(Math.max(wanted, least), MAX_CALL_BYTES));
        floor = position == start ? floor : Math.min(2 * floor, MAX_FLOOR_BYTES);
        endCall();
        var request = ReadRequest.newBuilder()
                .setSegment(Segments.toProto(segment))
                .setPosition(position)
                .setLength(length)
                .setAcceptsFiles(acceptsFiles)
                .build();
        range = new RangeRead(connection.ask(ReadReplies.METHOD, timeout, request), length);
        rangeCloser = CLEANER.register(this, range::close);
    }

    private void endCall() {
        if (rangeCloser != null) {
            rangeCloser.clean();
        }
    }

    @Override
    public void close() {
        closed = true;
        files.release(block);
        block = null;
        endCall();
    }
}
