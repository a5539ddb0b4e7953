package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.BlockFile;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.ClosedByInterruptException;
import java.nio.channels.FileChannel;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.LongSupplier;
import java.util.zip.CRC32C;
import org.apache.kafka.common.Uuid;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Reads segment blocks directly from the files of the sidecar's disk cache, which the sidecar shares by path.
 *
 * <p>This saves both processes a copy, and saves most fetches a call. No byte is returned until its whole block has
 * passed its checksum.
 */
final class BlockFiles {
    static final int BLOCK_BYTES = 1 << 20;
    /**
     * How long a shared path is used. This bounds how long a segment stays readable after another broker deletes it.
     */
    static final long SHARED_FILE_TTL_NS = SECONDS.toNanos(1);

    static final int MAX_CONSECUTIVE_FAILURES = 8;
    static final long FAILURE_BACKOFF_NS = SECONDS.toNanos(60);

    private static final Logger LOG = LoggerFactory.getLogger(BlockFiles.class);
    private static final int MAX_SHARED_FILES = 1024;
    /** How many idle blocks are kept. A fetch begins in the block where the reader's previous fetch ended. */
    private static final int IDLE_BLOCKS = 16;

    private record BlockKey(Uuid segment, long position) {}

    private record SharedFile(BlockFile file, long receivedAtNs) {}

    /** A buffer that holds one block. Only one stream uses it at a time. */
    static final class Block {
        private final ByteBuffer bytes = ByteBuffer.allocateDirect(BLOCK_BYTES);
        /** The block in the buffer, or null unless its bytes have passed the checksum. */
        private BlockKey key;

        /** Returns the number of bytes copied, which is 0 if {@code position} is past the end of this block. */
        int copy(long position, byte[] into, int offset, int maxLength) {
            long from = position - key.position;
            int count = (int) Math.max(0, Math.min(maxLength, bytes.limit() - from));
            if (count > 0) {
                bytes.get((int) from, into, offset, count);
            }
            return count;
        }
    }

    private final LongSupplier clockNs;
    private final Map<BlockKey, SharedFile> sharedFiles = new LinkedHashMap<>();
    private final Deque<Block> idle = new ArrayDeque<>();
    private int failures;
    private long failedAtNs;

    BlockFiles(LongSupplier clockNs) {
        this.clockNs = clockNs;
    }

    /**
     * Returns false for a while after repeated failures, which happen when the broker has no permission to read the
     * sidecar's data directory.
     */
    synchronized boolean areUsable() {
        return failures < MAX_CONSECUTIVE_FAILURES || clockNs.getAsLong() - failedAtNs > FAILURE_BACKOFF_NS;
    }

    /** Records the cache files that the sidecar has shared for a segment. */
    synchronized void addSharedFiles(Uuid segment, List<BlockFile> files) {
        for (BlockFile file : files) {
            BlockKey key = new BlockKey(segment, file.getPosition());
            sharedFiles.remove(key);
            sharedFiles.put(key, new SharedFile(file, clockNs.getAsLong()));
            if (sharedFiles.size() > MAX_SHARED_FILES) {
                sharedFiles.remove(sharedFiles.keySet().iterator().next());
            }
        }
    }

    /** Stops using the shared files of a segment, because the segment is being deleted. */
    synchronized void forgetSharedFiles(Uuid segment) {
        sharedFiles.keySet().removeIf(key -> key.segment.equals(segment));
    }

    /**
     * Returns the block that holds {@code position}, or null if its file is not shared or the path has expired.
     *
     * @param previous the caller's previous block, or null; the caller must not use it afterwards
     */
    Block open(Uuid segment, long position, Block previous) throws IOException {
        BlockKey key = new BlockKey(segment, position - position % BLOCK_BYTES);
        SharedFile shared;
        Block block;
        synchronized (this) {
            shared = sharedFiles.get(key);
            if (shared == null || clockNs.getAsLong() - shared.receivedAtNs > SHARED_FILE_TTL_NS) {
                release(previous);
                return null;
            }
            block = takeBuffer(key, previous);
        }
        if (!key.equals(block.key)) {
            try {
                block.key = null;
                load(shared.file, block.bytes);
                block.key = key;
                recordSuccess();
            } catch (IOException e) {
                recordFailure(key, block, e);
                throw e;
            }
        }
        return block;
    }

    /** Returns a block to the idle pool. Does nothing if it is null. */
    synchronized void release(Block block) {
        if (block != null) {
            idle.addLast(block);
        }
    }

    /** Picks a buffer for a block. Buffers never outnumber {@link #IDLE_BLOCKS} plus one for each open stream. */
    private Block takeBuffer(BlockKey key, Block previous) {
        for (Block block : idle) {
            if (key.equals(block.key)) {
                idle.remove(block);
                release(previous);
                return block;
            }
        }
        if (previous != null) {
            return previous;
        }
        return idle.size() < IDLE_BLOCKS ? new Block() : idle.removeFirst();
    }

    private static void load(BlockFile file, ByteBuffer bytes) throws IOException {
        try (var channel = FileChannel.open(Path.of(file.getPath()))) {
            bytes.clear().limit((int) Math.min(Integer.toUnsignedLong(file.getLength()), BLOCK_BYTES));
            while (bytes.hasRemaining() && channel.read(bytes) > 0) {}
        } catch (InvalidPathException e) {
            throw new IOException(e);
        }
        CRC32C checksum = new CRC32C();
        checksum.update(bytes.flip());
        if (bytes.limit() != file.getLength() || (int) checksum.getValue() != file.getCrc32C()) {
            throw new IOException(file.getPath() + " is damaged");
        }
    }

    private synchronized void recordSuccess() {
        failures = 0;
    }

    private synchronized void recordFailure(BlockKey key, Block block, IOException cause) {
        release(block);
        sharedFiles.remove(key);
        if (!(cause instanceof ClosedByInterruptException)) {
            failedAtNs = clockNs.getAsLong();
            if (++failures == MAX_CONSECUTIVE_FAILURES) {
                LOG.warn("Cannot read the sidecar's cache files, so cold reads take more CPU: {}", cause.toString());
            }
        }
    }
}
