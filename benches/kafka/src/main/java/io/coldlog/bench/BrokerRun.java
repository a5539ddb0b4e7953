package io.coldlog.bench;

import static java.util.stream.Collectors.toMap;

import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Topic;
import java.time.Duration;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.ListOffsetsResult.ListOffsetsResultInfo;
import org.apache.kafka.clients.admin.OffsetSpec;

/** One run of the broker, from start to stop, with one backend. Every cache is empty when the run starts. */
final class BrokerRun {
    private static final Duration UPLOAD_TIMEOUT = Duration.ofMinutes(30);
    private static final long POLL_MS = 100;

    final Broker broker;
    private final BenchEnvironment environment;
    private final Backend backend;

    BrokerRun(BenchEnvironment environment, Backend backend, String endpoint) throws Exception {
        this.environment = environment;
        this.backend = backend;
        broker = environment.broker;
        environment.start(backend.start(endpoint));
    }

    /** Starts a run on a new archive, with the backlogs ready to upload and the warm-up topic archived. */
    static BrokerRun onNewArchive(
            BenchEnvironment environment, Backend backend, String endpoint, List<Backlog> backlogs) throws Exception {
        Minio.empty();
        environment.reset();
        backend.reset();
        BrokerRun brokerRun = new BrokerRun(environment, backend, endpoint);
        for (Backlog backlog : backlogs) {
            brokerRun.prepare(backlog);
        }
        brokerRun.archive(environment.warmUp);
        return brokerRun;
    }

    private void prepare(Backlog backlog) throws Exception {
        topic(backlog).set(Map.of("remote.storage.enable", "true", "remote.log.copy.disable", "true"));
    }

    /** Uploads a backlog and removes it from the broker's disk. */
    void archive(Backlog backlog) throws Exception {
        prepare(backlog);
        upload(backlog);
        dropLocal(backlog);
    }

    BrokerRun warmUp() {
        VerifyingConsumer.warmUp(broker.bootstrap(), environment.warmUp);
        return this;
    }

    void beginUpload(Backlog backlog) throws Exception {
        topic(backlog).set("remote.log.copy.disable", "false");
    }

    boolean isUploaded(Backlog backlog) throws Exception {
        return offsets(backlog, OffsetSpec.latestTiered()).stream()
                .allMatch(last -> last.offset() >= backlog.records() - 1);
    }

    Timing upload(Backlog backlog) throws Exception {
        return time(backlog, () -> {
            beginUpload(backlog);
            long deadline = System.nanoTime() + UPLOAD_TIMEOUT.toNanos();
            while (!isUploaded(backlog)) {
                if (System.nanoTime() - deadline > 0) {
                    throw new AssertionError(backlog.name() + " is not uploaded; see " + environment.logs);
                }
                Thread.sleep(POLL_MS);
            }
        });
    }

    /** Removes all but the active segments from the broker, so that every read goes through the plugin. */
    void dropLocal(Backlog backlog) throws Exception {
        topic(backlog)
                .set("local.retention.ms", String.valueOf(Duration.ofDays(1).toMillis()));
        Await.until(
                backlog.name() + " to leave the broker's disk",
                () -> offsets(backlog, OffsetSpec.earliestLocal()).stream()
                        .allMatch(first -> first.offset() == backlog.records()));
    }

    Timing replay(Backlog backlog) throws Exception {
        try (var consumer = new VerifyingConsumer(broker.bootstrap(), backlog, Map.of())) {
            return time(backlog, consumer::replay);
        }
    }

    Timing replayCold(Backlog backlog) throws Exception {
        return replay(backlog).requireDownloaded();
    }

    private Timing time(Backlog backlog, Timing.Work work) throws Exception {
        var processes = Stream.concat(Stream.of(broker.process()), backend.sidecar().stream());
        return Timing.of(backlog.logBytes(environment.snapshot), processes.toList(), work);
    }

    private Collection<ListOffsetsResultInfo> offsets(Backlog backlog, OffsetSpec spec) throws Exception {
        var specs = backlog.topicPartitions().stream().collect(toMap(partition -> partition, partition -> spec));
        return broker.admin().listOffsets(specs).all().get().values();
    }

    private Topic topic(Backlog backlog) {
        return new Topic(broker, backlog.name(), 0);
    }

    void end() throws Exception {
        broker.stop();
        backend.stop();
    }
}
