package io.coldlog.kafka;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.CopyHeader;
import io.coldlog.internal.v1.CopyRequest;
import io.coldlog.internal.v1.CopyResponse;
import io.coldlog.internal.v1.LogSource;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.kafka.SegmentOwnerCache.Owner;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Sends segments to the sidecar by path, or as a stream if the sidecar cannot open the path.
 *
 * <p>After a plain {@link RemoteStorageException}, Kafka deletes the remote segment. If only the reply was lost, a new
 * leader may already rely on that segment. That exception is therefore thrown only when the segment is certainly not in
 * the index. Every other failure goes through {@link UnconfirmedCopyException}.
 */
final class Copier {
    private static final Logger LOG = LoggerFactory.getLogger(Copier.class);
    private static final Metadata.Key<String> INDEXED =
            Metadata.Key.of("coldlog-indexed", Metadata.ASCII_STRING_MARSHALLER);
    private static final Metadata.Key<String> REFUSED =
            Metadata.Key.of("coldlog-refused", Metadata.ASCII_STRING_MARSHALLER);

    private final Connection connection;
    private final Duration timeout;
    private final SegmentOwnerCache owners;
    private final AtomicBoolean fallbackLogged = new AtomicBoolean();

    Copier(Connection connection, Duration timeout, SegmentOwnerCache owners) {
        this.connection = connection;
        this.timeout = timeout;
        this.owners = owners;
    }

    /** Uploads a segment and its indexes, and records in the owner cache whether the archive may hold it. */
    void copy(RemoteLogSegmentMetadata segment, LogSegmentData data) throws RemoteStorageException {
        boolean isRetry = owners.of(segment) == Owner.COLDLOG;
        owners.remember(segment, Owner.COLDLOG);
        CopyAttempt copy = new CopyAttempt();
        try (SourceLog log = new SourceLog(data.logSegment(), segment.segmentSizeInBytes())) {
            copy.run(
                    CopyHeader.newBuilder()
                            .setSegment(Segments.toProto(segment))
                            .setIndexes(Indexes.load(data))
                            .setMaxTimestampMs(segment.maxTimestampMs())
                            .setBrokerId(segment.brokerId()),
                    log);
        } catch (IOException | StatusException e) {
            String message = Segments.failure("copy", segment, e);
            if (copy.unconfirmedCalls == 0) {
                if (!isRetry) {
                    owners.remember(segment, Owner.NOBODY);
                }
                throw new RemoteStorageException(message, e);
            }
            // Kafka logs a retriable failure without its cause.
            LOG.warn("{}. It may have been stored, so Kafka is asked to keep it and to try again.", message);
            throw UnconfirmedCopyException.toCheckedOrThrow(message, e);
        }
    }

    private static boolean isPathRefused(StatusException e) {
        Status.Code code = e.getStatus().getCode();
        return (code == Status.Code.PERMISSION_DENIED || code == Status.Code.NOT_FOUND) && !isCallerRefused(e);
    }

    /** Returns true if the sidecar rejected the plugin's credential or role before it looked at the segment. */
    private static boolean isCallerRefused(StatusException e) {
        return hasTrailer(e, REFUSED, "caller");
    }

    private static boolean hasTrailer(StatusException e, Metadata.Key<String> key, String value) {
        return e.getTrailers() != null && value.equals(e.getTrailers().get(key));
    }

    /** One attempt to copy a segment: a call by path, and then a streaming call if the path is refused. */
    private final class CopyAttempt {
        /** The number of started calls for which the sidecar has not confirmed that nothing was indexed. */
        int unconfirmedCalls;

        void run(CopyHeader.Builder header, SourceLog log) throws IOException, StatusException {
            try {
                call(header, log.byPath(), log);
            } catch (StatusException e) {
                if (!isPathRefused(e)) {
                    throw e;
                }
                if (!fallbackLogged.getAndSet(true)) {
                    LOG.warn(
                            "Streaming segments that the sidecar cannot open ({}). Streaming adds load to the broker;"
                                    + " to avoid it, give `coldlog serve` each log dir with --log-dir.",
                            e.getMessage());
                }
                call(header, log.streamed(), log);
            }
        }

        private void call(CopyHeader.Builder header, LogSource source, SourceLog log)
                throws IOException, StatusException {
            try (var call = connection.start(SegmentsGrpc.getCopyMethod(), timeout)) {
                unconfirmedCalls++;
                call.send(CopyRequest.newBuilder()
                        .setHeader(header.setLog(source))
                        .build());
                if (source.hasStreamed()) {
                    sendChunks(call, log);
                }
                call.finishSending();
                call.awaitSuccess();
            } catch (StatusException e) {
                if (hasTrailer(e, INDEXED, "no") || isCallerRefused(e)) {
                    unconfirmedCalls--;
                }
                throw e;
            }
        }

        private void sendChunks(BlockingCall<CopyRequest, CopyResponse> call, SourceLog log)
                throws IOException, StatusException {
            for (long position = 0; position < log.size(); ) {
                ByteString chunk = log.chunkAt(position);
                if (!call.send(CopyRequest.newBuilder().setChunk(chunk).build())) {
                    return;
                }
                position += chunk.size();
            }
        }
    }
}
