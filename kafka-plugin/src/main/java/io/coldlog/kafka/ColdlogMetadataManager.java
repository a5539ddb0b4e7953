package io.coldlog.kafka;

import static java.util.concurrent.CompletableFuture.completedFuture;
import static java.util.concurrent.TimeUnit.SECONDS;
import static java.util.stream.Collectors.toList;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_STARTED;

import io.coldlog.kafka.IndexClient.Search;
import io.coldlog.kafka.PendingDelete.OfPartition;
import io.grpc.StatusException;
import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.OptionalInt;
import java.util.Set;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.errors.ReplicaNotAvailableException;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.server.log.remote.storage.RemoteLogMetadataManager;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadataUpdate;
import org.apache.kafka.server.log.remote.storage.RemotePartitionDeleteMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * A {@link RemoteLogMetadataManager} that reads tiered segments from coldlog's index, so that a cluster needs no
 * metadata topic.
 *
 * <p>It must be used with {@link ColdlogStorageManager}, whose copies and deletes write the index. It shares that
 * manager's embedded sidecar, or else needs {@code rlmm.config.address}.
 *
 * <p>Calls on threads that the broker shares with other work do not wait for the store: see {@link Caller}.
 */
public final class ColdlogMetadataManager implements RemoteLogMetadataManager {
    private static final Logger LOG = LoggerFactory.getLogger(ColdlogMetadataManager.class);

    static final String JOURNAL = "coldlog-metadata-manager.deletes";

    private static final class LookupKey {
        final Assignment partition;
        final int epoch;
        final long offset;

        LookupKey(Assignment partition, int epoch, long offset) {
            this.partition = partition;
            this.epoch = epoch;
            this.offset = offset;
        }

        @Override
        public boolean equals(Object other) {
            if (!(other instanceof LookupKey)) {
                return false;
            }
            LookupKey that = (LookupKey) other;
            return Objects.equals(partition, that.partition) && epoch == that.epoch && offset == that.offset;
        }

        @Override
        public int hashCode() {
            return Objects.hash(partition, epoch, offset);
        }
    }

    private final Supplier<Caller> caller;
    private final ThreadLocal<WaitBudget> fetcherBudgets = WaitBudget.forEachThread();
    private final BackgroundLoads<Assignment, Boolean> replicaListings = new BackgroundLoads<>(fetcherBudgets);
    private final BackgroundLoads<LookupKey, Optional<RemoteLogSegmentMetadata>> replicaStarts =
            new BackgroundLoads<>(fetcherBudgets);
    private final Map<TopicIdPartition, Assignment> assignments = new ConcurrentHashMap<>();
    /** Lists newly assigned partitions. Each run loads all that are waiting, so the queue needs only one slot. */
    private final ExecutorService loader = new ThreadPoolExecutor(
            0,
            1,
            10,
            SECONDS,
            new ArrayBlockingQueue<>(1),
            Daemons.named("coldlog-index-loader"),
            new ThreadPoolExecutor.DiscardPolicy());

    private volatile Connection connection;
    private volatile IndexClient indexClient;
    private volatile Deleter deleter;
    private volatile BackgroundDeletes deletes;

    /** Creates the manager. The broker calls this constructor, and then {@link #configure}. */
    public ColdlogMetadataManager() {
        this(Caller::current);
    }

    ColdlogMetadataManager(Supplier<Caller> caller) {
        this.caller = caller;
    }

    /** Reads the {@code rlmm.config.} settings and resumes pending deletes. The sidecar need not be running yet. */
    @Override
    public void configure(Map<String, ?> configs) {
        KafkaVersions.requireSupported();
        if (Boolean.getBoolean(MigrationRouter.HAS_PREVIOUS_PLUGIN_PROPERTY)) {
            throw new ConfigException(
                    "coldlog's metadata manager cannot track a previous plugin's segments. Keep Kafka's metadata"
                            + " manager until they have expired and the rsm.config.previous. settings are removed.");
        }
        LogDirs logDirs = LogDirs.find("rlmm.config.", configs);
        connection =
                Connection.fromSettings("rlmm.config.", configs, address(configs), logDirs.clusterId, Timeouts.DEFAULT);
        deleter = new Deleter(connection, Timeouts.DEFAULT.request);
        deletes = new BackgroundDeletes(new DeleteJournal(logDirs.paths, JOURNAL), this::runPendingDelete);
        deletes.start();
        indexClient = new IndexClient(connection, Timeouts.DEFAULT.request);
        System.setProperty(ClusterMembership.HAS_METADATA_MANAGER_PROPERTY, "true");
        LOG.info("Looking up tiered segments through {}", connection);
    }

