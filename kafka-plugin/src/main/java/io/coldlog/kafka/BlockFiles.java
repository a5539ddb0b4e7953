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
 * The files of the sidecar's disk cache that it has lent. Reading them spares both sides a copy, and most fetches a
 * call. No byte is given out before its whole block has passed its checksum.
 */
final class BlockFiles {
    static final int BLOCK_BYTES = 1 << 20;
    /** How long a segment that another broker deletes can still be read. */
    static final long LOAN_NS = SECONDS.toNanos(1);

    static final int FAILURES_IN_A_ROW = 8;
    static final long REST_NS = SECONDS.toNanos(60);

    private static final Logger LOG = LoggerFactory.getLogger(BlockFiles.class);
    private static final int MAX_LOANS = 1024;
    /** A fetch begins in the block where the last one ended, so that block is kept for this many readers. */
    private static final int IDLE_BLOCKS = 16;

    private record Place(Uuid segment, long position) {}

    private record Loan(BlockFile file, long sinceNs) {}

    /** One stream's at a time. */
    static final class Block {
        private final ByteBuffer bytes = ByteBuffer.allocateDirect(BLOCK_BYTES);
        /** Null unless the bytes have passed. */
        private Place place;

        /** Gives how many it copied: none if {@code position} is past it. */
        int copy(long position, byte[] into, int offset, int most) {
            long from = position - place.position;
            int count = (int) Math.max(0, Math.min(most, bytes.limit() - from));
            if (count > 0) {
                bytes.get((int) from, into, offset, count);
            }
            return count;
        }
    }

    private final LongSupplier clockNs;
    private final Map<Place, Loan> loans = new LinkedHashMap<>();
    private final Deque<Block> idle = new ArrayDeque<>();
    private int failures;
    private long failedAtNs;

    BlockFiles(LongSupplier clockNs) {
        this.clockNs = clockNs;
    }

    /** False for a while once they keep failing, as they do when the broker may not read the sidecar's data dir. */
    synchronized boolean areUsable() {
        return failures < FAILURES_IN_A_ROW || clockNs.getAsLong() - failedAtNs > REST_NS;
    }

    synchronized void borrow(Uuid segment, List<BlockFile> files) {
        for (BlockFile file : files) {
            Place place = new Place(segment, file.getPosition());
            loans.remove(place);
            loans.put(place, new Loan(file, clockNs.getAsLong()));
            if (loans.size() > MAX_LOANS) {
                loans.remove(loans.keySet().iterator().next());
            }
        }
    }

    synchronized void giveBack(Uuid segment) {
        loans.keySet().removeIf(place -> place.segment.equals(segment));
    }

    /**
     * The block that holds {@code position}, or null if it is not on loan.
     *
     * @param used the caller's last block, or null; it is no longer the caller's
     */
    Block open(Uuid segment, long position, Block used) throws IOException {
        Place place = new Place(segment, position - position % BLOCK_BYTES);
        Loan loan;
        Block block;
        synchronized (this) {
            loan = loans.get(place);
            if (loan == null || clockNs.getAsLong() - loan.sinceNs > LOAN_NS) {
                release(used);
                return null;
            }
            block = take(place, used);
        }
        if (!place.equals(block.place)) {
            try {
                block.place = null;
                load(loan.file, block.bytes);
                block.place = place;
                succeeded();
            } catch (IOException e) {
                failed(place, block, e);
                throw e;
            }
        }
        return block;
    }

    synchronized void release(Block block) {
        if (block != null) {
            idle.addLast(block);
        }
    }

    /** There are never more blocks than the idle ones and one for each open stream. */
    private Block take(Place place, Block used) {
        for (Block block : idle) {
            if (place.equals(block.place)) {
                idle.remove(block);
                release(used);
                return block;
            }
        }
        if (used != null) {
            return used;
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

    private synchronized void succeeded() {
        failures = 0;
    }

    private synchronized void failed(Place place, Block block, IOException cause) {
        release(block);
        loans.remove(place);
        if (!(cause instanceof ClosedByInterruptException)) {
            failedAtNs = clockNs.getAsLong();
            if (++failures == FAILURES_IN_A_ROW) {
                LOG.warn("Cannot read the sidecar's cache files, so cold reads take more CPU: {}", cause.toString());
            }
        }
    }
}
