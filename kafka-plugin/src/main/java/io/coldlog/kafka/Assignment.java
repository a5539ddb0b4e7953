package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.coldlog.internal.v1.Replica;
import java.util.concurrent.ThreadLocalRandom;
import org.apache.kafka.common.TopicIdPartition;

/** A partition that this broker holds, from one change of leader to the next. */
final class Assignment {
    final TopicIdPartition id;
    final Underway underway;
    /** Whether the sidecar has listed the partition since this began. */
    volatile boolean isLoaded;
    /** Null if there is none. */
    volatile Found lastFound;

    private final long beganNs = System.nanoTime();
    private final long assignmentId = ThreadLocalRandom.current().nextLong();

    Assignment(TopicIdPartition id, Underway underway) {
        this.id = id;
        this.underway = underway;
    }

    /** Every call says how fresh the answer has to be, so it holds across the sidecar's restarts. */
    Replica toProto() {
        return Replica.newBuilder()
                .setPartition(Segments.toProto(id))
                .setMaxAgeMs(NANOSECONDS.toMillis(System.nanoTime() - beganNs))
                .setAssignmentId(assignmentId)
                .build();
    }

    @Override
    public String toString() {
        return id.topicPartition().toString();
    }
}
