package io.coldlog.kafka;

import io.coldlog.internal.v1.BlockFile;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.LinkedHashMap;
import java.util.Map;

/** The plugin's verified copies of the blocks that are being read. Streams that need the same block share one. */
final class BlockBuffers {
    /** The most buffers that are kept, unless more are in use at once. */
    private static final int MAX_BUFFERS = 48;
    /**
     * How many blocks are kept after they were read to their end, since a fetch may begin shortly before the end of the
     * previous one. Reusing the others at once keeps the buffers few enough to stay in the processor's cache.
     */
    private static final int FINISHED_BLOCKS = 3;

    /** One block's buffer. Its bytes do not change between {@link #acquire} and {@link #release}, once loaded. */
    static final class Block {
        private final ByteBuffer bytes;
        private boolean isLoaded;
        private volatile boolean isFinished;
        private int users;
        private long acquiredAtNs;
        /** The number of consecutive blocks, up to this one, that streams have read. */
        private int runLength;

        private Block(ByteBuffer bytes) {
            this.bytes = bytes;
        }

        /** Loads the block unless that is done. Waits if another thread is loading it. */
        synchronized void ensureLoaded(BlockLoader loader, BlockFile file) throws IOException {
            if (!isLoaded) {
                loader.load(file, bytes);
                isLoaded = true;
            }
        }

        /** Copies bytes of a loaded block. Returns their number, which is 0 if {@code from} is past its end. */
        int copy(int from, byte[] into, int offset, int maxLength) {
            int count = Math.max(0, Math.min(maxLength, bytes.limit() - from));
            if (count > 0) {
                bytes.duplicate().position(from).get(into, offset, count);
            }
            if (from + count >= bytes.limit()) {
                isFinished = true;
            }
            return count;
        }
    }

    /** The blocks, with the least recently used first. */
    private final Map<BlockKey, Block> blocks = new LinkedHashMap<>();

    /** Returns the buffer of a block, which may still have to be loaded. The caller must release it. */
    synchronized Block acquire(BlockKey key) {
        Block block = blocks.remove(key);
        if (block == null) {
            block = new Block(freeBuffer());
        }
        blocks.put(key, block);
        block.users++;
        block.acquiredAtNs = System.nanoTime();
        return block;
    }

    synchronized void release(Block block) {
        block.users--;
    }

    /**
     * Records that a stream reads a block. Returns the number of consecutive blocks that have been read up to this one,
     * or 0 if this block was read before.
     */
    synchronized int recordRead(BlockKey key, Block block) {
        if (block.runLength > 0) {
            return 0;
        }
        Block previous = blocks.get(key.plus(-1));
        block.runLength = previous == null ? 1 : previous.runLength + 1;
        return block.runLength;
    }

    /** Returns true if a block has no buffer, and can get one that no other reader is about to need. */
    synchronized boolean hasSpareBufferFor(BlockKey key) {
        if (blocks.containsKey(key)) {
            return false;
        }
        Block evicted = blocks.get(nextToEvict());
        return evicted == null
                ? blocks.size() < MAX_BUFFERS
                : evicted.isFinished || System.nanoTime() - evicted.acquiredAtNs > BlockLeases.LEASE_NS;
    }

    private ByteBuffer freeBuffer() {
        BlockKey evicted = nextToEvict();
        return evicted == null ? ByteBuffer.allocateDirect(BlockKey.BLOCK_BYTES) : blocks.remove(evicted).bytes;
    }

    /** Returns the block whose buffer to reuse, or null if a new buffer should be allocated. */
    private BlockKey nextToEvict() {
        BlockKey oldest = null;
        BlockKey oldestFinished = null;
        int finished = 0;
        for (var entry : blocks.entrySet()) {
            if (entry.getValue().users == 0) {
                oldest = oldest == null ? entry.getKey() : oldest;
                if (entry.getValue().isFinished && finished++ == 0) {
                    oldestFinished = entry.getKey();
                }
            }
        }
        if (blocks.size() >= MAX_BUFFERS) {
            return finished > 0 ? oldestFinished : oldest;
        }
        return finished > FINISHED_BLOCKS ? oldestFinished : null;
    }
}
