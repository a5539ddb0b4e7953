package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive.RewriteCounts;
import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.util.ArrayList;
import java.util.List;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.junit.jupiter.api.Test;

/** Tests that every segment stays readable when a topic's policy changes under a running broker. */
class PolicyChangeTest extends CustomConfigTest {
    private boolean copiesAreRefused;

    @Override
    boolean expectsFailedCalls() {
        return copiesAreRefused;
    }

    @Test
    void afterRekeyEverythingReadsWithoutTheOldKey() throws Exception {
        Topic topic = topic("rekeyed");
        String retired = newKey("retired");
        String onlyFresh = SMALL_CACHE + newKey("fresh") + rule(topic.name(), "encryption_key = 'fresh'");
        restartWith(SMALL_CACHE + retired + rule(topic.name(), "encryption_key = 'retired'"));
        List<Entry> records = new ArrayList<>(Workload.produce(topic, RECORDS));
        topic.offload();
        int old = archive.segments(topic.name()).size();

        stack.sidecar().reconfigure(onlyFresh + retired);
        records.addAll(Workload.produce(topic, 100));
        topic.offload();
        int recent = archive.segments(topic.name()).size() - old;
        List<String> logs = archive.objects(topic.name(), ".log");
        assertEquals(new RewriteCounts(old, recent, 0), archive.rewrite("rekey", topic.name(), "fresh"));
        assertEquals(logs, archive.objects(topic.name(), ".log"));

        // The running sidecar has cached the object names from before the rekey.
        stack.sidecar().reconfigure(onlyFresh);
        Replay.assertAllRecords(topic, records);
        archive.assertCat(records, topic.name());
    }

    @Test
    void aTopicThatIsSwitchedOffStaysReadableAndCatchesUpLater() throws Exception {
        copiesAreRefused = true;
        Topic topic = topic("switched-off");
        restartWith(SMALL_CACHE);
        List<Entry> records = new ArrayList<>(Workload.produce(topic, RECORDS));
        topic.offload();
        List<Segment> tiered = archive.segments(topic.name());

        stack.sidecar().reconfigure(SMALL_CACHE + rule(topic.name(), "enabled = false"));
        records.addAll(Workload.produce(topic, 2_000));
        Await.until(
                "several rounds of refusals", () -> failedCalls(broker, mark).size() >= 10);
        Replay.assertAllRecords(topic, records);
        assertEquals(RECORDS, topic.offset(OffsetSpec.earliestLocal()));
        assertEquals(tiered, archive.segments(topic.name()));
        assertEquals(List.of(), archive.objects(topic.name(), ".gone"));

        stack.sidecar().reconfigure(SMALL_CACHE);
        topic.offload();
        Replay.assertAllRecords(topic, records);
        failedCalls(broker, mark).forEach(line -> assertTrue(line.contains("enabled = false"), line));
    }
}
