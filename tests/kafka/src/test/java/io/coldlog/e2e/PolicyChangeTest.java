package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive.Rewritten;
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

/** A change of policy under a running broker strands nothing. */
class PolicyChangeTest extends ConfiguredTest {
    private boolean copiesAreRefused;

    @Override
    boolean causesFailures() {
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
        assertEquals(new Rewritten(old, recent, 0), archive.rewrite("rekey", topic.name(), "fresh"));
        assertEquals(logs, archive.objects(topic.name(), ".log"));

        // This sidecar still knows the segments by their old names.
        stack.sidecar().reconfigure(onlyFresh);
        Replay.assertWhole(topic, records);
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
        Replay.assertWhole(topic, records);
        assertEquals(RECORDS, topic.offset(OffsetSpec.earliestLocal()));
        assertEquals(tiered, archive.segments(topic.name()));
        assertEquals(List.of(), archive.objects(topic.name(), ".gone"));

        stack.sidecar().reconfigure(SMALL_CACHE);
        topic.offload();
        Replay.assertWhole(topic, records);
        failedCalls(broker, mark).forEach(line -> assertTrue(line.contains("enabled = false"), line));
    }
}