    /** Returns the sidecar's address. Kafka configures the storage manager first, so an embedded sidecar is running. */
    private static Address address(Map<String, ?> configs) {
        Optional<Address> embedded = EmbeddedSidecar.runningAddress();
        if (embedded.isPresent() && configs.containsKey("address")) {
            throw new ConfigException(
                    "remove rlmm.config.address, because the storage manager runs the coldlog sidecar for both managers");
        }
        return embedded.orElseGet(() -> Address.parse("rlmm.config.", configs.get("address")));
    }

    /** Starts a new assignment for each partition, and has the sidecar list its segments in the background. */
    @Override
    public void onPartitionLeadershipChanges(Set<TopicIdPartition> leaders, Set<TopicIdPartition> followers) {
        // Kafka deletes local segments once they are tiered, so a re-enabled topic may rely on the old copies.
        deletes.cancelForReenabledPartitions(leaders);
        deletes.cancelForReenabledPartitions(followers);
        Stream.concat(leaders.stream(), followers.stream())
                .forEach(partition -> assignments.compute(
                        partition,
                        (id, old) -> new Assignment(id, old == null ? new InFlightSegments() : old.inFlight)));
        loader.execute(() -> load(
                assignments.values().stream().filter(each -> !each.isLoaded).collect(toList())));
    }

    /** Forgets the partitions that are no longer assigned to this broker. */
    @Override
    public void onStopPartitions(Set<TopicIdPartition> partitions) {
        partitions.forEach(assignments::remove);
    }

    /**
     * Returns true once the partition's segments are listed and no earlier delete of them is pending. Never throws,
     * since an exception would stop the partition's tiering tasks permanently. Kafka calls this from version 4.0.
     */
    public boolean isReady(TopicIdPartition partition) {
        Assignment assignment = assignments.get(partition);
        if (assignment == null || deletes.isDeletingOldSegments(partition)) {
            return false;
        }
        if (assignment.isLoaded) {
            return true;
        }
        // Kafka's periodic tasks would not retry for 30 seconds, so they wait for the listing.
        return caller.get() == Caller.REPLICA_FETCHER ? loadInBackground(assignment) : load(List.of(assignment));
    }

    private boolean loadInBackground(Assignment partition) {
        try {
            boolean isLoaded =
                    replicaListings.get(partition, "the segments of " + partition, () -> load(List.of(partition)));
            replicaListings.forget(partition);
            return isLoaded;
        } catch (RemoteStorageException e) {
            LOG.debug("Cannot list tiered segments yet, so their partitions are not ready", e);
            return false;
        }
    }

    private boolean load(List<Assignment> partitions) {
        try {
            indexClient.load(partitions);
        } catch (RemoteStorageException | RuntimeException e) {
            LOG.debug("Cannot list tiered segments yet, so their partitions are not ready", e);
            return false;
        }
        partitions.forEach(partition -> partition.isLoaded = true);
        return true;
    }

    /** Records in memory that a copy has started. The copy itself adds the segment to the index. */
    @Override
    public CompletableFuture<Void> addRemoteLogSegmentMetadata(RemoteLogSegmentMetadata segment) {
        if (segment.state() != COPY_SEGMENT_STARTED) {
            throw new IllegalArgumentException(
                    "a new segment must be in state COPY_SEGMENT_STARTED, not " + segment.state());
        }
        requireCurrentSegments(segment.topicIdPartition()).inFlight.beginCopy(segment);
        return completedFuture(null);
    }

