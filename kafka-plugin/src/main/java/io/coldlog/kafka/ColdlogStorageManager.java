package io.coldlog.kafka;

import io.coldlog.kafka.PendingDelete.OfPartition;
import io.coldlog.kafka.PendingDelete.OfSegment;
import io.coldlog.kafka.SegmentOwnerCache.Owner;
import io.grpc.StatusException;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.util.Map;
import java.util.Optional;
import java.util.function.LongSupplier;
import java.util.function.Supplier;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * A {@link RemoteStorageManager} that forwards Kafka's tiered storage calls to a coldlog sidecar.
 *
 * <p>With {@code rsm.config.store} or {@code rsm.config.config.file}, it runs the sidecar itself. With
 * {@code rsm.config.address}, it uses one that runs separately. Every call has a deadline. An interrupt cancels the call
 * and leaves the thread's interrupt flag set.
 *
 * <p>Calls on threads that the broker shares with other work do not wait for the store: see {@link Caller}.
 */
public final class ColdlogStorageManager implements RemoteStorageManager {
    private static final Logger LOG = LoggerFactory.getLogger(ColdlogStorageManager.class);

    static final String JOURNAL = "coldlog-storage-manager.deletes";

    /** The index files that a replica needs to start from the tier. */
    private static final class ReplicaState {
        final byte[] leaderEpochs;
        final byte[] producerSnapshot;

        ReplicaState(byte[] leaderEpochs, byte[] producerSnapshot) {
            this.leaderEpochs = leaderEpochs;
            this.producerSnapshot = producerSnapshot;
        }
    }

    private final Timeouts timeouts;
    private final LongSupplier clockNs;
    private final Supplier<Caller> caller;
    private final BackgroundLoads<RemoteLogSegmentId, ReplicaState> replicaStates =
            new BackgroundLoads<>(WaitBudget.forEachThread());

    private final IndexCacheReads indexCacheReads = new IndexCacheReads();
    private final SegmentOwnerCache owners = new SegmentOwnerCache();
    /** Null if the sidecar runs separately. */
    private volatile EmbeddedSidecar sidecar;

    private volatile Connection connection;
    private volatile SharedBlocks sharedBlocks;
    private volatile Copier copier;
    private volatile Deleter deleter;
    private volatile BackgroundDeletes deletes;
    private volatile CheckpointReporter reporter;
    private volatile RestoreWorker restores;
    /** Routes calls for a previous plugin's segments. Null unless a previous plugin is configured. */
    private volatile MigrationRouter migration;

    /** Creates the manager. The broker calls this constructor, and then {@link #configure}. */
    public ColdlogStorageManager() {
        this(Timeouts.DEFAULT, System::nanoTime, Caller::current);
    }

    ColdlogStorageManager(Timeouts timeouts, LongSupplier clockNs, Supplier<Caller> caller) {
        this.caller = caller;
        this.timeouts = timeouts;
        this.clockNs = clockNs;
    }

    /** Reads the {@code rsm.config.} settings, starts any embedded sidecar, and resumes pending deletes. */
    @Override
    public void configure(Map<String, ?> configs) {
        KafkaVersions.requireSupported();
        LogDirs logDirs = LogDirs.find("rsm.config.", configs);
        Optional<SidecarCommand> command = SidecarCommand.fromSettings(configs, logDirs);
        Address address =
                command.isPresent() ? command.get().address : Address.parse("rsm.config.", configs.get("address"));
        connection = Connection.fromSettings("rsm.config.", configs, address, logDirs.clusterId, timeouts);
        sidecar = command.map(EmbeddedSidecar::start).orElse(null);
        sharedBlocks = new SharedBlocks(connection, timeouts.request, clockNs);
        deleter = new Deleter(connection, timeouts.request);
        copier = new Copier(connection, timeouts.copy, owners);
        LOG.info("Tiering through {}", connection);
        PreviousPlugin.load(configs).ifPresent(previous -> {
            migration = new MigrationRouter(previous, connection, timeouts.request, owners);
            System.setProperty(MigrationRouter.HAS_PREVIOUS_PLUGIN_PROPERTY, "true");
            LOG.info("Segments that are not in coldlog's archive are read and deleted by {}", previous);
        });
        deletes = new BackgroundDeletes(new DeleteJournal(logDirs.paths, JOURNAL), this::runPendingDelete);
        deletes.start();
        reporter = new CheckpointReporter(connection, logDirs.paths);
        reporter.start();
        restores = new RestoreWorker(connection, logDirs.paths);
        restores.start();
    }

    /** Uploads a segment and its indexes, and returns once they are durable and in the archive's index. */
    @Override
    public Optional<CustomMetadata> copyLogSegmentData(RemoteLogSegmentMetadata segment, LogSegmentData data)
            throws RemoteStorageException {
        copier.copy(segment, data);
        // Kafka deletes a copy whose custom metadata is over its limit, even one that another broker relies on.
        return Optional.empty();
    }

