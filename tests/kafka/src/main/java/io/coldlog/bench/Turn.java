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

/** One life of the broker under one contestant. No cache holds anything of a backlog until this turn reads it. */
final class Turn {
    private static final Duration LONGEST_UPLOAD = Duration.ofMinutes(30);
    private static final long POLL_MS = 100;

    final Broker broker;
    private final Stage stage;
    private final Contestant contestant;

    Turn(Stage stage, Contestant contestant, String endpoint) throws Exception {
        this.stage = stage;
        this.contestant = contestant;
        broker = stage.broker;
        stage.start(contestant.start(endpoint));
    }

    /** The first turn on a new archive, with its backlogs ready to upload and the warm-up topic archived. */
    static Turn first(Stage stage, Contestant contestant, String endpoint, List<Backlog> backlogs) throws Exception {
        Minio.empty();
        stage.reset();
        contestant.reset();
        Turn turn = new Turn(stage, contestant, endpoint);
        for (Backlog backlog : backlogs) {
            turn.prepare(backlog);
        }
        turn.archive(stage.warmUp);
        return turn;
    }

    private void prepare(Backlog backlog) throws Exception {
        topic(backlog).set(Map.of("remote.storage.enable", "true", "remote.log.copy.disable", "true"));
    }

    void archive(Backlog backlog) throws Exception {
        prepare(backlog);
        upload(backlog);
        dropLocal(backlog);
    }

    Turn warmUp() {
        Reads.warmUp(broker.bootstrap(), stage.warmUp);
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
            long deadline = System.nanoTime() + LONGEST_UPLOAD.toNanos();
            while (!isUploaded(backlog)) {
                if (System.nanoTime() - deadline > 0) {
                    throw new AssertionError(backlog.name() + " is not uploaded; see " + stage.logs);
                }
                Thread.sleep(POLL_MS);
            }
        });
    }

    /** Leaves the broker only its active segments, so that every read goes through the plugin. */
    void dropLocal(Backlog backlog) throws Exception {
        topic(backlog)
                .set("local.retention.ms", String.valueOf(Duration.ofDays(1).toMillis()));
        Await.until(
                backlog.name() + " to leave the broker's disk",
                () -> offsets(backlog, OffsetSpec.earliestLocal()).stream()
                        .allMatch(first -> first.offset() == backlog.records()));
    }

    Timing replay(Backlog backlog) throws Exception {
        try (var reads = new Reads(broker.bootstrap(), backlog, Map.of())) {
            return time(backlog, reads::replay);
        }
    }

    Timing replayCold(Backlog backlog) throws Exception {
        return replay(backlog).downloaded();
    }

    private Timing time(Backlog backlog, Timing.Work work) throws Exception {
        var processes = Stream.concat(Stream.of(broker.process()), contestant.sidecar().stream());
        return Timing.of(backlog.logBytes(stage.snapshot), processes.toList(), work);
    }

    private Collection<ListOffsetsResultInfo> offsets(Backlog backlog, OffsetSpec spec) throws Exception {
        var asked = backlog.topicPartitions().stream().collect(toMap(partition -> partition, partition -> spec));
        return broker.admin().listOffsets(asked).all().get().values();
    }

    private Topic topic(Backlog backlog) {
        return new Topic(broker, backlog.name(), 0);
    }

    void end() throws Exception {
        broker.stop();
        contestant.stop();
    }
}
