package io.coldlog.kafka;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import io.coldlog.internal.v1.IndexFiles;
import io.coldlog.internal.v1.IndexKind;
import io.coldlog.internal.v1.ReadIndexRequest;
import io.coldlog.internal.v1.ReadIndexResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;

/** Loads a segment's index files for upload, and fetches them from the sidecar. An index is never returned in part. */
final class Indexes {
    /** The sidecar's request size limit, which also bounds the size of any stored index. */
    private static final long MAX_BYTES = 128 << 20;

    private static final Map<IndexType, IndexKind> KINDS = Map.of(
            IndexType.OFFSET,
            IndexKind.INDEX_KIND_OFFSET,
            IndexType.TIMESTAMP,
            IndexKind.INDEX_KIND_TIME,
            IndexType.TRANSACTION,
            IndexKind.INDEX_KIND_TRANSACTION,
            IndexType.PRODUCER_SNAPSHOT,
            IndexKind.INDEX_KIND_PRODUCER_SNAPSHOT,
            IndexType.LEADER_EPOCH,
            IndexKind.INDEX_KIND_LEADER_EPOCHS);

    private Indexes() {}

    /** Reads a segment's index files. Fails if one has disappeared, since it must not be stored as absent. */
    static IndexFiles load(LogSegmentData data) throws IOException {
        IndexFiles.Builder files = IndexFiles.newBuilder()
                .setOffset(load(data.offsetIndex()))
                .setTime(load(data.timeIndex()))
                .setProducerSnapshot(load(data.producerSnapshotIndex()))
                .setLeaderEpochs(ByteString.copyFrom(data.leaderEpochIndex().duplicate()));
        if (data.transactionIndex().isPresent()) {
            files.setTransaction(load(data.transactionIndex().get()));
        }
        return files.build();
    }

    private static ByteString load(Path file) throws IOException {
        if (Files.size(file) > MAX_BYTES) {
            throw new IOException(file + " is over the limit of " + MAX_BYTES + " bytes");
        }
        return UnsafeByteOperations.unsafeWrap(Files.readAllBytes(file));
    }

    /** Fetches one index file. Throws {@link RemoteResourceNotFoundException} if the segment has no such file. */
    static InputStream fetch(Connection connection, Duration timeout, RemoteLogSegmentMetadata segment, IndexType type)
            throws RemoteStorageException {
        try {
            return read(connection, timeout, segment, type)
                    .orElseThrow(() -> new RemoteResourceNotFoundException(
                            Segments.describe(segment) + " has no " + type + " index"))
                    .newInput();
        } catch (StatusException e) {
            String message = Segments.failure("read the " + type + " index of", segment, e);
            // Kafka caches "no transaction index" as "no aborts", which a missing segment does not prove.
            if (e.getStatus().getCode() == Status.Code.NOT_FOUND && type != IndexType.TRANSACTION) {
                throw new RemoteResourceNotFoundException(message, e);
            }
            throw new RemoteStorageException(message, e);
        }
    }

    /**
     * Returns true if the archive has the segment. Requests the smallest index, which loads segment metadata that the
     * following read needs anyway.
     */
    static boolean isArchived(Connection connection, Duration timeout, RemoteLogSegmentMetadata segment)
            throws StatusException {
        try {
            read(connection, timeout, segment, IndexType.LEADER_EPOCH);
            return true;
        } catch (StatusException e) {
            if (e.getStatus().getCode() == Status.Code.NOT_FOUND) {
                return false;
            }
            throw e;
        }
    }

    private static Optional<ByteString> read(
            Connection connection, Duration timeout, RemoteLogSegmentMetadata segment, IndexType type)
            throws StatusException {
        var request = ReadIndexRequest.newBuilder()
                .setSegment(Segments.toProto(segment))
                .setKind(KINDS.get(type))
                .build();
        try (var call = connection.startWithRequest(SegmentsGrpc.getReadIndexMethod(), timeout, request)) {
            return receive(call);
        }
    }

    /** Joins the replies. Returns empty if the sidecar reports no such file and then ends the call successfully. */
    private static Optional<ByteString> receive(BlockingCall<?, ReadIndexResponse> call) throws StatusException {
        ReadIndexResponse first = call.receive();
        if (first == null) {
            throw invalidReply("the sidecar sent no reply");
        }
        long size = first.getSize();
        if (size < 0 || size > MAX_BYTES) {
            throw invalidReply("the sidecar reported an invalid size of " + size + " bytes");
        }
        ByteString index = first.getData();
        for (ReadIndexResponse next; index.size() <= size && (next = call.receive()) != null; ) {
            index = index.concat(next.getData());
        }
        if (index.size() != size) {
            throw invalidReply("got " + index.size() + " bytes of " + size);
        }
        return first.hasSize() ? Optional.of(index) : Optional.empty();
    }

    private static StatusException invalidReply(String reason) {
        return Status.INTERNAL.withDescription(reason).asException();
    }
}