    /** Records that a copy has finished, or that a delete has started or finished. */
    @Override
    public CompletableFuture<Void> updateRemoteLogSegmentMetadata(RemoteLogSegmentMetadataUpdate update)
            throws RemoteStorageException {
        Assignment partition = requireAssignment(update.topicIdPartition());
        partition.lastLookup = null;
        switch (update.state()) {
            case COPY_SEGMENT_FINISHED:
                finishCopy(partition, update.remoteLogSegmentId());
                break;
            case DELETE_SEGMENT_STARTED:
                partition.inFlight.beginDelete(update.remoteLogSegmentId());
                break;
            case DELETE_SEGMENT_FINISHED:
                partition.inFlight.end(update.remoteLogSegmentId());
                break;
            default:
                throw new IllegalArgumentException("a segment cannot be updated to " + update.state());
        }
        return completedFuture(null);
    }

    /**
     * Checks that a finished copy is in the index. The broker deletes its local segment once this returns, so a copy
     * made by another storage plugin must be rejected.
     */
    private void finishCopy(Assignment partition, RemoteLogSegmentId id) throws RemoteStorageException {
        Optional<RemoteLogSegmentMetadata> inProgress = partition.inFlight.copy(id);
        boolean isIndexed = inProgress.isPresent()
                ? indexClient
                        .find(
                                partition,
                                inProgress.get().segmentLeaderEpochs().lastKey(),
                                inProgress.get().endOffset(),
                                Search.SEGMENT)
                        .isPresent()
                : indexClient.list(partition, OptionalInt.empty()).stream()
                        .anyMatch(segment -> segment.remoteLogSegmentId().equals(id));
        if (!isIndexed) {
            throw new RemoteResourceNotFoundException(String.format(
                    "segment %s of %s is not in coldlog's index. Is the storage plugin %s, on the same archive?",
                    id.id(), partition, ColdlogStorageManager.class.getName()));
        }
        partition.inFlight.endCopy(id);
    }

    /** Returns the segment that holds {@code offset} in leader epoch {@code epoch}, if there is one. */
    @Override
    public Optional<RemoteLogSegmentMetadata> remoteLogSegmentMetadata(
            TopicIdPartition partition, int epoch, long offset) throws RemoteStorageException {
        Assignment assignment = requireAssignment(partition);
        CachedLookup found = assignment.lastLookup;
        if (found == null || !found.covers(epoch, offset, System.nanoTime())) {
            if (caller.get() == Caller.REPLICA_FETCHER) {
                return findReplicaStart(new LookupKey(assignment, epoch, offset));
            }
            found = indexClient
                    .find(assignment, epoch, offset, Search.SEGMENT_TO_READ)
                    .orElse(null);
            assignment.lastLookup = found;
        }
        return Optional.ofNullable(found).map(lookup -> lookup.segment);
    }

    /**
     * Finds the segment that a new replica starts from. Once Kafka has the segment, it empties the replica's log, and
     * only then fetches the segment's leader epochs and producer snapshot. The result is therefore withheld until the
     * sidecar has those files in its cache.
     */
    private Optional<RemoteLogSegmentMetadata> findReplicaStart(LookupKey position) throws RemoteStorageException {
        String subject = String.format("the segment of %s with offset %d", position.partition, position.offset);
        Optional<RemoteLogSegmentMetadata> segment = replicaStarts.get(position, subject, () -> {
            Optional<RemoteLogSegmentMetadata> found = indexClient
                    .find(position.partition, position.epoch, position.offset, Search.SEGMENT)
                    .map(lookup -> lookup.segment);
            if (found.isPresent()) {
                Indexes.fetch(connection, Timeouts.DEFAULT.request, found.get(), IndexType.PRODUCER_SNAPSHOT);
            }
            return found;
        });
        if (segment.isEmpty()) {
            replicaStarts.forget(position);
        }
        return segment;
    }

    /**
     * Returns the first segment at or after {@code offset} that has aborted transactions, if there is one. Kafka calls
     * this from version 4.0.
     */
    public Optional<RemoteLogSegmentMetadata> nextSegmentWithTxnIndex(
            TopicIdPartition partition, int epoch, long offset) throws RemoteStorageException {
        return indexClient
                .find(requireAssignment(partition), epoch, offset, Search.NEXT_WITH_ABORTS)
                .map(lookup -> lookup.segment);
    }

