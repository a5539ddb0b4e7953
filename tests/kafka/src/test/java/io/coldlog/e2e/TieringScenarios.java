package io.coldlog.e2e;

import static io.coldlog.e2e.TransactionsTest.READ_COMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Await;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartitionReplica;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInfo;

/**
 * The scenarios of Kafka's own tiered storage tests, on three brokers with a sidecar each. {@link ClusterTest} runs
 * them. No scenario stops broker 3.
 */
abstract class TieringScenarios {
    /** The number of records that fill three segments. */
    private static final int RECORDS = 2_500;

    private final Cluster cluster;
    private final Archive archive;
    private String name;

    TieringScenarios(Cluster cluster) {
        this.cluster = cluster;
        archive = cluster.archive();
    }

    @BeforeEach
    void startStoppedNodes(TestInfo test) throws Exception {
        cluster.start();
        name = getClass().getSimpleName() + "."
                + test.getTestMethod().orElseThrow().getName();
    }

    @Test
    void offloadAndConsumeFromLeader() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        topic.on(cluster.broker(2)).offload();
        Replay.assertAllRecords(topic, records);

        topic.reassign(2, 1);
        Replay.assertAllRecords(topic, records);
    }

    @Test
    void offloadAndTxnConsumeFromLeader() throws Exception {
        Topic topic = topic(1, 2);
        Transactions written = Transactions.write(topic);
        topic.offload();
        Replay.assertFrom(topic, 0, written.committed(), READ_COMMITTED);

        topic.reassign(2, 1);
        topic.on(cluster.broker(2)).offload();
        Replay.assertFrom(topic, 0, written.committed(), READ_COMMITTED);
        Replay.assertAllRecords(topic, written.all());
    }

    @Test
    void rollAndOffloadActiveSegment() throws Exception {
        Topic topic = topic(1);
        List<Entry> records = Workload.produce(topic, 4);
        topic.offload();
        assertEquals(
                List.of(4L),
                archive.segments(name).stream().map(Segment::endOffset).toList());
        Replay.assertAllRecords(topic, records);
    }

    @Test
    void deleteSegmentsBySize() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        List<Segment> all = archive.segments(name);
        List<Segment> kept = all.subList(1, all.size());

        topic.set(
                "retention.bytes",
                String.valueOf(kept.stream().mapToLong(Segment::size).sum()));
        awaitSegments(kept.size());
        assertEquals(kept, archive.segments(name));
        assertStartsAt(topic, kept.get(0).startOffset(), records);
    }

    @Test
    void deleteSegmentsByTime() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        long now = System.currentTimeMillis();
        try (var producer = new Workload(topic, Map.of())) {
            byte[] value = {1};
            producer.producer()
                    .send(new ProducerRecord<>(name, 0, now - 1000, null, value))
                    .get();
            records.add(Entry.of(RECORDS, now - 1000, null, value, List.of()));
        }
        topic.offload();

        // The other records are a day old.
        topic.set("retention.ms", "3600000");
        awaitSegments(1);
        assertStartsAt(topic, RECORDS, records);
    }

    @Test
    void deleteSegmentsDueToLogStartOffsetBreach() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        List<Segment> all = archive.segments(name);
        long start = all.get(1).startOffset() + 5;

        topic.deleteRecordsBefore(start);
        awaitSegments(all.size() - 1);
        topic.reassign(2, 1);
        records.addAll(produceAndOffload(topic.on(cluster.broker(2))));
        assertStartsAt(topic, start, records);
    }

    @Test
    void deleteTopic() throws Exception {
        Topic first = topic(1, 2);
        Topic second = first.expand(cluster.broker(2), 1);
        produceAndOffload(first);
        produceAndOffload(second);

        first.delete();
        awaitSegments(0);
    }

    @Test
    void enableRemoteLogOnTopic() throws Exception {
        Topic topic = Topic.create(cluster.broker(1), name, Map.of("remote.storage.enable", "false"), 2);
        List<Entry> records = new ArrayList<>(Workload.produce(topic, RECORDS));
        awaitSegments(0);

        topic.set("remote.storage.enable", "true");
        records.addAll(produceAndOffload(topic));
        Replay.assertAllRecords(topic, records);
    }

    @Test
    void disableRemoteLogOnTopic() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        topic.on(cluster.broker(2)).offload();
        List<Segment> tiered = archive.segments(name);

        topic.set(Map.of("remote.log.copy.disable", "true", "local.retention.ms", "-2"));
        records.addAll(Workload.produce(topic, RECORDS));
        Replay.assertAllRecords(topic, records);
        assertEquals(tiered, archive.segments(name));

        topic.set(Map.of("remote.storage.enable", "false", "remote.log.delete.on.disable", "true"));
        awaitSegments(0);
        assertStartsAt(topic, RECORDS, records);

        topic.set(Map.of("remote.storage.enable", "true", "remote.log.copy.disable", "false"));
        topic.offload();
        assertStartsAt(topic, RECORDS, records);
    }

    @Test
    void listOffsets() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = new ArrayList<>();
        try (var producer = new Workload(topic, Map.of())) {
            records.addAll(producer.send(RECORDS));
            topic.reassign(2, 1);
            records.addAll(producer.send(RECORDS));
        }
        topic.on(cluster.broker(2)).offload();

        assertEquals(0, topic.offset(OffsetSpec.earliest()));
        assertEquals(2 * RECORDS, topic.offset(OffsetSpec.earliestLocal()));
        assertEquals(2 * RECORDS - 1, topic.offset(OffsetSpec.latestTiered()));
        for (int offset : List.of(0, 1_500, RECORDS - 1, RECORDS, 2 * RECORDS - 1)) {
            assertEquals(
                    offset,
                    topic.offset(OffsetSpec.forTimestamp(records.get(offset).timestamp() - 1)));
        }
        assertEquals(-1, topic.offset(OffsetSpec.forTimestamp(System.currentTimeMillis())));
        topic.deleteRecordsBefore(1_600);
        assertEquals(1_600, topic.offset(OffsetSpec.forTimestamp(0)));
    }

    @Test
    void partitionsExpand() throws Exception {
        Topic first = topic(1, 2);
        List<Entry> ofFirst = produceAndOffload(first);
        Topic second = first.expand(cluster.broker(3), 1);
        List<Entry> ofSecond = produceAndOffload(second);

        Replay.assertAllRecords(first, ofFirst);
        Replay.assertAllRecords(second, ofSecond);
    }

    @Test
    void reassignReplicaMoveAndExpand() throws Exception {
        Topic topic = topic(1);
        List<Entry> records = produceAndOffload(topic);
        for (Integer[] replicas : new Integer[][] {{2}, {3, 2}}) {
            topic.reassign(replicas);
            Replay.assertAllRecords(topic, records);
            records.addAll(produceAndOffload(topic.on(cluster.broker(replicas[0]))));
        }
        Replay.assertAllRecords(topic, records);
    }

    @Test
    void reassignReplicaShrink() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        topic.reassign(2);
        records.addAll(produceAndOffload(topic.on(cluster.broker(2))));
        Replay.assertAllRecords(topic, records);
    }

    @Test
    void alterLogDir() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        Path other = topic.broker().logDirs().stream()
                .filter(dir -> !topic.dir().startsWith(dir))
                .findFirst()
                .orElseThrow();

        topic.broker()
                .admin()
                .alterReplicaLogDirs(Map.of(new TopicPartitionReplica(name, 0, 1), other.toString()))
                .all()
                .get();
        Await.until("the move to " + other, () -> topic.dir().startsWith(other) && Files.exists(topic.dir()));
        records.addAll(produceAndOffload(topic));
        Replay.assertAllRecords(topic, records);
    }

    @Test
    void fetchFromLeaderWithCorruptedCheckpoint() throws Exception {
        Topic topic = topic(1, 2);
        List<Entry> records = produceAndOffload(topic);
        cluster.broker(2).stop();
        cluster.broker(1).stop();
        for (Path dir : cluster.broker(1).logDirs()) {
            for (String file : List.of(
                    "replication-offset-checkpoint", "recovery-point-offset-checkpoint", ".kafka_cleanshutdown")) {
                Files.deleteIfExists(dir.resolve(file));
            }
        }

        cluster.start();
        topic.reassign(1, 2);
        Await.until("the high watermark", () -> topic.offset(OffsetSpec.latest()) == RECORDS);
        Replay.assertAllRecords(topic, records);
        records.addAll(produceAndOffload(topic));
        Replay.assertAllRecords(topic, records);
    }

    /** A new replica learns its producers' state only from the tiered producer snapshot. */
    @Test
    void transactionsWithTieredStore() throws Exception {
        Topic topic = topic(1);
        Map<String, String> settings = Map.of("transactional.id", name, "transaction.timeout.ms", "600000");
        List<Entry> committed = new ArrayList<>();
        try (var old = new Workload(topic, settings);
                var successor = new Workload(topic, settings)) {
            old.producer().initTransactions();
            old.producer().beginTransaction();
            committed.addAll(old.send(RECORDS));
            old.producer().commitTransaction();
            Await.until("the marker", () -> topic.offset(OffsetSpec.latest()) == RECORDS + 1);
            topic.offload();

            topic.reassign(2, 3);
            old.producer().beginTransaction();
            old.send(RECORDS);
            topic.reassign(3, 2);
            successor.producer().initTransactions();
            assertThrows(KafkaException.class, old.producer()::commitTransaction);
            successor.producer().beginTransaction();
            committed.addAll(successor.send(10));
            successor.producer().commitTransaction();
        }
        long last = committed.get(committed.size() - 1).offset();
        Await.until("the marker", () -> topic.offset(OffsetSpec.latest()) > last + 1);
        topic.on(cluster.broker(3)).offload();
        Replay.assertFrom(topic, 0, committed, READ_COMMITTED);
    }

    /** This scenario is not one of Kafka's. */
    @Test
    void anUncleanElectionReplacesTieredRecords() throws Exception {
        Topic topic = topic(1, 2);
        Topic survivor = topic.on(cluster.broker(2));
        List<Entry> records = produceAndOffload(topic);
        survivor.offload();
        survivor.broker().stop();
        produceAndOffload(topic);
        topic.broker().stop();

        survivor.broker().start();
        survivor.elect(ElectionType.UNCLEAN, 2);
        // The new epoch has no segment yet, so only its leader's checkpoint shows that the other records are lost.
        archive.awaitCat(records, name);
        records.addAll(Workload.produce(survivor, 1_500));
        survivor.offload();
        Replay.assertAllRecords(survivor, records);
        archive.assertCat(records, name);
    }

    private Topic topic(int leader, Integer... followers) throws Exception {
        return Topic.create(cluster.broker(leader), name, Map.of(), followers);
    }

    private static List<Entry> produceAndOffload(Topic topic) throws Exception {
        List<Entry> records = new ArrayList<>(Workload.produce(topic, RECORDS));
        topic.offload();
        return records;
    }

    private void awaitSegments(int count) throws Exception {
        Await.until(
                count + " segments of " + name,
                () -> archive.objects(name, ".log").size() == count
                        && archive.objects(name, ".live").size() == count);
    }

    private static void assertStartsAt(Topic topic, long start, List<Entry> records) throws Exception {
        Await.until("the log start to be " + start, () -> topic.offset(OffsetSpec.earliest()) == start);
        Replay.assertFrom(topic, start, records.subList((int) start, records.size()), Map.of());
    }
}
