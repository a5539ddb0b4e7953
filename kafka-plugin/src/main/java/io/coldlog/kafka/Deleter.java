package io.coldlog.kafka;

import io.coldlog.internal.v1.DeleteAllRequest;
import io.coldlog.internal.v1.DeleteRequest;
import io.coldlog.internal.v1.ListSegmentsRequest;
import io.coldlog.internal.v1.ListSegmentsResponse;
import io.coldlog.internal.v1.Replica;
import io.coldlog.internal.v1.Segment;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.internal.v1.StoredSegment;
import io.coldlog.kafka.PendingDelete.OfPartition;
import io.grpc.MethodDescriptor;
import io.grpc.StatusException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import org.apache.kafka.common.TopicIdPartition;

/** Makes the sidecar calls that delete segments from the archive. */
final class Deleter {
    /**
     * A margin for clock skew. The sidecar's clock timestamps each copy, so a copy made before tiering was disabled can
     * appear to be later.
     */
    private static final long CLOCK_MARGIN_MS = 2_000;

    private final Connection connection;
    private final Duration timeout;

    Deleter(Connection connection, Duration timeout) {
        this.connection = connection;
        this.timeout = timeout;
    }

    /** Deletes one segment. */
    void delete(Segment segment) throws StatusException {
        call(
                SegmentsGrpc.getDeleteMethod(),
                DeleteRequest.newBuilder().setSegment(segment).build());
    }

    /** Deletes all of a partition's segments, unless its tiering was re-enabled and a newer segment has been stored. */
    void deleteAll(OfPartition delete) throws StatusException {
        var request = DeleteAllRequest.newBuilder()
                .setPartition(Segments.toProto(delete.partition))
                .setTopicDeleted(delete.topicDeleted)
                .setKeepIfStoredAfterMs(delete.requestedAtMs + CLOCK_MARGIN_MS);
        try {
            call(SegmentsGrpc.getDeleteAllMethod(), request.build());
        } catch (StatusException e) {
            if (!Connection.isUnknownMethod(e.getStatus())) {
                throw e;
            }
            deleteOneByOne(delete);
        }
    }

    /** Emulates {@code DeleteAll} for a sidecar that is too old to have that call. */
    private void deleteOneByOne(OfPartition delete) throws StatusException {
        var request = ListSegmentsRequest.newBuilder().setReplica(withFreshListing(delete.partition));
        List<StoredSegment> segments = new ArrayList<>();
        try (var call = connection.startWithRequest(SegmentsGrpc.getListSegmentsMethod(), timeout, request.build())) {
            for (ListSegmentsResponse reply; (reply = call.receive()) != null; ) {
                segments.addAll(reply.getSegmentsList());
            }
        }
        boolean wasReenabled = !delete.topicDeleted
                && segments.stream()
                        .anyMatch(segment -> segment.getStoredAtMs() > delete.requestedAtMs + CLOCK_MARGIN_MS);
        if (!wasReenabled) {
            segments.sort(
                    Comparator.comparingLong(stored -> -stored.getSegment().getEndOffset()));
            for (StoredSegment stored : segments) {
                delete(stored.getSegment());
            }
        }
    }

    private static Replica withFreshListing(TopicIdPartition partition) {
        return Replica.newBuilder()
                .setPartition(Segments.toProto(partition))
                .setMaxAgeMs(0)
                .build();
    }

    private <Q> void call(MethodDescriptor<Q, ?> method, Q request) throws StatusException {
        try (var call = connection.startWithRequest(method, timeout, request)) {
            call.awaitSuccess();
        }
    }
}
