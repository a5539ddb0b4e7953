package io.coldlog.e2e;

import static io.coldlog.e2e.TransactionsTest.READ_COMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Cluster.MetadataManager;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.net.URI;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.admin.ListTopicsOptions;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.ClassOrderer;
import org.junit.jupiter.api.Nested;
import org.junit.jupiter.api.Order;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestClassOrder;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/**
 * Runs the multi-broker tests on one cluster, in order: with Kafka's metadata manager, during the switch to coldlog's,
 * with coldlog's, and after the loss of the cluster.
 */
@EnabledIfSystemProperty(named = "harness.store", matches = "s3", disabledReason = "once for each Kafka is enough")
@TestClassOrder(ClassOrderer.OrderAnnotation.class)
class ClusterTest {
    private static final String METADATA_TOPIC = "__remote_log_metadata";

    private static final Map<String, String> SHORT_INTERVALS =
            Map.of("log.flush.start.offset.checkpoint.interval.ms", "1000", "replica.lag.time.max.ms", "10000");

    /** The proxy through which each sidecar reaches the store. */
    private static final List<FaultProxy> PROXIES = new ArrayList<>();

    private static Store store;
    private static Cluster cluster;

    @BeforeAll
    static void start() throws Exception {
        store = Store.of("s3", null);
        cluster = new Cluster(Project.kafkaVersion() + "-cluster", store, 3, SHORT_INTERVALS, Project.binary());
        for (int i = 0; i < 3; i++) {
            PROXIES.add(new FaultProxy(URI.create(Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT")), Long.MAX_VALUE));
            cluster.add(MetadataManager.KAFKA, store.via(PROXIES.get(i).endpoint()));
        }
        cluster.runSidecarWithoutLogDirs(2);
        cluster.start();
    }

    @AfterAll
    static void stop() throws IOException {
        if (cluster != null) {
            cluster.close();
        }
        for (FaultProxy proxy : PROXIES) {
            proxy.close();
        }
    }

    @Nested
    @Order(1)
    class KafkaManagerScenarios extends TieringScenarios {
        KafkaManagerScenarios() {
            super(cluster);
        }
    }

    @Nested
    @Order(2)
    @Tag("long")
    class KafkaManagerOutages extends OutageScenarios {
        KafkaManagerOutages() {
            super(cluster, PROXIES);
        }

        /**
         * Applies only to Kafka's manager. With coldlog's, the lookup fails first, and Kafka leaves the replica alone.
         */
        @ParameterizedTest
        @ValueSource(booleans = {false, true})
        void aNewReplicaThatRestartsDuringAnOutageKeepsItsOlderEpochs(boolean fromLastTieredOffset) throws Exception {
            restartANewReplicaWhileItsSidecarIsDown(fromLastTieredOffset);
        }
    }

    @Nested
    @Order(3)
    class KafkaManagerReaders extends ReaderScenarios {
        KafkaManagerReaders() {
            super(cluster);
        }

        @Test
        void theStatusNamesABrokerThatHasNoHeartbeat() throws Exception {
            Topic.create(cluster.broker(1), "on-every-broker", Map.of(), 2, 3);
            var archive = cluster.archive();
            cluster.sidecar(3).process().destroy();
            cluster.sidecar(3).process().onExit().get(2, TimeUnit.MINUTES);
            try {
                for (var sidecar : archive.status().getAsJsonArray("sidecars")) {
                    if (sidecar.getAsJsonObject().get("state").getAsString().equals("stopped")) {
                        archive.run(
                                "forget", sidecar.getAsJsonObject().get("name").getAsString());
                    }
                }
                Await.until("broker 3 to be named", () -> archive.hasProblem("serve broker 3"));
            } finally {
                cluster.startSidecar(3);
            }
            Await.until("broker 3 to report", () -> !archive.hasProblem("serve broker"));
        }
    }

    @Nested
    @Order(4)
    class ManagerSwitch {
        @Test
        void aRollingRestartSwitchesManagersUnderLoad() throws Exception {
            cluster.start();
            Topic topic = Topic.create(
                    cluster.broker(1),
                    "switched",
                    Map.of("min.insync.replicas", "2", "local.retention.bytes", "1"),
                    2,
                    3);
            Map<String, String> anyBroker = Map.of("bootstrap.servers", cluster.bootstrap());
            try (BackgroundLoad load = new BackgroundLoad(topic, anyBroker)) {
                load.awaitTiering(topic);
                for (Broker broker : cluster.brokers()) {
                    broker.restart(cluster.settings(broker.id(), MetadataManager.COLDLOG));
                    topic.awaitInSync(1, 2, 3);
                    // Move leadership between the two managers in both directions, as a rolling restart does.
                    topic.reassign(broker.id(), broker.id() % 3 + 1, (broker.id() + 1) % 3 + 1);
                    load.awaitTiering(topic);
                    topic.reassign(3, 1, 2);
                    load.awaitTiering(topic);
                }
                topic.broker()
                        .admin()
                        .deleteTopics(List.of(METADATA_TOPIC))
                        .all()
                        .get();
                load.awaitTiering(topic);

                List<Entry> records = load.finish();
                topic.on(cluster.broker(3)).offload();
                Replay.assertAllRecords(topic, records);
                cluster.archive().assertCat(records, topic.name());
            }
            // This makes each scenario run once with its sidecar reading the log directories, and once without.
            cluster.runSidecarWithoutLogDirs(1);
        }
    }

    @Nested
    @Order(5)
    class ColdlogManagerScenarios extends TieringScenarios {
        ColdlogManagerScenarios() {
            super(cluster);
        }

        @AfterEach
        void assertNoMetadataTopic() throws Exception {
            var everything = new ListTopicsOptions().listInternal(true);
            assertFalse(cluster.broker(3)
                    .admin()
                    .listTopics(everything)
                    .names()
                    .get()
                    .contains(METADATA_TOPIC));
        }
    }

    @Nested
    @Order(6)
    class ColdlogManagerOutages extends OutageScenarios {
        ColdlogManagerOutages() {
            super(cluster, PROXIES);
        }

        @Test
        void aPendingDeleteIsCancelledIfTieringWasSwitchedOnWhileItsBrokerWasDown() throws Exception {
            Topic topic = tiered(".again");
            Broker broker = cluster.broker(1);
            cluster.sidecar(1).kill();
            topic.set(TIERING_OFF);
            assertANewTopicTakesAWrite();
            broker.stop();
            topic.on(cluster.broker(3)).set("remote.storage.enable", "true");

            cluster.startSidecar(1);
            int mark = broker.logMark();
            cluster.start();
            broker.awaitLog(mark, topic.name() + "-0 is tiered again");
        }
    }

    @Nested
    @Order(7)
    class ColdlogManagerReaders extends ReaderScenarios {
        ColdlogManagerReaders() {
            super(cluster);
        }
    }

    @Nested
    @Order(8)
    class ClusterLoss {
        /** Follows the documented procedure for recovering from the loss of a cluster. */
        @Test
        void aNewClusterServesWhatTheLostOneTiered() throws Exception {
            cluster.start();
            Topic lost = Topic.create(cluster.broker(1), "orders", Map.of(), 2);
            Topic lostSecond = lost.expand(cluster.broker(2), 3);
            List<Entry> plain = Workload.produce(lostSecond, 2_500);
            List<Entry> committed = new ArrayList<>(Workload.produce(lost, 100));
            lost.reassign(2, 1);
            committed.addAll(Transactions.write(lost).committed());
            Topic lostThird = lostSecond.expand(cluster.broker(3), 1);
            Transactions truncated = Transactions.write(lostThird);
            long truncatedAt = truncated
                    .longCommit()
                    .get(truncated.longCommit().size() - 100)
                    .offset();
            lostThird.offload();
            lost.on(cluster.broker(2)).offload();
            lostSecond.offload();
            cluster.archive().run("verify", "orders", "--deep");
            String oldId = lost.describe().topicId().toString();
            cluster.close();

            cluster = new Cluster(Project.kafkaVersion() + "-rebuilt", store, 1);
            cluster.archive().run("init", "--take-over");
            Broker first = cluster.add(MetadataManager.COLDLOG, store);
            cluster.start();
            Topic topic = Topic.create(first, "orders", Map.of("remote.storage.enable", "false"));
            Topic second = topic.expand(first);
            Topic third = second.expand(first);
            String newId = topic.describe().topicId().toString();
            first.stop();
            // Restore each partition to the log directory that the controller has recorded for it.
            for (Topic partition : List.of(topic, second, third)) {
                String logDir = partition.dir().getParent().toString();
                Dirs.delete(partition.dir());
                cluster.archive()
                        .run(
                                "restore",
                                "--allow-split-transactions",
                                "orders",
                                "--topic-id",
                                oldId,
                                "--partition",
                                String.valueOf(partition.number()),
                                "--to",
                                String.valueOf(partition == third ? truncatedAt : Long.MAX_VALUE),
                                "--into",
                                logDir,
                                "--new-topic-id",
                                newId);
            }
            Broker added = cluster.add(MetadataManager.COLDLOG, store);
            cluster.start();

            Replay.assertFrom(topic, 0, committed, READ_COMMITTED);
            Replay.assertAllRecords(second, plain);
            // This partition was restored up to the middle of a transaction, which must not block read_committed.
            Replay.assertFrom(
                    third,
                    0,
                    truncated.committed().stream()
                            .filter(entry -> entry.offset() < truncatedAt)
                            .toList(),
                    READ_COMMITTED);
            Entry sought = plain.get(1_234);
            assertEquals(sought.offset(), second.offset(OffsetSpec.forTimestamp(sought.timestamp())));

            committed.addAll(Transactions.write(topic).committed());
            topic.reassign(added.id(), first.id());
            committed.addAll(Workload.produce(topic, 100));
            Replay.assertFrom(topic, 0, committed, READ_COMMITTED);

            topic.set("remote.storage.enable", "true");
            topic.on(added).offload();
            Replay.assertFrom(topic, 0, committed, READ_COMMITTED);
        }
    }
}
