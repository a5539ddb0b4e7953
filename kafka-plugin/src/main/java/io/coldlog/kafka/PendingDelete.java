package io.coldlog.kafka;

import static java.util.stream.Collectors.joining;
import static java.util.stream.Collectors.toMap;

import java.util.Base64;
import java.util.List;
import java.util.Optional;
import java.util.Scanner;
import java.util.stream.Stream;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState;

/** A delete that Kafka has requested and will not repeat. It is stored as one line of the {@link DeleteJournal}. */
interface PendingDelete {
    /** Returns a key that is equal for deletes that have the same effect. */
    Object key();

    /** Formats this delete as a journal line, without the checksum. */
    String toLine();

    /** A delete of every segment of a partition, because its topic was deleted or its tiering was disabled. */
    final class OfPartition implements PendingDelete {
        final TopicIdPartition partition;
        final boolean topicDeleted;
        final long requestedAtMs;

        OfPartition(TopicIdPartition partition, boolean topicDeleted, long requestedAtMs) {
            this.partition = partition;
            this.topicDeleted = topicDeleted;
            this.requestedAtMs = requestedAtMs;
        }

        @Override
        public boolean equals(Object other) {
            return other instanceof OfPartition && toLine().equals(((OfPartition) other).toLine());
        }

        @Override
        public int hashCode() {
            return key().hashCode();
        }

        @Override
        public Object key() {
            return keyOf(partition, topicDeleted);
        }

        static Object keyOf(TopicIdPartition partition, boolean topicDeleted) {
            return List.of(partition, topicDeleted);
        }

        @Override
        public String toLine() {
            return line(topicDeleted ? "topic-deleted" : "tiering-disabled", partition, requestedAtMs);
        }

        @Override
        public String toString() {
            return String.format(
                    "the tiered segments of %s (topic id %s)", partition.topicPartition(), partition.topicId());
        }
    }

    /** A delete of one segment, with all the metadata that a previous plugin may need to find it. */
    final class OfSegment implements PendingDelete {
        final RemoteLogSegmentMetadata segment;

        OfSegment(RemoteLogSegmentMetadata segment) {
            this.segment = segment;
        }

        @Override
        public boolean equals(Object other) {
            return other instanceof OfSegment && segment.equals(((OfSegment) other).segment);
        }

        @Override
        public int hashCode() {
            return key().hashCode();
        }

        @Override
        public Object key() {
            return segment.remoteLogSegmentId();
        }

        @Override
        public String toLine() {
            return line(
                    "segment",
                    segment.topicIdPartition(),
                    segment.remoteLogSegmentId().id(),
                    segment.startOffset(),
                    segment.endOffset(),
                    segment.maxTimestampMs(),
                    segment.brokerId(),
                    segment.eventTimestampMs(),
                    segment.segmentSizeInBytes(),
                    segment.customMetadata()
                            .map(custom -> "+" + Base64.getEncoder().encodeToString(custom.value()))
                            .orElse("-"),
                    segment.state(),
                    segment.segmentLeaderEpochs().entrySet().stream()
                            .map(epoch -> epoch.getKey() + ":" + epoch.getValue())
                            .collect(joining(",")),
                    KafkaVersions.isKnownToHaveNoAborts(segment));
        }

        @Override
        public String toString() {
            return Segments.describe(segment);
        }
    }

    /** Parses a line that {@link #toLine} wrote. Throws an unchecked exception for any other line. */
    static PendingDelete parse(String line) {
        Scanner fields = new Scanner(line);
        String kind = fields.next();
        var partition = new TopicIdPartition(Uuid.fromString(fields.next()), fields.nextInt(), fields.next());
        switch (kind) {
            case "topic-deleted":
                return new OfPartition(partition, true, fields.nextLong());
            case "tiering-disabled":
                return new OfPartition(partition, false, fields.nextLong());
            case "segment":
                return new OfSegment(parseSegment(partition, fields));
            default:
                throw new IllegalArgumentException("unknown kind of delete: " + kind);
        }
    }

    private static RemoteLogSegmentMetadata parseSegment(TopicIdPartition partition, Scanner fields) {
        var segment = new RemoteLogSegmentMetadata(
                new RemoteLogSegmentId(partition, Uuid.fromString(fields.next())),
                fields.nextLong(),
                fields.nextLong(),
                fields.nextLong(),
                fields.nextInt(),
                fields.nextLong(),
                fields.nextInt(),
                Optional.of(fields.next())
                        .filter(custom -> custom.startsWith("+"))
                        .map(custom -> new CustomMetadata(Base64.getDecoder().decode(custom.substring(1)))),
                RemoteLogSegmentState.valueOf(fields.next()),
                Stream.of(fields.next().split(","))
                        .map(epoch -> epoch.split(":"))
                        .collect(toMap(epoch -> Integer.valueOf(epoch[0]), epoch -> Long.valueOf(epoch[1]))));
        return fields.nextBoolean() ? KafkaVersions.withNoAborts(segment) : segment;
    }

    private static String line(String kind, TopicIdPartition partition, Object... rest) {
        return Stream.concat(
                        Stream.of(kind, partition.topicId(), partition.partition(), partition.topic()), Stream.of(rest))
                .map(Object::toString)
                .collect(joining(" "));
    }
}
