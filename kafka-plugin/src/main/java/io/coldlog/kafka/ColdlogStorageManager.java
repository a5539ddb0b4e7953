package io.coldlog.kafka;

import io.coldlog.internal.v1.DeleteRequest;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.kafka.Owners.Owner;
import io.grpc.StatusException;
import java.io.InputStream;
import java.util.Map;
import java.util.Optional;
import java.util.function.LongSupplier;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Kafka's tiered storage, forwarded to a coldlog sidecar.
 *
 * <p>The one required setting is {@code rsm.config.address}: {@code HOST:PORT} or {@code unix:PATH}. The sidecar need not be
 * up yet. Every call has a deadline, and an interrupt cancels it and leaves the thread's flag set.
 */
public final class ColdlogStorageManager implements RemoteStorageManager {
    private static final Logger LOG = LoggerFactory.getLogger(ColdlogStorageManager.class);

    private final Timeouts timeouts;
    private final Owners owners = new Owners();
    private final BlockFiles files;
    private volatile Connection connection;
    private volatile Copier copier;
    /** Null unless the broker had another plugin before. */
    private volatile Handover handover;

    /** Called by the broker, which then calls {@link #configure}. */
    public ColdlogStorageManager() {
        this(Timeouts.DEFAULT, System::nanoTime);
    }

    ColdlogStorageManager(Timeouts timeouts, LongSupplier clockNs) {
        this.timeouts = timeouts;
        files = new BlockFiles(clockNs);
    }

    @Override
    public void configure(Map<String, ?> configs) {
        connection = Connection.configured("rsm.config.", configs, timeouts);
        copier = new Copier(connection, timeouts.copy(), owners);
        LOG.info("Tiering through {}", connection);
        PreviousPlugin.load(configs).ifPresent(previous -> {
            handover = new Handover(previous, connection, timeouts.request(), owners);
            System.setProperty(Handover.IN_USE, "true");
            LOG.info("Segments that are not in coldlog's archive are read and deleted by {}", previous);
        });
    }

    @Override
    public Optional<CustomMetadata> copyLogSegmentData(RemoteLogSegmentMetadata segment, LogSegmentData data)
            throws RemoteStorageException {
        copier.copy(segment, data);
        // Kafka deletes a copy whose custom metadata is over its limit, even one that another broker relies on.
        return Optional.empty();
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int startPosition)
            throws RemoteStorageException {
        return isForeign(segment)
                ? handover.read(segment, previous -> previous.fetchLogSegment(segment, startPosition))
                : stream(segment, startPosition, Integer.MAX_VALUE);
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int startPosition, int endPosition)
            throws RemoteStorageException {
        return isForeign(segment)
                ? handover.read(segment, previous -> previous.fetchLogSegment(segment, startPosition, endPosition))
                : stream(segment, startPosition, endPosition);
    }

    private boolean isForeign(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        return handover != null && handover.isForeign(segment);
    }

    private InputStream stream(RemoteLogSegmentMetadata segment, int startPosition, int endPosition)
            throws RemoteStorageException {
        int size = segment.segmentSizeInBytes();
        if (startPosition < 0 || startPosition > size || endPosition < startPosition) {
            throw new RemoteStorageException("cannot read positions %d to %d of %s, which has %d bytes"
                    .formatted(startPosition, endPosition, Segments.describe(segment), size));
        }
        long end = Math.min(endPosition + 1L, size);
        return new SegmentStream(connection, files, timeouts.request(), segment, startPosition, end);
    }

    @Override
    public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        return isForeign(segment)
                ? handover.fetchIndex(segment, type)
                : Indexes.fetch(connection, timeouts.request(), segment, type);
    }

    @Override
    public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        // A topic that is switched off fails a copy each round, and each delete of one would leave a tombstone.
        if (owners.of(segment) != Owner.NOBODY) {
            if (handover == null) {
                delete(segment);
            } else {
                handover.delete(segment, () -> delete(segment));
            }
        }
        owners.forget(segment);
    }

    private void delete(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        var request =
                DeleteRequest.newBuilder().setSegment(Segments.toProto(segment)).build();
        try (var call = connection.ask(SegmentsGrpc.getDeleteMethod(), timeouts.request(), request)) {
            call.awaitSuccess();
        } catch (StatusException e) {
            throw new RemoteStorageException(Segments.failure("delete", segment, e), e);
        } finally {
            files.giveBack(segment.remoteLogSegmentId().id());
        }
    }

    @Override
    public void close() {
        if (handover != null) {
            System.clearProperty(Handover.IN_USE);
            Utils.closeQuietly(handover, "the previous plugin");
        }
        if (connection != null) {
            connection.close();
        }
    }
}
