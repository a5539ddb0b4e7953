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

/** Questions to the sidecar's index. No failure is ever an empty answer, which would make consumers reset. */
final class Lookups {
    private static final Logger LOG = LoggerFactory.getLogger(Lookups.class);
    private static final long WARN_EVERY_NS = SECONDS.toNanos(10);

    private final Connection connection;
    private final Duration timeout;
    private final AtomicLong warnedAt = new AtomicLong(System.nanoTime() - WARN_EVERY_NS);

    Lookups(Connection connection, Duration timeout) {
        this.connection = connection;
        this.timeout = timeout;
    }

    void load(List<Assignment> partitions) throws RemoteStorageException {
        var request = LoadRequest.newBuilder();
        partitions.forEach(partition -> request.addReplicas(partition.toProto()));
        ask(SegmentsGrpc.getLoadMethod(), request.build(), partitions.size() == 1 ? partitions.get(0) : "partitions");
    }

    Optional<Found> find(Assignment partition, int epoch, long offset, boolean withAborts)
            throws RemoteStorageException {
        long askedNs = System.nanoTime();
        var request = FindSegmentRequest.newBuilder()
                .setReplica(partition.toProto())
                .setEpoch(epoch)
                .setOffset(offset)
                .setWithAborts(withAborts);
        FindSegmentResponse reply = ask(SegmentsGrpc.getFindSegmentMethod(), request.build(), partition);
        if (!reply.hasFound()) {
            return Optional.empty();
        }
        RemoteLogSegmentMetadata segment = Segments.fromProto(partition.id, reply.getFound());
        return Optional.of(new Found(segment, epoch, offset, reply.getSameUntil(), askedNs));
    }

    Optional<Long> highestOffset(Assignment partition, int epoch) throws RemoteStorageException {
        var request = GetHighestOffsetRequest.newBuilder()
                .setReplica(partition.toProto())
                .setEpoch(epoch);
        GetHighestOffsetResponse reply = ask(SegmentsGrpc.getGetHighestOffsetMethod(), request.build(), partition);
        return reply.hasOffset() ? Optional.of(reply.getOffset()) : Optional.empty();
    }

    /** Whole, since an iterator could not report a failure halfway. */
    List<RemoteLogSegmentMetadata> list(Assignment partition, OptionalInt epoch) throws RemoteStorageException {
        var request = ListSegmentsRequest.newBuilder().setReplica(partition.toProto());
        epoch.ifPresent(request::setEpoch);
        List<RemoteLogSegmentMetadata> segments = new ArrayList<>();
        try (var call = connection.ask(SegmentsGrpc.getListSegmentsMethod(), timeout, request.build())) {
            for (ListSegmentsResponse reply; (reply = call.receive()) != null; ) {
                reply.getSegmentsList().forEach(stored -> segments.add(Segments.fromProto(partition.id, stored)));
            }
        } catch (StatusException e) {
            throw checkedOrThrow(partition, e);
        }
        return segments;
    }

    private <Q, R> R ask(MethodDescriptor<Q, R> method, Q request, Object subject) throws RemoteStorageException {
        try (var call = connection.ask(method, timeout, request)) {
            return call.awaitSuccess();
        } catch (StatusException e) {
            throw checkedOrThrow(subject, e);
        }
    }

    private RemoteStorageException checkedOrThrow(Object subject, StatusException cause) {
        String message = "cannot look up the segments of " + subject + ": " + cause.getMessage();
        Status.Code code = cause.getStatus().getCode();
        long last = warnedAt.get();
        long now = System.nanoTime();
        // Kafka logs a retriable failure only at DEBUG.
        if (!Thread.currentThread().isInterrupted()
                && now - last >= WARN_EVERY_NS
                && warnedAt.compareAndSet(last, now)) {
            LOG.warn("{}", message);
        }
        if (code == Status.Code.DATA_LOSS) {
            return new RemoteStorageException(message, cause);
        }
        throw new ReplicaNotAvailableException(message, cause);
    }
}
