package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests {@code coldlog tier} and {@code coldlog backup} on a topic that the broker's log cleaner compacts. */
class CompactedTopicTest extends BrokerTest {
    /** Each record starts a segment, and the cleaner leaves them alone until the lag is lowered. */
    private static final Map<String, String> SETTINGS = Map.of(
            "remote.storage.enable", "false",
            "cleanup.policy", "compact",
            "segment.ms", "1",
            "min.cleanable.dirty.ratio", "0",
            "delete.retention.ms", "0",
            "min.compaction.lag.ms", "86400000");

    private long timestamp = System.currentTimeMillis() - 60_000;

    @Test
    void aKeyThatTheCleanerRemovedIsReadOnlyFromTheEarlierCopies() throws Exception {
        Topic topic = Topic.create(broker, "compacted", SETTINGS);
        Logs logs = tierAndThenClean(topic);
        tier(topic);

        // The last record is in the active segment.
        archive.assertCat(logs.cleaned().subList(0, logs.cleaned().size() - 1), topic.name());
        archive.assertCat(logs.archived(), topic.name(), "--log-version", "0");
    }

    @Test
    void aKeyThatTheCleanerRemovedDoesNotComeBackOnceKafkaTiersTheTopic() throws Exception {
        Topic topic = Topic.create(broker, "no-longer-compacted", SETTINGS);
        Logs logs = tierAndThenClean(topic);
        topic.set("cleanup.policy", "delete");
        topic.set("remote.storage.enable", "true");
        topic.offload();

        archive.assertCat(logs.cleaned(), topic.name());
        archive.assertCat(logs.archived(), topic.name(), "--log-version", "0");
    }

    @Test
    void aKeyWhoseTombstoneTheBackupMissedDoesNotComeBack(@TempDir Path own) throws Exception {
        Topic topic = Topic.create(broker, "compacted-backup", SETTINGS);
        var backedUp = new Archive(Store.of("directory", own), own);
        String[] backup = {"backup", topic.name(), "--brokers", broker.bootstrap(), "--once"};
        List<Entry> archived = List.of(write(topic, "kept", "1"), write(topic, "k", "v"));
        backedUp.run(backup);
        List<Entry> cleaned = removeKey(topic, archived.subList(0, 1));
        backedUp.run(backup);

        backedUp.assertCat(cleaned, topic.name());
        backedUp.assertCat(archived, topic.name(), "--log-version", "0");
    }

    private record Logs(List<Entry> archived, List<Entry> cleaned) {}

    /** Archives a key's value, and then has the cleaner remove both that and its tombstone. */
    private Logs tierAndThenClean(Topic topic) throws Exception {
        Entry kept = write(topic, "kept", "1");
        Entry removed = write(topic, "k", "v");
        Entry active = write(topic, "active", "2");
        tier(topic);
        archive.assertCat(List.of(kept, removed), topic.name());
        return new Logs(List.of(kept, removed), removeKey(topic, List.of(kept, active)));
    }

    /** Deletes the key "k", waits until the cleaner has removed its tombstone, and returns the remaining records. */
    private List<Entry> removeKey(Topic topic, List<Entry> others) throws Exception {
        write(topic, "k", null);
        topic.set("min.compaction.lag.ms", "0");
        List<Entry> left = new ArrayList<>(others);
        // The cleaner removes a tombstone in a later pass than its value, and each pass needs a new segment.
        Await.until("the cleaner to remove the value and its tombstone", () -> {
            left.add(write(topic, "filler" + left.size(), "3"));
            List<Entry> served = new ArrayList<>();
            Replay.forEach(topic, 0, Map.of(), served::add);
            return served.equals(left);
        });
        return left;
    }

    private Entry write(Topic topic, String key, String value) throws Exception {
        timestamp += 10;
        byte[] keyBytes = key.getBytes(UTF_8);
        byte[] valueBytes = value == null ? null : value.getBytes(UTF_8);
        try (var workload = new Workload(topic, Map.of())) {
            var record = new ProducerRecord<>(topic.name(), 0, timestamp, keyBytes, valueBytes);
            long offset = workload.producer().send(record).get().offset();
            return Entry.of(offset, timestamp, keyBytes, valueBytes, List.of());
        }
    }

    /** Runs {@code coldlog tier} once the high watermark is checkpointed, since it archives only committed records. */
    private void tier(Topic topic) throws Exception {
        String line = topic.name() + " 0 " + topic.offset(OffsetSpec.latest());
        Await.until(
                "the high watermark's checkpoint",
                () -> Files.readAllLines(broker.logDir().resolve("replication-offset-checkpoint"))
                        .contains(line));
        archive.run("tier", topic.dir().toString());
    }
}
