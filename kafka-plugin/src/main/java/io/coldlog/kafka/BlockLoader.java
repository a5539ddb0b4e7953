package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.BlockFile;
import io.coldlog.internal.v1.MemorySlot;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.ClosedByInterruptException;
import java.nio.channels.FileChannel;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.function.LongSupplier;
import java.util.zip.CRC32C;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Copies a block from the sidecar's disk cache or shared memory, and verifies the copy. A later change to the source
 * therefore cannot affect what is returned to the broker.
 */
final class BlockLoader {
    static final int MAX_CONSECUTIVE_FAILURES = 8;
    static final long FAILURE_BACKOFF_NS = SECONDS.toNanos(60);

    private static final Logger LOG = LoggerFactory.getLogger(BlockLoader.class);

    private final SidecarMemory memory;
    private final LongSupplier clockNs;
    // The two are counted separately, because the broker may be able to read only one of them.
    private final Failures fileFailures = new Failures("cache files");
    private final Failures memoryFailures = new Failures("shared memory");

    /** Signals that a slot no longer holds its block, which is routine under memory pressure or after a restart. */
    private static final class StaleSlotException extends IOException {
        private static final long serialVersionUID = 1;
    }

    BlockLoader(SidecarMemory memory, LongSupplier clockNs) {
        this.memory = memory;
        this.clockNs = clockNs;
    }

    /**
     * Returns false for a while after repeated failures, which happen when the broker has no permission to read the
     * sidecar's data directory.
     */
    boolean isUsable() {
        return !fileFailures.isBackingOff() && !memoryFailures.isBackingOff();
    }

    /** Fills a buffer with a block, and sets its limit to the block's length. */
    void load(BlockFile file, ByteBuffer into) throws IOException {
        Failures failures = file.hasSlot() ? memoryFailures : fileFailures;
        try {
            into.clear().limit((int) Math.min(Integer.toUnsignedLong(file.getLength()), BlockKey.BLOCK_BYTES));
            if (file.hasSlot()) {
                readSlot(file.getSlot(), into);
            } else {
                readFile(file.getPath(), into);
            }
            CRC32C checksum = new CRC32C();
            checksum.update(into.flip());
            if (into.limit() != file.getLength() || (int) checksum.getValue() != file.getCrc32C()) {
                throw new IOException((file.hasSlot() ? "a block in shared memory" : file.getPath()) + " is damaged");
            }
            failures.reset();
        } catch (StaleSlotException | ClosedByInterruptException e) {
            throw e;
        } catch (IOException e) {
            failures.record(e);
            throw e;
        }
    }

    private static void readFile(String path, ByteBuffer into) throws IOException {
        try (var channel = FileChannel.open(Path.of(path))) {
            fill(channel, 0, into);
        } catch (InvalidPathException e) {
            throw new IOException(e);
        }
    }

    private void readSlot(MemorySlot slot, ByteBuffer into) throws IOException {
        ByteBuffer tag = ByteBuffer.allocate(Long.BYTES);
        try (var channel = memory.open()) {
            if (channel == null) {
                throw new StaleSlotException();
            }
            fill(channel, slot.getPosition(), into);
            fill(channel, slot.getTagPosition(), tag);
        } catch (IllegalArgumentException e) {
            throw new IOException(e);
        }
        if (tag.hasRemaining() || tag.getLong(0) != slot.getTag()) {
            throw new StaleSlotException();
        }
    }

    private static void fill(FileChannel channel, long position, ByteBuffer into) throws IOException {
        while (into.hasRemaining() && channel.read(into, position + into.position()) > 0) {}
    }

    /** The consecutive failures to read from one source of blocks. */
    private final class Failures {
        private final String source;
        private int count;
        private long failedAtNs;

        Failures(String source) {
            this.source = source;
        }

        synchronized boolean isBackingOff() {
            return count >= MAX_CONSECUTIVE_FAILURES && clockNs.getAsLong() - failedAtNs <= FAILURE_BACKOFF_NS;
        }

        synchronized void reset() {
            count = 0;
        }

        synchronized void record(IOException cause) {
            failedAtNs = clockNs.getAsLong();
            if (++count == MAX_CONSECUTIVE_FAILURES) {
                LOG.warn("Cannot read the sidecar's {}, so cold reads take more CPU: {}", source, cause.toString());
            }
        }
    }
}