    /** Returns the highest tiered offset of a leader epoch, if there is one. */
    @Override
    public Optional<Long> highestOffsetForEpoch(TopicIdPartition partition, int epoch) throws RemoteStorageException {
        return indexClient.highestOffset(requireCurrentSegments(partition), epoch);
    }

    /**
     * Lists a partition's segments by start offset. If Kafka is listing them in order to delete the partition, queues a
     * background delete and returns no segments.
     */
    @Override
    public Iterator<RemoteLogSegmentMetadata> listRemoteLogSegments(TopicIdPartition partition)
            throws RemoteStorageException {
        Caller currentCaller = caller.get();
        if (currentCaller.deletesPartition()) {
            // Kafka would delete the listed segments one by one. An empty list keeps its thread from blocking.
            deletes.add(new OfPartition(partition, currentCaller == Caller.TOPIC_DELETION, System.currentTimeMillis()));
            return Collections.emptyIterator();
        }
        return list(requireCurrentSegments(partition), OptionalInt.empty()).iterator();
    }

    private void runPendingDelete(PendingDelete pending) throws RemoteStorageException, StatusException {
        OfPartition delete = (OfPartition) pending;
        if (!delete.topicDeleted && BrokerStatus.isStartingOrStopping()) {
            throw new RemoteStorageException(
                    "the broker is starting or stopping, so it may not know yet whether tiering was re-enabled");
        }
        if (deletes.begin(delete)) {
            deleter.deleteAll(delete);
        }
    }

    /** Lists the segments that hold records of a leader epoch, by start offset. */
    @Override
    public Iterator<RemoteLogSegmentMetadata> listRemoteLogSegments(TopicIdPartition partition, int epoch)
            throws RemoteStorageException {
        return list(requireCurrentSegments(partition), OptionalInt.of(epoch)).iterator();
    }

    /** Returns the total size in bytes of the segments that hold records of a leader epoch. */
    @Override
    public long remoteLogSize(TopicIdPartition partition, int epoch) throws RemoteStorageException {
        return list(requireCurrentSegments(partition), OptionalInt.of(epoch)).stream()
                .mapToLong(RemoteLogSegmentMetadata::segmentSizeInBytes)
                .sum();
    }

    private List<RemoteLogSegmentMetadata> list(Assignment partition, OptionalInt epoch) throws RemoteStorageException {
        // Read the in-flight copies before the index, so that a copy that finishes in between is in one of the two.
        List<RemoteLogSegmentMetadata> inProgress = partition.inFlight.copies().stream()
                .filter(segment ->
                        epoch.isEmpty() || segment.segmentLeaderEpochs().containsKey(epoch.getAsInt()))
                .collect(toList());
        return partition.inFlight.merge(inProgress, indexClient.list(partition, epoch));
    }

    /** Does nothing. No Kafka broker calls this method. */
    @Override
    public CompletableFuture<Void> putRemotePartitionDeleteMetadata(RemotePartitionDeleteMetadata state) {
        return completedFuture(null);
    }

    private Assignment requireAssignment(TopicIdPartition partition) {
        Assignment assignment = assignments.get(partition);
        if (assignment == null) {
            throw new ReplicaNotAvailableException("this broker does not hold " + partition);
        }
        return assignment;
    }

    /**
     * Returns the assignment, unless its old segments are being deleted. Kafka 3.9 does not ask {@link #isReady}, and
     * would delete the local segments whose copies are about to go.
     */
    private Assignment requireCurrentSegments(TopicIdPartition partition) {
        if (deletes.isDeletingOldSegments(partition)) {
            throw new ReplicaNotAvailableException(
                    "the segments from before tiering was disabled are still being deleted from " + partition);
        }
        return requireAssignment(partition);
    }

    /** Stops the background threads and disconnects. Pending deletes stay in the journal. */
    @Override
    public void close() {
        loader.shutdownNow();
        replicaListings.close();
        replicaStarts.close();
        Utils.closeQuietly(deletes, "the background deletes");
        if (connection != null) {
            connection.close();
        }
    }
}
