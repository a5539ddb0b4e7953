package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonParser;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.config.ConfigResource;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInfo;

/** Tests that three brokers keep working while a sidecar is down or its store hangs. {@link ClusterTest} runs them. */
abstract class OutageScenarios {
    /** The number of new replicas. One fetcher makes the calls for all of them in sequence. */
    private static final int NEW_REPLICAS = 8;
    /**
     * At the fetcher's 200 ms backoff, this many attempts outlast the 15 s after which a stalled replica leaves the
     * ISR.
     */
    private static final int ATTEMPTS_PER_REPLICA = 80;
    /** A delay that is longer than a fetcher waits for any call. */
    private static final Duration SLOW_STORE = Duration.ofMillis(1_500);

    static final Map<String, String> TIERING_OFF = Map.of(
            "remote.storage.enable", "false", "remote.log.delete.on.disable", "true", "local.retention.ms", "-2");

    private final Cluster cluster;
    private final Archive archive;
    private final List<FaultProxy> proxies;
    private String name;

    /** Creates the tests. {@code proxies} are the proxies through which the sidecars reach the store. */
    OutageScenarios(Cluster cluster, List<FaultProxy> proxies) {
        this.cluster = cluster;
        this.proxies = proxies;
        archive = cluster.archive();
    }

    @BeforeEach
    void startStoppedNodes(TestInfo test) throws Exception {
        cluster.start();
        name = getClass().getSimpleName() + "."
                + test.getTestMethod().orElseThrow().getName();
    }

    @AfterEach
    void endTheOutage() throws Exception {
        proxies.forEach(proxy -> proxy.setDelay(Duration.ZERO));
        for (Broker broker : cluster.brokers()) {
            if (!cluster.sidecar(broker.id()).process().isAlive()) {
                cluster.startSidecar(broker.id());
            }
        }
    }

    @Test
    void deletesDoNotHoldUpTheBrokerWhileTheStoreHangs() throws Exception {
        Topic deleted = tiered(".deleted");
        Topic untiered = tiered(".untiered");
        proxies.get(0).hang();

        deleted.delete();
        untiered.set(TIERING_OFF);
        assertANewTopicTakesAWrite();
        assertFalse(archive.objects(deleted.name(), ".log").isEmpty());
        assertFalse(archive.objects(untiered.name(), ".log").isEmpty());

        proxies.get(0).setDelay(Duration.ZERO);
        awaitNoSegments(deleted);
        awaitNoSegments(untiered);

        untiered.set("remote.storage.enable", "true");
        List<Entry> records = Workload.produce(untiered, 100);
        untiered.offload();
        Replay.assertFrom(untiered, records.get(0).offset(), records, Map.of());
    }

    @Test
    void aDeleteSurvivesRestartsAndATopicThatKafkaNeverDeletedIsReported() throws Exception {
        Topic deleted = tiered(".deleted");
        Topic leaderless = tiered(".leaderless").on(cluster.broker(3));
        String leaderlessId = leaderless.id();

        cluster.sidecar(1).kill();
        deleted.delete();
        assertANewTopicTakesAWrite();
        cluster.broker(1).stop();
        leaderless.delete();
        cluster.start();
        assertFalse(archive.objects(deleted.name(), ".log").isEmpty());

        cluster.startSidecar(1);
        awaitNoSegments(deleted);

        Await.until(
                "status to name " + leaderless.name(), () -> archive.hasProblem("no broker has", leaderless.name()));
        var found = JsonParser.parseString(archive.text("gc", "--json")).getAsJsonObject();
        assertTrue(found.get("suspects").toString().contains(leaderlessId), found::toString);
        assertFalse(archive.objects(leaderless.name(), ".log").isEmpty());

        archive.run("gc", "--topic-id=" + leaderlessId, "--grace", "1s", "--apply");
        awaitNoSegments(leaderless);
    }

    @Test
    void aNewReplicaStartsWhileItsSidecarIsDown() throws Exception {
        addReplicasDuring(() -> cluster.sidecar(2).kill(), () -> cluster.startSidecar(2));
    }

    @Test
    void aNewReplicaStartsWhileTheStoreHangsAndThenIsSlow() throws Exception {
        addReplicasDuring(proxies.get(1)::hang, () -> proxies.get(1).setDelay(SLOW_STORE));
    }

