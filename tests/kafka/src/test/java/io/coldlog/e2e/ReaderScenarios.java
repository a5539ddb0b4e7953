package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.LongStream;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInfo;
import org.junit.jupiter.api.io.TempDir;

/**
 * Tests that coldlog's commands agree with the broker about where a log starts and which topics exist.
 * {@link ClusterTest} runs them.
 */
abstract class ReaderScenarios {
    /** The number of records that fill three segments. */
    private static final int RECORDS = 2_500;

    @TempDir
    Path dir;

    private final Cluster cluster;
    private final Archive archive;
    private String name;

    ReaderScenarios(Cluster cluster) {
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
    void recordsThatWereDeletedBeforeOrAfterArchivingAreNotRead() throws Exception {
        Topic topic = Topic.create(cluster.broker(1), name, Map.of("remote.storage.enable", "false"));
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.deleteRecordsBefore(333);
        topic.set("remote.storage.enable", "true");
        topic.offload();
        assertReadersStartAt(333, records);

        // Both offsets are in the first segment, so no segment deletion reveals the new log start.
        topic.deleteRecordsBefore(777);
        assertReadersStartAt(777, records);
        assertEquals(0, archive.segments(name).get(0).startOffset());
    }

    @Test
    void aFollowerWhoseLogStartsLaterHidesNothing() throws Exception {
        Topic topic = Topic.create(cluster.broker(1), name, Map.of("remote.storage.enable", "false"), 2);
        List<Entry> records = Workload.produce(topic, RECORDS);
        Topic follower = topic.on(cluster.broker(2));
        Path followersDir = follower.dir();
        // Simulate the follower's retention running before the leader's, by deleting its first segment.
        follower.broker().stop();
        for (Path file : Dirs.files(followersDir)) {
            if (file.getFileName().toString().startsWith("0".repeat(20))) {
                Files.delete(file);
            }
        }
        cluster.start();
        topic.set("remote.storage.enable", "true");
        topic.offload();
        Path logStarts = followersDir.resolveSibling("log-start-offset-checkpoint");
        Await.until(
                "the follower to checkpoint its log start",
                () -> Files.readAllLines(logStarts).stream().anyMatch(line -> line.matches(name + " 0 [1-9]\\d*")));

        // Once readers see a later change on that broker, its plugin has reported the follower's log start too.
        Topic marker = Topic.create(follower.broker(), name + ".marker", Map.of());
        List<Entry> markers = Workload.produce(marker, 10);
        marker.offload();
        marker.deleteRecordsBefore(5);
        archive.awaitCat(markers.subList(5, 10), marker.name());
        archive.assertCat(records, name);
    }

    private void assertReadersStartAt(int start, List<Entry> records) throws Exception {
        archive.awaitCat(records.subList(start, RECORDS), name);

        Path logDir = Files.createDirectory(dir.resolve("from-" + start));
        archive.run("restore", name, "--into", logDir.toString(), "--new-topic-id=" + Uuid.randomUuid());
        List<Long> restored = new ArrayList<>();
        for (Path file : Dirs.files(logDir)) {
            if (file.toString().endsWith(".log")) {
                MemoryRecords.readableRecords(ByteBuffer.wrap(Files.readAllBytes(file)))
                        .records()
                        .forEach(record -> restored.add(record.offset()));
            }
        }
        assertEquals(LongStream.range(start, RECORDS).boxed().toList(), restored);
    }

    @Test
    void aPartitionThatRetentionEmptiedStartsAndEndsAtItsLastOffset() throws Exception {
        Topic topic = tiered();
        topic.set("retention.ms", "1");
        Await.until("the segments to go", () -> archive.objects(name, ".live").isEmpty());
        assertEquals(RECORDS, topic.offset(OffsetSpec.earliest()));

        try (Endpoint endpoint = endpoint();
                var consumer = Replay.consumer(topic, 0, Map.of("bootstrap.servers", endpoint.address()))) {
            var partition = List.of(topic.partition());
            Map<?, Long> end = Map.of(topic.partition(), (long) RECORDS);
            Await.until(
                    "the earliest offset",
                    () -> consumer.beginningOffsets(partition).equals(end));
            assertEquals(end, consumer.endOffsets(partition));
        }
    }

    @Test
    void aDeletedTopicIsListedNowhere() throws Exception {
        Topic topic = tiered();
        Await.until("status to list " + name, this::isInStatus);
        assertTrue(archive.text("policy").contains(name));

        topic.delete();
        Await.until("status to drop " + name, () -> !isInStatus());
        Await.until("policy to drop " + name, () -> !archive.text("policy").contains(name));
        assertFalse(archive.topics().contains(name));
        try (Endpoint endpoint = endpoint();
                var consumer = Replay.consumer(topic, 0, Map.of("bootstrap.servers", endpoint.address()))) {
            assertFalse(consumer.listTopics().containsKey(name));
        }
    }

    private boolean isInStatus() throws Exception {
        return archive.status().get("topics").toString().contains(name);
    }

    @Test
    void aTopicThatABrokerHasIsNotPurged() throws Exception {
        Topic topic = Topic.create(cluster.broker(1), name, Map.of());
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.offload();
        String id = topic.id();

        // Retry, since at first the command is also refused because of the grace period.
        Await.until(
                "the refusal to name the broker",
                () -> archive.failure("gc", "--topic-id=" + id, "--grace", "1s", "--apply")
                        .contains("broker"));
        archive.assertCat(records, name);
        Replay.assertAllRecords(topic, records);
    }

    private Topic tiered() throws Exception {
        Topic topic = Topic.create(cluster.broker(1), name, Map.of());
        Workload.produce(topic, RECORDS);
        topic.offload();
        return topic;
    }

    private Endpoint endpoint() throws Exception {
        return new Endpoint(
                        archive,
                        dir.resolve("endpoint"),
                        Project.logs("readers").resolve(name + ".log"))
                .start();
    }
}
