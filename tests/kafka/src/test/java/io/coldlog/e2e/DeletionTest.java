package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.junit.jupiter.api.Test;

/** Tests that Kafka's retention and topic deletion remove the right objects from the archive. */
class DeletionTest extends BrokerTest {
    @Test
    void retentionRemovesTheOldestSegmentsAndNoOthers() throws Exception {
        Topic topic = topic("retention");
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.offload();
        List<Segment> all = archive.segments(topic.name());
        List<Segment> kept = all.subList(2, all.size());

        topic.set(
                "retention.bytes",
                String.valueOf(kept.stream().mapToLong(Segment::size).sum()));
        awaitObjects(topic, kept.size());

        long start = kept.get(0).startOffset();
        assertEquals(kept, archive.segments(topic.name()));
        assertEquals(start, topic.offset(OffsetSpec.earliest()));
        List<Entry> rest = records.subList((int) start, RECORDS);
        Replay.assertFrom(topic, start, rest, Map.of());
        archive.assertCat(rest, topic.name());
    }

    @Test
    void deletingATopicEmptiesItsArchiveAndFreesItsName() throws Exception {
        Topic topic = topic("deleted");
        Workload.produce(topic, RECORDS);
        topic.offload();
        awaitObjects(topic, archive.segments(topic.name()).size());

        topic.delete();
        awaitObjects(topic, 0);
        assertFalse(archive.topics().contains(topic.name()));

        Topic sameNameTopic = topic("deleted");
        List<Entry> records = Workload.produce(sameNameTopic, 100);
        sameNameTopic.offload();
        Replay.assertAllRecords(sameNameTopic, records);
        archive.assertCat(records, sameNameTopic.name());
    }

    /** Waits until the store holds the objects of exactly this many segments. */
    private void awaitObjects(Topic topic, int segments) throws Exception {
        for (String suffix : List.of(".log", ".meta", ".live")) {
            Await.until(
                    segments + " " + suffix + " objects of " + topic.name(),
                    () -> archive.objects(topic.name(), suffix).size() == segments);
        }
    }
}
