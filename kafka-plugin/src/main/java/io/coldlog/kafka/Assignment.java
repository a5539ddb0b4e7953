package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.coldlog.internal.v1.Replica;
import java.util.concurrent.ThreadLocalRandom;
import org.apache.kafka.common.TopicIdPartition;

/** A partition that is assigned to this broker. Each change of leader creates a new instance. */
final class Assignment {
    final TopicIdPartition id;
    final InFlightSegments inFlight;
    /** Whether the sidecar has listed the partition's segments since this assignment began. */
    volatile boolean isLoaded;
    /** The most recent successful lookup, or null if none is cached. */
    volatile CachedLookup lastLookup;

    private final long beganNs = System.nanoTime();
    private final long assignmentId = ThreadLocalRandom.current().nextLong();

    Assignment(TopicIdPartition id, InFlightSegments inFlight) {
        this.id = id;
        this.inFlight = inFlight;
    }

    /**
     * Describes this replica to the sidecar. Each request states how recent the sidecar's listing must be, so the
     * requirement still holds after the sidecar restarts.
     */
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
