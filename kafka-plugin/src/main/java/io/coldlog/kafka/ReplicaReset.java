package io.coldlog.kafka;

import org.apache.kafka.common.TopicPartition;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Truncates a replica to offset 0 after it failed to start from tiered storage, so that Kafka has to start it again.
 *
 * <p>Kafka empties the replica and moves it to the end of the tiered log before it fetches the leader epochs and the
 * producer snapshot. Only the fetcher's memory records that these are still missing. After a restart or a change of
 * leader, the replica would continue without them, and as a leader it would delete the tiered segments of the epochs
 * that it lacks.
 */
final class ReplicaReset {
    private static final Logger LOG = LoggerFactory.getLogger(ReplicaReset.class);

    private ReplicaReset() {}

    /**
     * Resets the replica by reflection on the current thread, which is the fetcher that has just moved the log. The
     * plugin interfaces have no method for this.
     */
    static void run(TopicPartition partition) {
        Thread fetcher = Thread.currentThread();
        // File I/O on an interrupted thread fails, and Kafka would take the log dir offline.
        boolean wasInterrupted = Thread.interrupted();
        try {
            fetcher.getClass()
                    .getMethod("truncateFullyAndStartAt", TopicPartition.class, long.class)
                    .invoke(fetcher, partition, 0L);
        } catch (ReflectiveOperationException e) {
            LOG.error(
                    "Cannot reset the new replica of {} after a failed start from tiered storage. If its"
                            + " leader-epoch-checkpoint begins later than the leader's once it is in sync, remove the"
                            + " replica and add it again before it leads.",
                    partition,
                    e);
        } finally {
            if (wasInterrupted) {
                fetcher.interrupt();
            }
        }
    }
}
