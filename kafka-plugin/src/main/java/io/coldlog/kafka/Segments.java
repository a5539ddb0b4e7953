package io.coldlog.kafka;

import static java.util.stream.Collectors.toMap;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_FINISHED;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_STARTED;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.EpochStart;
import io.coldlog.internal.v1.Partition;
import io.coldlog.internal.v1.Segment;
import io.coldlog.internal.v1.StoredSegment;
import io.grpc.StatusException;
import java.nio.ByteBuffer;
import java.util.Optional;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/** Converts Kafka's segment metadata to and from protobuf, and describes segments in messages. */
final class Segments {
    private static final int UNKNOWN_BROKER = -1;

    private Segments() {}

    static Segment toProto(RemoteLogSegmentMetadata segment) {
        Segment.Builder proto = Segment.newBuilder()
                .setPartition(toProto(segment.topicIdPartition()))
                .setId(bytes(segment.remoteLogSegmentId().id()))
                .setStartOffset(segment.startOffset())
                .setEndOffset(segment.endOffset());
        segment.segmentLeaderEpochs()
                .forEach((epoch, start) ->
                        proto.addEpochs(EpochStart.newBuilder().setEpoch(epoch).setStartOffset(start)));
        return proto.build();
    }

    static Partition toProto(TopicIdPartition partition) {
        return Partition.newBuilder()
                .setTopic(partition.topic())
                .setTopicId(bytes(partition.topicId()))
                .setPartition(partition.partition())
                .build();
    }

    /**
     * Converts a stored segment to Kafka's metadata. A duplicate is presented as an unfinished copy, which Kafka
     * eventually deletes but does not count in the partition's size.
     */
    static RemoteLogSegmentMetadata fromProto(TopicIdPartition partition, StoredSegment stored) {
        Segment segment = stored.getSegment();
        ByteBuffer id = segment.getId().asReadOnlyByteBuffer();
        var metadata = new RemoteLogSegmentMetadata(
                new RemoteLogSegmentId(partition, new Uuid(id.getLong(), id.getLong())),
                segment.getStartOffset(),
                segment.getEndOffset(),
                stored.getMaxTimestampMs(),
                UNKNOWN_BROKER,
                stored.getStoredAtMs(),
                Math.toIntExact(stored.getSize()),
                Optional.empty(),
                stored.getIsDuplicate() ? COPY_SEGMENT_STARTED : COPY_SEGMENT_FINISHED,
                segment.getEpochsList().stream().collect(toMap(EpochStart::getEpoch, EpochStart::getStartOffset)));
        return stored.getHasAborts() ? metadata : KafkaVersions.withNoAborts(metadata);
    }

    /** Returns a segment's id, partition and offsets, for messages. */
    static String describe(RemoteLogSegmentMetadata segment) {
        return String.format(
                "segment %s of %s (offsets %d to %d)",
                segment.remoteLogSegmentId().id(),
                segment.topicIdPartition().topicPartition(),
                segment.startOffset(),
                segment.endOffset());
    }

    /** Returns the error message for a failed action on a segment, such as "copy". */
    static String failure(String action, RemoteLogSegmentMetadata segment, Exception cause) {
        String reason = cause instanceof StatusException ? cause.getMessage() : cause.toString();
        return "cannot " + action + " " + describe(segment) + ": " + reason;
    }

    private static ByteString bytes(Uuid id) {
        return ByteString.copyFrom(ByteBuffer.allocate(16)
                .putLong(id.getMostSignificantBits())
                .putLong(id.getLeastSignificantBits())
                .flip());
    }
}
