package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.BlockFile;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.LongSupplier;
import org.apache.kafka.common.Uuid;

/** The blocks that the sidecar has recently shared. Each may be read, without another call, until its lease ends. */
final class BlockLeases {
    /** The length of a lease. This bounds how long a segment stays readable after another broker deletes it. */
    static final long LEASE_NS = SECONDS.toNanos(1);

    private static final int MAX_LEASES = 1024;

    private static final class Lease {
        final BlockFile file;
        final long receivedAtNs;

        Lease(BlockFile file, long receivedAtNs) {
            this.file = file;
            this.receivedAtNs = receivedAtNs;
        }
    }

    private final LongSupplier clockNs;
    private final Map<BlockKey, Lease> leases = new LinkedHashMap<>();

    BlockLeases(LongSupplier clockNs) {
        this.clockNs = clockNs;
    }

    /** Starts or renews the leases of blocks that the sidecar has just shared. */
    synchronized void add(Uuid segment, List<BlockFile> files) {
        for (BlockFile file : files) {
            BlockKey key = new BlockKey(segment, file.getPosition());
            leases.remove(key);
            leases.put(key, new Lease(file, clockNs.getAsLong()));
            if (leases.size() > MAX_LEASES) {
                leases.remove(leases.keySet().iterator().next());
            }
        }
    }

    /** Returns the place of a block, or null unless its lease lasts for at least {@code remainingNs} more. */
    synchronized BlockFile find(BlockKey key, long remainingNs) {
        Lease lease = leases.get(key);
        return lease == null || clockNs.getAsLong() - lease.receivedAtNs > LEASE_NS - remainingNs ? null : lease.file;
    }

    synchronized void remove(BlockKey key) {
        leases.remove(key);
    }

    /** Ends the leases of a segment that is being deleted. */
    synchronized void removeAll(Uuid segment) {
        leases.keySet().removeIf(key -> key.segment.equals(segment));
    }
}
