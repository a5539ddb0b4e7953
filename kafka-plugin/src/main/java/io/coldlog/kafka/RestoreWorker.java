package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.PollRestoreRequest;
import io.coldlog.internal.v1.PollRestoreResponse;
import io.coldlog.internal.v1.RestoredPartition;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.StatusException;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.atomic.AtomicLong;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Does this broker's part of {@code coldlog restore-cluster}: it asks the sidecar for work, writes the replicas, and
 * reports its progress. The plugin does this because a sidecar may only read the log dirs.
 */
final class RestoreWorker implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(RestoreWorker.class);
    private static final long POLL_INTERVAL_MS = 1000;
    private static final Duration POLL_TIMEOUT = Duration.ofSeconds(30);
    private static final int PARALLEL_PARTITIONS = 4;
    private static final long RETRY_DELAY_S = 5;
    /** How long after a restore has ended its unused directories are deleted. A follower may open its own late. */
    private static final long CLEAN_UP_DELAY_S = 60;

    /** The work on one restore. */
    private static final class Job {
        final String id;
        final ScheduledExecutorService threads =
                Executors.newScheduledThreadPool(PARALLEL_PARTITIONS, Daemons.named("coldlog-restore"));
        final Map<RestoredPartition, Path> written = new ConcurrentHashMap<>();
        final Map<RestoredPartition, String> errors = new ConcurrentHashMap<>();
        final AtomicLong bytes = new AtomicLong();

        Job(String id) {
            this.id = id;
        }
    }

    private final Connection connection;
    private final List<Path> logDirs;
    private final RestoredReplicas replicas;
    private final ScheduledExecutorService timer =
            Executors.newSingleThreadScheduledExecutor(Daemons.named("coldlog-restore-polls"));
    private volatile Job job;

    RestoreWorker(Connection connection, List<Path> logDirs) {
        this.connection = connection;
        this.logDirs = logDirs;
        replicas = new RestoredReplicas(connection, logDirs);
    }

    void start() {
        if (!logDirs.isEmpty()) {
            timer.scheduleWithFixedDelay(this::poll, POLL_INTERVAL_MS, POLL_INTERVAL_MS, MILLISECONDS);
        }
    }

    private void poll() {
        try {
            // A broker that is starting would take a directory without a topic id for a stray one.
            Optional<Object> manager = BrokerInternals.replicaManager();
            if (manager.isPresent() && !BrokerStatus.isStartingOrStopping()) {
                apply(exchange((Integer) BrokerInternals.call(manager.get(), "localBrokerId")));
            }
        } catch (StatusException | ReflectiveOperationException | RuntimeException | LinkageError e) {
            // The reporter warns of a sidecar that is down, and the command names a broker that makes no progress.
            LOG.debug("Cannot ask the sidecar whether a restore is open", e);
        }
    }

    private PollRestoreResponse exchange(int brokerId) throws StatusException {
        var request = PollRestoreRequest.newBuilder().setBrokerId(brokerId);
        if (job != null) {
            request.setRestoreId(job.id)
                    .addAllWritten(job.written.keySet())
                    .setBytes(job.bytes.get())
                    .setError(job.errors.values().stream().sorted().findFirst().orElse(""));
        }
        try (var call =
                connection.startWithRequest(SegmentsGrpc.getPollRestoreMethod(), POLL_TIMEOUT, request.build())) {
            return call.awaitSuccess();
        }
    }

    private void apply(PollRestoreResponse work) {
        if (job != null && !job.id.equals(work.getRestoreId())) {
            Job ended = job;
            job = null;
            ended.threads.shutdownNow();
            timer.schedule(() -> deleteUnused(ended), CLEAN_UP_DELAY_S, SECONDS);
        }
        if (job == null && !work.getRestoreId().isEmpty()) {
            Job begun = new Job(work.getRestoreId());
            job = begun;
            LOG.info("Writing {} replicas for restore {}", work.getPartitionsCount(), begun.id);
            work.getPartitionsList().forEach(partition -> begun.threads.execute(() -> write(begun, partition)));
        }
    }

    private void write(Job of, RestoredPartition partition) {
        try {
            of.written.put(partition, replicas.write(of.id, partition, of.bytes::addAndGet));
            of.errors.remove(partition);
        } catch (IOException | StatusException | ReflectiveOperationException | RuntimeException e) {
            if (of.threads.isShutdown()) {
                return;
            }
            String error = "cannot restore " + partition.getTopic() + "-" + partition.getPartition() + ": " + e;
            if (!error.equals(of.errors.put(partition, error))) {
                LOG.warn("The broker {}. It will keep trying.", error);
            }
            of.threads.schedule(() -> write(of, partition), RETRY_DELAY_S, SECONDS);
        }
    }

    /** Deletes the directories of an abandoned restore, which a later topic of the same name would otherwise adopt. */
    private void deleteUnused(Job ended) {
        if (job != null) {
            // The next restore may have written a directory of the same name.
            timer.schedule(() -> deleteUnused(ended), CLEAN_UP_DELAY_S, SECONDS);
            return;
        }
        for (Path dir : ended.written.values()) {
            try {
                if (Files.exists(dir) && RestoredReplicas.deleteIfNotAdopted(dir)) {
                    LOG.info("Deleted {}, because its restore ended without creating the topic", dir);
                }
            } catch (IOException e) {
                LOG.warn("Cannot delete {}, which a restore wrote and did not use. Delete it by hand.", dir, e);
            }
        }
    }

    @Override
    public void close() {
        timer.shutdownNow();
        if (job != null) {
            job.threads.shutdownNow();
        }
    }
}
