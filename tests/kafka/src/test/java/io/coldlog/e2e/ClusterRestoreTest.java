package io.coldlog.e2e;

import static io.coldlog.e2e.Transfers.CREDITS;
import static io.coldlog.e2e.Transfers.DEBITS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.coldlog.e2e.Transfers.Posting;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Backup;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Cluster.MetadataManager;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclBindingFilter;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.quota.ClientQuotaFilter;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;
import org.junit.jupiter.api.io.TempDir;

/** Destroys a cluster under load, brings it back with {@code coldlog restore-cluster}, and then does so again. */
@EnabledIfSystemProperty(named = "harness.store", matches = "s3", disabledReason = "once for each Kafka is enough")
class ClusterRestoreTest {
    private static final Map<String, String> WITH_ACLS = Map.of(
            "authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users", "User:ANONYMOUS");
    private static final AclBinding ACL = new AclBinding(
            new ResourcePattern(ResourceType.TOPIC, "deb", PatternType.PREFIXED),
            new AccessControlEntry("User:auditor", "*", AclOperation.READ, AclPermissionType.ALLOW));
    private static final ClientQuotaEntity CLIENT = new ClientQuotaEntity(Map.of("client-id", "reports"));
    private static final Map<String, String> OFFLOADED = Map.of(
            "remote.storage.enable", "true",
            "segment.bytes", "1048576",
            "local.retention.ms", "1",
            "retention.ms", "-1");
    private static final long GROUP_OFFSET = 700;
    private static final long MAX_LOSS_MS = 10_000;

    @TempDir
    Path dir;

    private final Store store = Store.of("s3", null);
    private final List<Entry> events = new ArrayList<>();
    private List<Entry> users;

    @Test
    void aDestroyedClusterComesBackAndSoDoesItsSuccessor() throws Exception {
        Transfers before;
        long safeUntilMs;
        try (Cluster lost = start("lost", 3);
                Backup backup = backUp(lost)) {
            fill(lost);
            before = new Transfers(lost.bootstrap(), "before", 3);
            try (before) {
                backup.await(
                        "debits to be tiered",
                        () -> store.keys("data/_debits_/").stream()
                                        .filter(key -> key.endsWith(".meta"))
                                        .count()
                                >= 4);
                safeUntilMs = backup.awaitCheckpointAfter(System.currentTimeMillis());
                backup.awaitCheckpointAfter(safeUntilMs + MAX_LOSS_MS);
                lost.brokers().forEach(Broker::close);
            }
        }

        Set<Posting> expected;
        try (Cluster second = start("second", 3)) {
            Archive archive = second.archive();
            String plan = archive.text("restore-cluster", "--brokers", second.bootstrap());
            assertTrue(plan.contains("takes the archive over") && plan.contains("Nothing was changed"), plan);
            assertEquals(Set.of(), second.broker(1).admin().listTopics().names().get());

            archive.killWhen(
                    () -> !store.keys("restores/").isEmpty()
                            && !second.broker(1)
                                    .admin()
                                    .listTopics()
                                    .names()
                                    .get()
                                    .isEmpty(),
                    "restore-cluster",
                    "--brokers",
                    second.bootstrap(),
                    "--yes");
            JsonObject result = restore(second);
            assertTrue(result.get("resumed").getAsBoolean(), result.toString());
            assertTrue(attachedOffsets(result, DEBITS) > 0 && attachedOffsets(result, "events") > 0, result.toString());
            expected = before.readAndCheck(second.bootstrap());
            assertTrue(expected.containsAll(before.acknowledgedBefore(safeUntilMs)), safeUntilMs + ": " + result);
            assertSettingsAndRecords(second);
            assertGroupGoesOn(second);
            archive.assertCat(events.subList(10, archivedEvents(archive)), "events");
            assertTrue(archive.failure("restore-cluster", "--brokers", second.bootstrap())
                    .contains("already has"));

            try (Backup backup = backUp(second);
                    Transfers after = new Transfers(second.bootstrap(), "after", 2)) {
                changeLeaderAndReplicas(second);
                backup.await(
                        "new transfers",
                        () -> after.acknowledgedBefore(Long.MAX_VALUE).size() > 100);
                after.finish();
                expected = new HashSet<>(expected);
                expected.addAll(after.acknowledgedBefore(Long.MAX_VALUE));
                assertEquals(expected, before.readAndCheck(second.bootstrap()));
                backup.awaitCaughtUp();
                archive.assertCat(events.subList(10, events.size()), "events");
                assertEquals(
                        expected.size() / 2, archive.text("cat", DEBITS).lines().count());
                archive.run("verify", "--deep");
            }
        }

        try (Cluster third = start("third", 1)) {
            restore(third);
            assertEquals(expected, before.readAndCheck(third.bootstrap()));
            assertSettingsAndRecords(third);
        }
    }

    private Cluster start(String name, int brokers) throws Exception {
        var cluster =
                new Cluster(Project.kafkaVersion() + "-restore-" + name, store, brokers, WITH_ACLS, Project.binary());
        try {
            for (int i = 0; i < brokers; i++) {
                cluster.add(MetadataManager.COLDLOG, store);
            }
            cluster.start();
            return cluster;
        } catch (Exception | AssertionError e) {
            cluster.close();
            throw e;
        }
    }

    private Backup backUp(Cluster cluster) throws Exception {
        Path log = Project.logs(Project.kafkaVersion() + "-restore").resolve("backup.log");
        return new Backup(cluster.archive(), cluster.bootstrap(), dir, log, "--name=backup", "--fold-interval=10s");
    }

