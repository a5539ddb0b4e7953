package io.coldlog.kafka;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.EpochStart;
import io.coldlog.internal.v1.Partition;
import io.coldlog.internal.v1.Segment;
import io.grpc.StatusException;
import java.nio.ByteBuffer;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/** Names one of Kafka's segments, to the sidecar and to people. */
final class Segments {
    private Segments() {}

    static Segment toProto(RemoteLogSegmentMetadata segment) {
        TopicIdPartition partition = segment.topicIdPartition();
        Segment.Builder proto = Segment.newBuilder()
                .setPartition(Partition.newBuilder()
                        .setTopic(partition.topic())
                        .setTopicId(bytes(partition.topicId()))
                        .setPartition(partition.partition()))
                .setId(bytes(segment.remoteLogSegmentId().id()))
                .setStartOffset(segment.startOffset())
                .setEndOffset(segment.endOffset());
        segment.segmentLeaderEpochs()
                .forEach((epoch, start) ->
                        proto.addEpochs(EpochStart.newBuilder().setEpoch(epoch).setStartOffset(start)));
        return proto.build();
    }

    static String describe(RemoteLogSegmentMetadata segment) {
        return "segment %s of %s (offsets %d to %d)"
                .formatted(
                        segment.remoteLogSegmentId().id(),
                        segment.topicIdPartition().topicPartition(),
                        segment.startOffset(),
                        segment.endOffset());
    }

    /** The message for an action that failed, such as "copy". */
    static String failure(String action, RemoteLogSegmentMetadata segment, Exception cause) {
        String why = cause instanceof StatusException ? cause.getMessage() : cause.toString();
        return "cannot " + action + " " + describe(segment) + ": " + why;
    }

    private static ByteString bytes(Uuid id) {
        return ByteString.copyFrom(ByteBuffer.allocate(16)
                .putLong(id.getMostSignificantBits())
                .putLong(id.getLeastSignificantBits())
                .flip());
    }
}
