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
    private final Duration timeout;
    private final RemoteLogSegmentMetadata segment;
    private final long end;
    private long position;
    private long floor = FIRST_CALL_BYTES;
    private RangeRead range;
    private Cleaner.Cleanable rangeCloser;
    private boolean closed;

    /** {@code end} is exclusive. */
    SegmentStream(Connection connection, Duration timeout, RemoteLogSegmentMetadata segment, long start, long end) {
        this.connection = connection;
        this.timeout = timeout;
        this.segment = segment;
        this.end = end;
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
            if (range == null || !range.hasRemaining()) {
                startCall(length);
            }
            int count = range.read(into, offset, length);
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

    private void startCall(int wanted) throws StatusException {
        long length = Math.min(end - position, Math.min(Math.max(wanted, floor), MAX_CALL_BYTES));
        floor = range == null ? MIN_FLOOR_BYTES : Math.min(2 * floor, MAX_FLOOR_BYTES);
        endCall();
        var request = ReadRequest.newBuilder()
                .setSegment(Segments.toProto(segment))
                .setPosition(position)
                .setLength(length)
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
        endCall();
    }
}
