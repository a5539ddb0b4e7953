package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.FindSegmentRequest;
import io.coldlog.internal.v1.FindSegmentResponse;
import io.coldlog.internal.v1.GetHighestOffsetRequest;
import io.coldlog.internal.v1.GetHighestOffsetResponse;
import io.coldlog.internal.v1.ListSegmentsRequest;
import io.coldlog.internal.v1.ListSegmentsResponse;
import io.coldlog.internal.v1.LoadRequest;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.StatusException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.OptionalInt;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.common.errors.ReplicaNotAvailableException;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Queries the sidecar's segment index. A failure always throws, since an empty result would make consumers reset their
 * offsets.
 */
final class IndexClient {
    private static final Logger LOG = LoggerFactory.getLogger(IndexClient.class);
    private static final long WARN_EVERY_NS = SECONDS.toNanos(10);

    private final Connection connection;
    private final Duration timeout;
    private final AtomicLong warnedAtNs = new AtomicLong(System.nanoTime() - WARN_EVERY_NS);

    IndexClient(Connection connection, Duration timeout) {
        this.connection = connection;
        this.timeout = timeout;
    }

    /** Has the sidecar list the segments of these partitions, and waits until it has. */
    void load(List<Assignment> partitions) throws RemoteStorageException {
        var request = LoadRequest.newBuilder();
        partitions.forEach(partition -> request.addReplicas(partition.toProto()));
        query(SegmentsGrpc.getLoadMethod(), request.build(), partitions.size() == 1 ? partitions.get(0) : "partitions");
    }

    /** The reason for a search, which decides what the sidecar looks for. */
    enum Search {
        /** Finds the segment that holds an offset. */
        SEGMENT,
        /** Finds the same segment, and has the sidecar start to download it from that offset. */
        SEGMENT_TO_READ,
        /** Finds the first segment at or after the offset that has aborted transactions. */
        NEXT_WITH_ABORTS
    }

    /** Finds a segment of a leader epoch. */
    Optional<CachedLookup> find(Assignment partition, int epoch, long offset, Search search)
            throws RemoteStorageException {
        long requestedAtNs = System.nanoTime();
        var request = FindSegmentRequest.newBuilder()
                .setReplica(partition.toProto())
                .setEpoch(epoch)
                .setOffset(offset)
                .setWithAborts(search == Search.NEXT_WITH_ABORTS)
                .setWillRead(search == Search.SEGMENT_TO_READ);
        FindSegmentResponse reply = query(SegmentsGrpc.getFindSegmentMethod(), request.build(), partition);
        if (!reply.hasFound()) {
            if (reply.hasLogStart() && search == Search.SEGMENT_TO_READ) {
                CloneLogStart.advance(partition.id, reply.getLogStart());
            }
            return Optional.empty();
        }
        RemoteLogSegmentMetadata segment = Segments.fromProto(partition.id, reply.getFound());
        return Optional.of(new CachedLookup(segment, epoch, offset, reply.getSameUntil(), requestedAtNs));
    }

    /** Returns the highest tiered offset of a leader epoch, if there is one. */
    Optional<Long> highestOffset(Assignment partition, int epoch) throws RemoteStorageException {
        var request = GetHighestOffsetRequest.newBuilder()
                .setReplica(partition.toProto())
                .setEpoch(epoch);
        GetHighestOffsetResponse reply = query(SegmentsGrpc.getGetHighestOffsetMethod(), request.build(), partition);
        return reply.hasOffset() ? Optional.of(reply.getOffset()) : Optional.empty();
    }

    /** Lists a partition's segments. Returns a complete list, since an iterator could not report a failure midway. */
    List<RemoteLogSegmentMetadata> list(Assignment partition, OptionalInt epoch) throws RemoteStorageException {
        var request = ListSegmentsRequest.newBuilder().setReplica(partition.toProto());
        epoch.ifPresent(request::setEpoch);
        List<RemoteLogSegmentMetadata> segments = new ArrayList<>();
        try (var call = connection.startWithRequest(SegmentsGrpc.getListSegmentsMethod(), timeout, request.build())) {
            for (ListSegmentsResponse reply; (reply = call.receive()) != null; ) {
                reply.getSegmentsList().forEach(stored -> segments.add(Segments.fromProto(partition.id, stored)));
            }
        } catch (StatusException e) {
            throw toCheckedOrThrow(partition, e);
        }
        return segments;
    }

    private <Q, R> R query(MethodDescriptor<Q, R> method, Q request, Object subject) throws RemoteStorageException {
        try (var call = connection.startWithRequest(method, timeout, request)) {
            return call.awaitSuccess();
        } catch (StatusException e) {
            throw toCheckedOrThrow(subject, e);
        }
    }

    /** Returns a checked exception for data loss. Throws an exception that Kafka retries for any other failure. */
    private RemoteStorageException toCheckedOrThrow(Object subject, StatusException cause) {
        String message = "cannot look up the segments of " + subject + ": " + cause.getMessage();
        Status.Code code = cause.getStatus().getCode();
        long last = warnedAtNs.get();
        long now = System.nanoTime();
        // Kafka logs a retriable failure only at DEBUG.
        if (!Thread.currentThread().isInterrupted()
                && now - last >= WARN_EVERY_NS
                && warnedAtNs.compareAndSet(last, now)) {
            LOG.warn("{}", message);
        }
        if (code == Status.Code.DATA_LOSS) {
            return new RemoteStorageException(message, cause);
        }
        throw new ReplicaNotAvailableException(message, cause);
    }
}