    void restartANewReplicaWhileItsSidecarIsDown(boolean fromLastTieredOffset) throws Exception {
        Broker follower = cluster.broker(2);
        Topic topic = Topic.create(cluster.broker(1), name + "." + fromLastTieredOffset, Map.of(), 3);
        List<Entry> records = new ArrayList<>(Workload.produce(topic, 10));
        topic.offload();
        topic.reassign(3, 1);
        topic.reassign(1, 3);
        records.addAll(Workload.produce(topic, 10));
        Topic.offloadExistingRecords(List.of(topic));
        records.addAll(Workload.produce(topic, 10));
        // Kafka starts a replica from tiered storage by a different code path if its offset is below the log start.
        topic.deleteRecordsBefore(1);

        fetchFromLastTieredOffset(follower, fromLastTieredOffset);
        try {
            cluster.sidecar(2).kill();
            int mark = follower.logMark();
            topic.startReassignment(2, 1);
            follower.awaitLog(mark, "has not yet returned the leader epochs and producer snapshot");
            follower.stop();
            follower.start();
            cluster.startSidecar(2);
            topic.awaitInSync(1, 2);
        } finally {
            fetchFromLastTieredOffset(follower, false);
        }
        List<String> epochs = Files.readAllLines(topic.on(follower).dir().resolve("leader-epoch-checkpoint"));
        assertTrue(epochs.get(2).startsWith("0 "), "the first leader epoch is missing from " + epochs);
        topic.elect(ElectionType.PREFERRED, 2);
        Replay.assertFrom(topic, 1, records.subList(1, records.size()), Map.of());
        topic.delete();
    }

    /** Sets whether new replicas start from the last tiered offset. Versions of Kafka without the setting ignore it. */
    private static void fetchFromLastTieredOffset(Broker broker, boolean isEnabled) throws Exception {
        var resource = new ConfigResource(ConfigResource.Type.BROKER, String.valueOf(broker.id()));
        var setting = new ConfigEntry("follower.fetch.last.tiered.offset.enable", String.valueOf(isEnabled));
        var change = new AlterConfigOp(setting, AlterConfigOp.OpType.SET);
        broker.admin()
                .incrementalAlterConfigs(Map.of(resource, List.of(change)))
                .all()
                .get();
    }

    private interface Step {
        void run() throws Exception;
    }

    /** Broker 2 fetches both the hot topic and the new replicas from broker 1, on one thread. */
    private void addReplicasDuring(Step outage, Step recovery) throws Exception {
        Broker leader = cluster.broker(1);
        Broker follower = cluster.broker(2);
        Topic hot = Topic.create(leader, name + ".hot", Map.of("min.insync.replicas", "3"), 2, 3);
        List<Topic> cold = new ArrayList<>(List.of(Topic.create(leader, name + ".cold", Map.of())));
        while (cold.size() < NEW_REPLICAS) {
            cold.add(cold.get(cold.size() - 1).expand(leader));
        }
        List<List<Entry>> records = new ArrayList<>();
        for (Topic partition : cold) {
            records.add(Workload.produce(partition, 10));
        }
        Topic.offloadExistingRecords(cold);
        hot.awaitInSync(1, 2, 3);
        int leaderMark = leader.logMark();
        int followerMark = follower.logMark();

        try (var producer = new Workload(hot, Map.of("acks", "all"))) {
            outage.run();
            for (Topic partition : cold) {
                partition.startReassignment(2, 1);
            }
            String failure = "remote log auxiliary state for " + cold.get(0).name();
            writeUntil(
                    producer,
                    hot,
                    "the new replicas to have tried many times",
                    () -> follower.logSince(followerMark)
                                    .lines()
                                    .filter(line -> line.contains(failure))
                                    .count()
                            >= NEW_REPLICAS * ATTEMPTS_PER_REPLICA);
            recovery.run();
            writeUntil(
                    producer,
                    hot,
                    "the new replicas to be in sync",
                    () -> cold.get(0).describe().partitions().stream()
                            .allMatch(partition -> partition.isr().size() == 2));
        }
        assertEquals(
                List.of(),
                leader.logSince(leaderMark)
                        .lines()
                        .filter(line -> line.contains("Shrinking ISR") && line.contains(hot.name()))
                        .toList());

        proxies.get(1).setDelay(Duration.ZERO);
        for (Topic partition : cold) {
            partition.elect(ElectionType.PREFERRED, 2);
            Replay.assertAllRecords(partition, records.get(partition.number()));
        }
        // Delete the topics, since their periodic tasks would slow every later test.
        cold.get(0).delete();
        hot.delete();
    }

    private static void writeUntil(Workload producer, Topic hot, String what, Callable<Boolean> condition)
            throws Exception {
        Await.until(what, () -> {
            producer.send(1);
            assertEquals(3, hot.describe().partitions().get(0).isr().size(), "the hot topic's ISR");
            return condition.call();
        });
    }

    /** The broker applies metadata in order, so this also shows that it has dealt with every earlier change. */
    void assertANewTopicTakesAWrite() throws Exception {
        Topic topic = Topic.create(cluster.broker(1), name + ".new", Map.of());
        Replay.assertAllRecords(topic, Workload.produce(topic, 1));
    }

    Topic tiered(String suffix) throws Exception {
        Topic topic = Topic.create(cluster.broker(1), name + suffix, Map.of());
        Workload.produce(topic, 1_500);
        topic.offload();
        return topic;
    }

    private void awaitNoSegments(Topic topic) throws Exception {
        Await.until(
                "the segments of " + topic.name() + " to go",
                () -> archive.objects(topic.name(), ".log").isEmpty()
                        && archive.objects(topic.name(), ".live").isEmpty());
    }
}
