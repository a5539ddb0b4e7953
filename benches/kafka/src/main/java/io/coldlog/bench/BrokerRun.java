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
    final SocketBuffers buffers;
    private final BenchEnvironment environment;
    private final Backend backend;

    /** Work that is done with the running broker. */
    interface Step {
        void run(BrokerRun brokerRun) throws Exception;
    }

    BrokerRun(BenchEnvironment environment, Backend backend, String endpoint, SocketBuffers buffers) throws Exception {
        this.environment = environment;
        this.backend = backend;
        this.buffers = buffers;
        broker = environment.broker;
        Stopwatch.time("  starting the broker", () -> environment.start(backend.start(endpoint), buffers));
    }

    /** Starts a run on a new archive, with the backlogs ready to upload and the warm-up topic archived. */
    static BrokerRun onNewArchive(
            BenchEnvironment environment, Backend backend, String endpoint, List<Backlog> backlogs) throws Exception {
        environment.restore(environment.snapshot);
        backend.reset();
        BrokerRun brokerRun = new BrokerRun(environment, backend, endpoint, SocketBuffers.SYSTEM);
        for (Backlog backlog : backlogs) {
            brokerRun.prepare(backlog);
        }
        brokerRun.prepare(environment.warmUp);
        brokerRun.beginUpload(environment.warmUp);
        brokerRun.awaitUpload(environment.warmUp);
        return brokerRun;
    }

    private void prepare(Backlog backlog) throws Exception {
        topic(backlog).set(Map.of("remote.storage.enable", "true", "remote.log.copy.disable", "true"));
    }

    /**
     * Uploads what is left of the prepared backlogs. Then it removes their closed segments and those of the warm-up
     * topic from the broker, so that every read goes through the plugin.
     */
    void archive(List<Backlog> backlogs) throws Exception {
        List<Backlog> all =
                Stream.concat(backlogs.stream(), Stream.of(environment.warmUp)).toList();
        for (Backlog backlog : all) {
            beginUpload(backlog);
            topic(backlog)
                    .set("local.retention.ms", String.valueOf(Duration.ofDays(1).toMillis()));
        }
        for (Backlog backlog : all) {
            awaitUpload(backlog);
            Await.until(
                    backlog.name() + " to leave the broker's disk",
                    () -> offsets(backlog, OffsetSpec.earliestLocal()).stream()
                            .allMatch(first -> first.offset() == backlog.records()));
        }
    }

    void beginUpload(Backlog backlog) throws Exception {
        topic(backlog).set("remote.log.copy.disable", "false");
    }

    boolean isUploaded(Backlog backlog) throws Exception {
        return offsets(backlog, OffsetSpec.latestTiered()).stream()
                .allMatch(last -> last.offset() >= backlog.records() - 1);
    }

    Timing upload(Backlog backlog) throws Exception {
        return Timing.of(backlog.logBytes(environment.snapshot), server().processes(), () -> {
            beginUpload(backlog);
            awaitUpload(backlog);
        });
    }

    private void awaitUpload(Backlog backlog) throws Exception {
        long deadline = System.nanoTime() + UPLOAD_TIMEOUT.toNanos();
        while (!isUploaded(backlog)) {
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError(backlog.name() + " is not uploaded; see " + environment.logs);
            }
            Thread.sleep(POLL_MS);
        }
    }

    /** Returns the broker as seen by a consumer that has the same kind of socket buffer. */
    Server server() {
        var processes = Stream.concat(Stream.of(broker.process()), backend.sidecar().stream());
        return new Server(broker.bootstrap(), processes.toList(), environment.snapshot, buffers);
    }

    Timing replayCold(Backlog backlog) throws Exception {
        return server().replay(backlog).requireDownloaded();
    }

    private Collection<ListOffsetsResultInfo> offsets(Backlog backlog, OffsetSpec spec) throws Exception {
        var specs = backlog.topicPartitions().stream().collect(toMap(partition -> partition, partition -> spec));
        return broker.admin().listOffsets(specs).all().get().values();
    }

    private Topic topic(Backlog backlog) {
        return new Topic(broker, backlog.name(), 0);
    }

    /** Ends the run with a clean shutdown, after which the log directory can be saved. */
    void stop() throws Exception {
        broker.stop();
        backend.stop();
    }

    /** Ends the run at once. The log directory has to be restored before the next run. */
    void kill() throws Exception {
        broker.close();
        backend.stop();
    }
}
