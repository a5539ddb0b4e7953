package io.coldlog.kafka;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.Objects;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/**
 * Sets the leader epoch of every batch to 0, for a segment that a restored topic serves from an earlier cluster.
 *
 * <p>A consumer that saw the earlier cluster's epochs would ignore this cluster's metadata as outdated. The epoch lies
 * outside a batch's CRC. The stream must begin at a batch, as every read by Kafka does.
 */
final class AttachedSegmentStream extends InputStream {
    /** The first half of an attached segment's id, which is "coldloga" in ASCII. */
    private static final long ATTACHED = 0x636f6c646c6f6761L;

    private static final int LENGTH_AT = 8;
    private static final int EPOCH_AT = 12;
    private static final int MAGIC_AT = 16;

    private final InputStream source;
    /** The start of the current batch, up to its magic, as far as it has not been returned yet. */
    private ByteBuffer prefix = ByteBuffer.allocate(0);
    /** The bytes of the current batch that follow the prefix and have not been read yet. */
    private int remaining;

    AttachedSegmentStream(InputStream source) {
        this.source = source;
    }

    static boolean isAttached(RemoteLogSegmentMetadata segment) {
        return segment.remoteLogSegmentId().id().getMostSignificantBits() == ATTACHED;
    }

    @Override
    public int read() throws IOException {
        byte[] one = new byte[1];
        return read(one, 0, 1) < 0 ? -1 : Byte.toUnsignedInt(one[0]);
    }

    @Override
    public int read(byte[] into, int offset, int length) throws IOException {
        Objects.checkFromIndexSize(offset, length, into.length);
        if (length == 0) {
            return 0;
        }
        if (!prefix.hasRemaining() && remaining == 0) {
            readPrefix();
        }
        if (prefix.hasRemaining()) {
            int count = Math.min(length, prefix.remaining());
            prefix.get(into, offset, count);
            return count;
        }
        int count = remaining == 0 ? -1 : source.read(into, offset, Math.min(length, remaining));
        remaining -= Math.max(count, 0);
        return count;
    }

    private void readPrefix() throws IOException {
        prefix = ByteBuffer.wrap(source.readNBytes(MAGIC_AT + 1));
        if (prefix.limit() <= MAGIC_AT) {
            return;
        }
        remaining = prefix.getInt(LENGTH_AT) - (prefix.limit() - EPOCH_AT);
        if (remaining < 0) {
            throw new IOException("the read of an attached segment does not begin at a batch");
        }
        // The older formats have their CRC in that place.
        if (prefix.get(MAGIC_AT) >= 2) {
            prefix.putInt(EPOCH_AT, 0);
        }
    }

    @Override
    public void close() throws IOException {
        source.close();
    }
}
