package io.coldlog.kafka;

import static java.util.stream.Collectors.toList;

import java.util.List;

/**
 * The broker activity that is calling the plugin on the current thread.
 *
 * <p>Kafka's interfaces do not identify it, and use the same methods for retention as for deleting a topic, so it is
 * inferred from the stack. An unrecognised stack counts as {@link #TIERING_POOL}, which deletes only the segments that
 * Kafka names.
 */
enum Caller {
    /** A thread that serves only tiered storage, and can therefore block. */
    TIERING_POOL,
    /** A fetcher that is starting a replica from tiered storage. Its other partitions wait meanwhile. */
    REPLICA_FETCHER,
    /** The metadata publisher, which is applying the deletion of a topic. */
    TOPIC_DELETION,
    /** A thread that is deleting all of a partition's segments because its tiering was disabled. */
    TIERING_DISABLED;

    /** Identifies the caller from the current thread's stack. */
    static Caller current() {
        return of(StackWalker.getInstance()
                .walk(frames -> frames.filter(frame -> frame.getClassName().contains("kafka."))
                        .map(frame -> frame.getClassName() + "." + frame.getMethodName())
                        .collect(toList())));
    }

    /** Identifies the caller from a stack's method names. Ignores packages, since Kafka moves these classes. */
    static Caller of(List<String> methods) {
        if (has(methods, ".RemoteLogManager.deleteRemoteLogPartition")) {
            return has(methods, ".ReplicaManager.applyDelta") ? TOPIC_DELETION : TIERING_DISABLED;
        }
        if (has(methods, ".TierStateMachine.start")) {
            return REPLICA_FETCHER;
        }
        return TIERING_POOL;
    }

    private static boolean has(List<String> methods, String name) {
        return methods.stream().anyMatch(method -> method.endsWith(name));
    }

    /** Returns true if the caller deletes a whole partition. Kafka requests such a delete once and never retries. */
    boolean deletesPartition() {
        return this == TOPIC_DELETION || this == TIERING_DISABLED;
    }
}
