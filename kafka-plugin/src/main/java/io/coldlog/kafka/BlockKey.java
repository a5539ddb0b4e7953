package io.coldlog.kafka;

import java.util.Objects;
import org.apache.kafka.common.Uuid;

/** Identifies one block of a segment. */
final class BlockKey {
    final Uuid segment;
    /** The position in the segment of the block's first byte. */
    final long position;

    BlockKey(Uuid segment, long position) {
        this.segment = segment;
        this.position = position;
    }

    @Override
    public boolean equals(Object other) {
        if (!(other instanceof BlockKey)) {
            return false;
        }
        BlockKey that = (BlockKey) other;
        return Objects.equals(segment, that.segment) && position == that.position;
    }

    @Override
    public int hashCode() {
        return Objects.hash(segment, position);
    }

    static final int BLOCK_BYTES = 1 << 20;

    /** Returns the key of the block that holds a byte. */
    static BlockKey holding(Uuid segment, long position) {
        return new BlockKey(segment, position - position % BLOCK_BYTES);
    }

    /** Returns the key of the block that is {@code blocks} further on. */
    BlockKey plus(int blocks) {
        return new BlockKey(segment, position + (long) blocks * BLOCK_BYTES);
    }
}
