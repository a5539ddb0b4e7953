package io.coldlog.kafka;

import org.apache.kafka.common.Uuid;

/**
 * Identifies one block of a segment.
 *
 * @param position the position in the segment of the block's first byte
 */
record BlockKey(Uuid segment, long position) {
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
