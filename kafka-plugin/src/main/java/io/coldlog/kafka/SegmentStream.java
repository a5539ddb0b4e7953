package io.coldlog.kafka;

import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.util.Objects;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/**
 * An input stream over a byte range of a remote segment.
 *
 * <p>Kafka requests the whole rest of a segment, reads about 1 MiB and closes the stream. This class therefore makes
 * bounded calls as it is read, and leaves read-ahead to the sidecar. It never signals end of stream early, because
 * Kafka would treat that as the end of the segment and skip to the next.
 */
final class SegmentStream extends InputStream {
    /** The first call's minimum size: a default fetch, plus the batches that the broker skips after an index lookup. */
    private static final long FIRST_CALL_BYTES = (1 << 20) + (64 << 10);
    /** The minimum size of the second call. It doubles with each call, up to {@link #FINAL_MIN_CALL_BYTES}. */
    private static final long INITIAL_MIN_CALL_BYTES = 256 << 10;

    private static final long FINAL_MIN_CALL_BYTES = 16 << 20;
    private static final long MAX_CALL_BYTES = 64 << 20;

    /** Cancels the calls of abandoned streams. Kafka does not close a stream in which it finds a corrupt batch. */
    private static final Cleaner CLEANER = Cleaner.create();

    private final SharedBlocks shared;
    private final RemoteLogSegmentMetadata segment;
    private final long start;
    private final long end;
    private long position;
    private long minCallBytes = INITIAL_MIN_CALL_BYTES;
    private boolean acceptsShared;
    private RangeRead range;
    private Cleaner.Cleanable rangeCloser;
    private boolean closed;

    /** Creates a stream from {@code start} up to, but not including, {@code end}. Makes no call until it is read. */
    SegmentStream(SharedBlocks shared, RemoteLogSegmentMetadata segment, long start, long end) {
        this.shared = shared;
        this.segment = segment;
        this.start = start;
        this.end = end;
        acceptsShared = shared.areUsable();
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
            count = readShared(into, offset, length);
            if (count == 0) {
                startCall(length);
            }
        }
        if (count == 0) {
            count = range.read(into, offset, length);
        }
        if (count == 0) {
            shared.add(segment, range.files());
            count = readShared(into, offset, length);
        }
        if (count == 0) {
            acceptsShared = false;
            startCall(length);
            count = range.read(into, offset, length);
        }
        if (count == 0) {
            throw new IOException("the sidecar sent files that were not asked for");
        }
        return count;
    }

    /** Reads from a shared block. Returns 0 if no intact shared block holds the next byte. */
    private int readShared(byte[] into, int offset, int length) {
        try {
            return acceptsShared ? shared.read(segment, position, into, offset, length) : 0;
        } catch (IOException e) {
            // Fall back to streaming: the sidecar then reads the block itself, and replaces it if it is damaged.
            acceptsShared = false;
            return 0;
        }
    }

    private void startCall(int wanted) throws StatusException {
        long minimum = position == start ? FIRST_CALL_BYTES : minCallBytes;
        long length = Math.min(end - position, Math.min(Math.max(wanted, minimum), MAX_CALL_BYTES));
        minCallBytes = position == start ? minCallBytes : Math.min(2 * minCallBytes, FINAL_MIN_CALL_BYTES);
        endCall();
        range = shared.startRead(segment, position, length, acceptsShared);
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
