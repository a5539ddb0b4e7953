package io.coldlog.kafka;

import io.grpc.Context;
import io.grpc.Context.CancellableContext;
import java.io.InputStream;
import java.time.Duration;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;

/**
 * Tracks the reads that fill Kafka's remote index cache. Kafka locks part of that cache during each read.
 *
 * <p>After deleting a partition, the metadata publisher evicts its segments from the cache, and may need the same lock.
 * A read that is stalled at that time is therefore cancelled, and its consumer fetches again.
 */
final class IndexCacheReads {
    private static final Duration STALLED_AFTER = Duration.ofSeconds(1);

    /** A read of one index file. */
    interface Read {
        InputStream run() throws RemoteStorageException;
    }

    private final Set<CancellableContext> open = ConcurrentHashMap.newKeySet();
    private final AtomicBoolean isCheckScheduled = new AtomicBoolean();
    private volatile long refuseUntilNs = System.nanoTime();

    /** Runs a read in a gRPC context that {@link #failStalledSoon} can cancel. */
    InputStream run(Read read) throws RemoteStorageException {
        CancellableContext context = Context.current().withCancellation();
        Context before = context.attach();
        open.add(context);
        try {
            // Fail at once for a while, or each reader that was waiting for the lock would stall in turn.
            if (System.nanoTime() - refuseUntilNs < 0) {
                context.cancel(null);
            }
            return read.run();
        } finally {
            open.remove(context);
            context.detachAndCancel(before, null);
        }
    }

    /** Cancels all open reads one second from now, if a read that is open now has not finished by then. */
    void failStalledSoon() {
        List<CancellableContext> reads = List.copyOf(open);
        if (reads.isEmpty() || isCheckScheduled.getAndSet(true)) {
            return;
        }
        Daemons.after(STALLED_AFTER, () -> {
            isCheckScheduled.set(false);
            if (reads.stream().anyMatch(open::contains)) {
                refuseUntilNs = System.nanoTime() + STALLED_AFTER.toNanos();
                open.forEach(read -> read.cancel(null));
            }
        });
    }
}
