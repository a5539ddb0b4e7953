package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Cluster.MetadataManager;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Sidecar;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/**
 * Tests that the archive, as the only copy of a topic, survives lost index entries, a reformatted cluster and a second
 * cluster.
 */
@EnabledIfSystemProperty(named = "harness.store", matches = "s3", disabledReason = "once for each Kafka is enough")
class OperatorMistakesTest {
    private static final String TOPIC = "orders";

    private SingleBrokerStack stack;
    private Archive archive;
    private Broker broker;
    private Topic topic;
    private String topicId;
    private List<Entry> records;

    private void tierSixSegments(String run, MetadataManager manager) throws Exception {
        stack = new SingleBrokerStack(Project.kafkaVersion() + "-" + run);
        stack.start(Project.kafkaVersion(), "directory", manager.settings("unix:" + stack.socket()));
        archive = stack.archive();
        broker = stack.broker();
        topic = Topic.create(broker, TOPIC, Map.of());
        topicId = topic.id();
        records = Workload.produce(topic, 5_500);
        topic.offload();
    }

    @AfterEach
    void stop() throws Exception {
        stack.close();
    }

    /** Uses only coldlog's metadata manager, since with Kafka's the broker never asks the index where a log starts. */
    @Test
    void lostIndexEntriesDoNotMoveTheLogStart() throws Exception {
        tierSixSegments("lost-entries", MetadataManager.COLDLOG);
        int segments = archive.segments(TOPIC).size();
        for (String key : archive.objects(TOPIC, ".live").subList(0, 4)) {
            Files.delete(stack.dir().resolve("store").resolve(key));
        }
        int mark = broker.logMark();
        broker.stop();
        broker.start();
        Await.until("the broker to ask where the log starts", () -> {
            String log = broker.logSince(mark);
            return log.contains("Found the logStartOffset") || log.contains("cannot look up the segments");
        });
        assertEquals(0, topic.offset(OffsetSpec.earliest()));

        archive.run("verify", "--repair");
        stack.startSidecar();
        // Make the partition's tiering tasks run again, so that any wrong delete would have happened.
        List<Entry> later = Workload.produce(topic, 10);
        topic.offload();
        assertEquals(segments + 1, archive.segments(TOPIC).size());
        Replay.assertAllRecords(
                topic, Stream.concat(records.stream(), later.stream()).toList());
    }

    @ParameterizedTest
    @EnumSource
    void neitherAFormattedClusterNorASecondOneHarmsTheArchive(MetadataManager manager) throws Exception {
        tierSixSegments("owner-" + manager, manager);
        formatAgainUnderTheSameId();
        assertArchiveIntact();

        String address = "unix:" + stack.dir().resolve("second.sock");
        try (var second = new Broker(
                        Project.kafkaVersion(),
                        stack.dir().resolve("second"),
                        stack.logs().resolve("second.log"),
                        manager.settings(address));
                var sidecar = new Sidecar(
                        archive,
                        stack.dir().resolve("second-sidecar"),
                        stack.logs().resolve("second-sidecar.log"))) {
            sidecar.start(address, List.of());
            second.start();
            Topic sameNameTopic = Topic.create(second, TOPIC, Map.of());
            List<Entry> others = Workload.produce(sameNameTopic, 100);
            String logDir = second.logDir().toString();
            assertNamesBothClusters(
                    archive.failure(2, "serve", "--listen", address + "2", "--log-dir", logDir), second);
            List<String> before = archive.objects(TOPIC, ".log");
            sameNameTopic.startOffload();
            second.awaitLog(0, "cannot copy segment");
            assertNamesBothClusters(BrokerTest.failedCalls(second, 0).get(0), second);
            assertEquals(before, archive.objects(TOPIC, ".log"));
            archive.assertCat(records, TOPIC, "--topic-id=" + topicId);

            broker.close();
            stack.sidecar().kill();
            archive.run("init", "--take-over");
            sidecar.start(address, second.logDirs());
            sameNameTopic.offload();
            Replay.assertAllRecords(sameNameTopic, others);
            archive.assertCat(others, TOPIC);
            assertArchiveIntact();
        }
    }

    /**
     * Reformats the broker, so it knows none of the old topics, and then creates and deletes a topic of the same name.
     */
    private void formatAgainUnderTheSameId() throws Exception {
        broker.close();
        broker.format();
        broker.start();
        Await.until("status to name " + TOPIC, () -> archive.hasProblem("no broker has", TOPIC));

        int before = archive.objects(TOPIC, ".log").size();
        Topic sameNameTopic = Topic.create(broker, TOPIC, Map.of());
        Workload.produce(sameNameTopic, 100);
        sameNameTopic.offload();
        sameNameTopic.delete();
        Await.until(
                "the namesake's segment to go",
                () -> archive.objects(TOPIC, ".log").size() == before);
    }

    private void assertArchiveIntact() throws Exception {
        archive.run("gc", "--grace", "0s", "--apply");
        archive.run("verify", "--deep");
        archive.assertCat(records, TOPIC, "--topic-id=" + topicId);
    }

    private void assertNamesBothClusters(String message, Broker second) {
        assertTrue(message.contains(broker.clusterId()) && message.contains(second.clusterId()), message);
        assertTrue(message.contains("--take-over"), message);
    }
}