    /** Returns a stream of the segment's bytes from {@code startPosition} to its end. */
    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int startPosition)
            throws RemoteStorageException {
        return belongsToPreviousPlugin(segment)
                ? migration.read(segment, previous -> previous.fetchLogSegment(segment, startPosition))
                : stream(segment, startPosition, Integer.MAX_VALUE);
    }

    /** Returns a stream of the segment's bytes from {@code startPosition} to {@code endPosition}, inclusive. */
    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int startPosition, int endPosition)
            throws RemoteStorageException {
        return belongsToPreviousPlugin(segment)
                ? migration.read(segment, previous -> previous.fetchLogSegment(segment, startPosition, endPosition))
                : stream(segment, startPosition, endPosition);
    }

    private boolean belongsToPreviousPlugin(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        return migration != null && migration.belongsToPreviousPlugin(segment);
    }

    private InputStream stream(RemoteLogSegmentMetadata segment, int startPosition, int endPosition)
            throws RemoteStorageException {
        int size = segment.segmentSizeInBytes();
        if (startPosition < 0 || startPosition > size || endPosition < startPosition) {
            throw new RemoteStorageException(String.format(
                    "cannot read positions %d to %d of %s, which has %d bytes",
                    startPosition, endPosition, Segments.describe(segment), size));
        }
        long end = Math.min(endPosition + 1L, size);
        InputStream stream = new SegmentStream(sharedBlocks, segment, startPosition, end);
        return AttachedSegmentStream.isAttached(segment) ? new AttachedSegmentStream(stream) : stream;
    }

    /** Returns one of the segment's index files. */
    @Override
    public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        boolean isReplicaState = type == IndexType.LEADER_EPOCH || type == IndexType.PRODUCER_SNAPSHOT;
        if (isReplicaState && caller.get() == Caller.REPLICA_FETCHER) {
            try {
                return new ByteArrayInputStream(replicaState(segment, type));
            } catch (RemoteStorageException e) {
                ReplicaReset.run(segment.topicIdPartition().topicPartition());
                throw e;
            }
        }
        return indexCacheReads.run(() -> readIndex(segment, type));
    }

    /**
     * Returns the leader epochs or the producer snapshot. Kafka requests them in that order, and both are loaded by the
     * first request, so the second never fails.
     */
    private byte[] replicaState(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        ReplicaState state = replicaStates.get(
                segment.remoteLogSegmentId(),
                "the leader epochs and producer snapshot of " + Segments.describe(segment),
                () -> new ReplicaState(
                        readWhole(segment, IndexType.LEADER_EPOCH), readWhole(segment, IndexType.PRODUCER_SNAPSHOT)));
        if (type == IndexType.LEADER_EPOCH) {
            return state.leaderEpochs;
        }
        replicaStates.forget(segment.remoteLogSegmentId());
        return state.producerSnapshot;
    }

    private byte[] readWhole(RemoteLogSegmentMetadata segment, IndexType type)
            throws RemoteStorageException, IOException {
        try (InputStream index = readIndex(segment, type)) {
            return index.readAllBytes();
        }
    }

    private InputStream readIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        return belongsToPreviousPlugin(segment)
                ? migration.fetchIndex(segment, type)
                : Indexes.fetch(connection, timeouts.request, segment, type);
    }

    /**
     * Deletes a segment. If Kafka is deleting the whole partition, journals the delete and runs it in the background.
     */
    @Override
    public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        Caller currentCaller = caller.get();
        if (currentCaller.deletesPartition()) {
            deleteLater(segment, currentCaller == Caller.TOPIC_DELETION);
        } else {
            deleteNow(segment);
        }
    }

    /**
     * Queues a background delete. This is reached only with Kafka's built-in metadata manager, since
     * {@link ColdlogMetadataManager} deletes whole partitions itself.
     */
    private void deleteLater(RemoteLogSegmentMetadata segment, boolean topicDeleted) {
        if (topicDeleted) {
            deletes.add(new OfPartition(segment.topicIdPartition(), true, System.currentTimeMillis()));
        }
        // A topic that still exists may have tiering re-enabled before the delete runs. Kafka has then forgotten only
        // these segments, so they are deleted individually. A previous plugin can only delete individual segments.
        if (!topicDeleted || migration != null) {
            deletes.add(new OfSegment(segment));
        }
        sharedBlocks.forget(segment);
        indexCacheReads.failStalledSoon();
    }

    private void runPendingDelete(PendingDelete delete) throws RemoteStorageException, StatusException {
        if (delete instanceof OfSegment) {
            deleteNow(((OfSegment) delete).segment);
        } else {
            deleter.deleteAll((OfPartition) delete);
        }
    }

    private void deleteNow(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        // Kafka keeps retrying a disabled topic's copies, and deleting each failed copy would leave a tombstone.
        if (owners.of(segment) != Owner.NOBODY) {
            if (migration == null) {
                delete(segment);
            } else {
                migration.delete(segment, () -> delete(segment));
            }
        }
        owners.forget(segment);
    }

    private void delete(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        try {
            deleter.delete(Segments.toProto(segment));
        } catch (StatusException e) {
            throw new RemoteStorageException(Segments.failure("delete", segment, e), e);
        } finally {
            sharedBlocks.forget(segment);
        }
    }

    /**
     * Stops the background threads, closes any previous plugin and disconnects. Pending deletes stay in the journal.
     */
    @Override
    public void close() {
        Utils.closeQuietly(reporter, "the reporter");
        Utils.closeQuietly(restores, "the restore worker");
        Utils.closeQuietly(deletes, "the background deletes");
        Utils.closeQuietly(sharedBlocks, "the prefetch threads");
        replicaStates.close();
        if (migration != null) {
            System.clearProperty(MigrationRouter.HAS_PREVIOUS_PLUGIN_PROPERTY);
            Utils.closeQuietly(migration, "the previous plugin");
        }
        if (connection != null) {
            connection.close();
        }
        Utils.closeQuietly(sidecar, "the embedded sidecar");
    }
}
