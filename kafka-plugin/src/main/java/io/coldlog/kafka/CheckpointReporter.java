package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;
import static java.util.stream.Collectors.toList;

import io.coldlog.internal.v1.Membership;
import io.coldlog.internal.v1.ReportRequest;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.internal.v1.TopicTiering;
import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Reports the broker's partitions, their checkpoints and their tiering settings to the sidecar. Other readers of the
 * archive then see the same records that the broker would serve, and a topic that the broker still has is never purged.
 */
final class CheckpointReporter implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(CheckpointReporter.class);
    private static final long POLL_INTERVAL_S = 1;
    /** How often an unchanged report is repeated. The sidecar loses earlier reports when it restarts. */
    private static final Duration REPEAT_INTERVAL = Duration.ofSeconds(10);

    private final Connection connection;
    private final List<Checkpoints> logDirs;
    private final ScheduledExecutorService timer =
            Executors.newSingleThreadScheduledExecutor(Daemons.named("coldlog-reports"));

    private final TopicTieringSettings tieringSettings = new TopicTieringSettings();
    private final ClusterMembership membership = new ClusterMembership();

    private Optional<Membership> reportedMembership = Optional.empty();
    private List<TopicTiering> reportedTopics = List.of();
    private long dueAtNs = System.nanoTime();
    /** The status of the last report. */
    private Status.Code lastOutcome = Status.Code.OK;

    CheckpointReporter(Connection connection, List<Path> logDirs) {
        this.connection = connection;
        this.logDirs = logDirs.stream().map(Checkpoints::new).collect(toList());
    }

    /** Starts reporting, unless no log directory is known: an empty report would mean that there are no partitions. */
    void start() {
        if (!logDirs.isEmpty()) {
            timer.scheduleWithFixedDelay(this::poll, 0, POLL_INTERVAL_S, SECONDS);
        }
    }

    private void poll() {
        try {
            if (System.nanoTime() - dueAtNs >= 0 || (lastOutcome == Status.Code.OK && hasChanged())) {
                report();
                lastOutcome = Status.Code.OK;
            }
        } catch (IOException | StatusException | RuntimeException e) {
            logOnce(Status.fromThrowable(e).getCode(), e);
        }
    }

    private boolean hasChanged() throws IOException {
        for (Checkpoints logDir : logDirs) {
            if (logDir.hasChanged()) {
                return true;
            }
        }
        return !reportedTopics.equals(tieringSettings.read()) || !reportedMembership.equals(membership.read());
    }

    /** Sends a complete report or none, since the sidecar assumes that the broker lacks any omitted partition. */
    private void report() throws IOException, StatusException {
        dueAtNs = System.nanoTime() + REPEAT_INTERVAL.toNanos();
        var request = ReportRequest.newBuilder();
        for (Checkpoints logDir : logDirs) {
            request.addAllReplicas(logDir.read());
        }
        reportedTopics = tieringSettings.read();
        request.addAllTopics(reportedTopics);
        reportedMembership = membership.read();
        reportedMembership.ifPresent(request::setMembership);
        try (var call = connection.startWithRequest(SegmentsGrpc.getReportMethod(), REPEAT_INTERVAL, request.build())) {
            call.awaitSuccess();
        }
    }

    private void logOnce(Status.Code code, Exception failure) {
        if (code == lastOutcome || timer.isShutdown()) {
            return;
        }
        lastOutcome = code;
        if (Connection.isUnknownMethod(Status.fromThrowable(failure))) {
            LOG.info("The sidecar is too old to accept reports of log start offsets and leader epochs. Upgrade it.");
        } else {
            LOG.warn(
                    "Cannot report log start offsets and leader epochs to the sidecar, and will keep trying: {}",
                    failure.toString());
        }
    }

    @Override
    public void close() {
        timer.shutdownNow();
    }
}