    /** Creates tiered, untiered and compacted topics, a group, an ACL and a quota. */
    private void fill(Cluster cluster) throws Exception {
        Broker broker = cluster.broker(1);
        Admin admin = broker.admin();
        admin.createTopics(List.of(
                        new NewTopic(DEBITS, Transfers.PARTITIONS, (short) 3).configs(OFFLOADED),
                        new NewTopic(CREDITS, Transfers.PARTITIONS, (short) 3)))
                .all()
                .get();
        Topic tiered = Topic.create(broker, "events", Map.of(), 2);
        // The attached records must have leader epochs that the new cluster has not reached.
        tiered.reassign(2, 1);
        tiered.elect(ElectionType.PREFERRED, 2);
        events.addAll(Workload.produce(tiered, 3500));
        tiered.deleteRecordsBefore(10);
        tiered.on(cluster.broker(2)).offload();
        var compaction = Map.of("remote.storage.enable", "false", "cleanup.policy", "compact");
        users = new ArrayList<>();
        for (int i = 0; i < 50; i++) {
            users.add(Entry.of(i, 1000 + i, new byte[] {(byte) i}, i % 7 == 0 ? null : new byte[] {1}, List.of()));
        }
        Workload.produce(
                Topic.create(broker, "users", compaction, 2, 3), (number, offset) -> users.get((int) number), 50);
        admin.alterConsumerGroupOffsets("reports", Map.of(tiered.partition(), new OffsetAndMetadata(GROUP_OFFSET)))
                .all()
                .get();
        admin.createAcls(List.of(ACL)).all().get();
        var rate = new ClientQuotaAlteration.Op("consumer_byte_rate", 1e9);
        admin.alterClientQuotas(List.of(new ClientQuotaAlteration(CLIENT, List.of(rate))))
                .all()
                .get();
    }

    private static JsonObject restore(Cluster cluster) throws Exception {
        String json = cluster.archive().text("restore-cluster", "--brokers", cluster.bootstrap(), "--yes", "--json");
        JsonObject result = JsonParser.parseString(json).getAsJsonObject();
        assertFalse(result.get("may_split_transactions").getAsBoolean(), json);
        return result;
    }

    private static long attachedOffsets(JsonObject result, String topic) {
        return result.getAsJsonArray("topics").asList().stream()
                .filter(each ->
                        each.getAsJsonObject().get("topic").getAsString().equals(topic))
                .flatMap(each -> each.getAsJsonObject().getAsJsonArray("partitions").asList().stream())
                .mapToLong(each -> each.getAsJsonObject().get("attached_until").getAsLong()
                        - each.getAsJsonObject().get("start_offset").getAsLong())
                .sum();
    }

    /** Waits until Kafka has tiered the restored tail, and returns how many events the archive then has. */
    private int archivedEvents(Archive archive) throws Exception {
        Await.until(
                "the restored tail to be tiered",
                () -> archive.segments("events").stream().anyMatch(segment -> segment.endOffset() == events.size()));
        return events.size();
    }

    private void assertSettingsAndRecords(Cluster cluster) throws Exception {
        Broker broker = cluster.broker(1);
        Admin admin = broker.admin();
        Topic tiered = new Topic(broker, "events", 0);
        assertEquals(10, tiered.offset(OffsetSpec.earliest()));
        Replay.assertFrom(tiered, 10, events.subList(10, events.size()), Map.of());
        Replay.assertAllRecords(new Topic(broker, "users", 0), users);
        var resource = new ConfigResource(ConfigResource.Type.TOPIC, "users");
        var settings = admin.describeConfigs(List.of(resource)).all().get().get(resource);
        assertEquals("compact", settings.get("cleanup.policy").value());
        Await.until(
                "the ACL and the quota",
                () -> List.copyOf(admin.describeAcls(AclBindingFilter.ANY)
                                        .values()
                                        .get())
                                .equals(List.of(ACL))
                        && admin.describeClientQuotas(ClientQuotaFilter.all())
                                .entities()
                                .get()
                                .equals(Map.of(CLIENT, Map.of("consumer_byte_rate", 1e9))));
    }

    private void assertGroupGoesOn(Cluster cluster) throws Exception {
        Map<String, Object> settings =
                Map.of("bootstrap.servers", cluster.bootstrap(), "group.id", "reports", "auto.offset.reset", "none");
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of("events"));
            List<Entry> read = new ArrayList<>();
            Await.until("the group to read on", () -> {
                consumer.poll(Duration.ofMillis(200)).forEach(record -> {
                    assertEquals(0, record.leaderEpoch().orElseThrow());
                    read.add(Entry.of(record));
                });
                return !read.isEmpty();
            });
            assertEquals(events.get((int) GROUP_OFFSET), read.get(0));
        }
    }

    /** Makes a broker that had no replica lead a restored topic, restarts it, and checks that new records tier. */
    private void changeLeaderAndReplicas(Cluster cluster) throws Exception {
        Topic topic = new Topic(cluster.broker(1), "events", 0);
        var replicas = topic.describe().partitions().get(0).replicas();
        int kept = replicas.get(1).id();
        int added = 6 - replicas.get(0).id() - kept;
        topic.reassign(added, kept);
        topic.elect(ElectionType.PREFERRED, added);
        events.addAll(Workload.produce(topic, 1500));
        Broker leader = cluster.broker(added);
        leader.restart(cluster.settings(added, MetadataManager.COLDLOG));
        topic = topic.on(leader);
        topic.awaitInSync(added, kept);
        topic.elect(ElectionType.PREFERRED, added);
        Await.until("the log start", () -> new Topic(leader, "events", 0).offset(OffsetSpec.earliest()) == 10);
        Replay.assertFrom(topic, 10, events.subList(10, events.size()), Map.of());
        Await.until(
                "new records to be tiered",
                () -> cluster.archive().segments("events").stream()
                        .anyMatch(segment -> segment.origin().equals("plugin") && segment.endOffset() > 3500));
    }
}
