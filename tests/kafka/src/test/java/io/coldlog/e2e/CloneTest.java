package io.coldlog.e2e;

import static io.coldlog.e2e.CustomConfigTest.rule;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Entry;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.Project;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.Replay;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.FutureTask;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.quota.ClientQuotaFilter;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.MethodOrderer.OrderAnnotation;
import org.junit.jupiter.api.Order;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestMethodOrder;
import org.junit.jupiter.api.io.TempDir;

/** Restores single topics of a running cluster: into a second cluster with {@code --from}, and into its own. */
@Tag("long")
@TestMethodOrder(OrderAnnotation.class)
class CloneTest {
    private static final Map<String, String> READ_COMMITTED = Map.of("isolation.level", "read_committed");

    @TempDir
    static Path dir;

    private static SingleBrokerStack source;
    private static SingleBrokerStack clone;
    private static String from;
    private static String key;
    private static FutureTask<String> withoutPlugin;

    @BeforeAll
    static void start() throws Exception {
        source = new SingleBrokerStack(Project.kafkaVersion() + "-clone-source");
        clone = new SingleBrokerStack(Project.kafkaVersion() + "-clone");
        for (SingleBrokerStack stack : List.of(source, clone)) {
            String socket = "unix:" + stack.socket();
            stack.start(Project.kafkaVersion(), "directory", Broker.settingsWithMetadataManager(socket));
        }
        from = "--from=" + source.dir().resolve("store");
        key = Archive.newKey(dir, "main");
        source.sidecar().reconfigure(key + rule("secret", "encryption_key = 'main'"));
    }

    @AfterAll
    static void stop() throws Exception {
        source.close();
        clone.close();
    }

    @Test
    @Order(1)
    void anArchiveWithNoBackupIsClonedOnlyIfSplitTransactionsAreAccepted() throws Exception {
        Topic topic = Topic.create(source.broker(), "payments", Map.of());
        Transactions written = Transactions.write(topic);
        topic.offload();
        // This command waits half a minute for a plugin to report, so it runs beside the other tests.
        var unused = new Archive(Store.of("directory", dir), dir);
        withoutPlugin = new FutureTask<>(() -> unused.failure(restore(clone, "payments", from)));
        new Thread(withoutPlugin).start();

        String refusal = clone.archive().failure(restore(clone, "payments", from));
        assertTrue(refusal.contains("no backup has run") && refusal.contains("--allow-split-transactions"), refusal);
        assertEquals(Set.of(), clone.broker().admin().listTopics().names().get());
        Set<String> before = objectsOf("payments");
        clone.archive().run(restore(clone, "payments", from, "--allow-split-transactions"));
        Topic copy = topic.on(clone.broker());
        assertEquals(0, copy.localBytes());
        Replay.assertFrom(copy, 0, written.committed(), READ_COMMITTED);
        Replay.assertAllRecords(copy, written.all());
        clone.archive().assertCat(written.committed(), "payments");
        clone.archive().run("verify", "--deep");

        List<Entry> own = Workload.produce(copy, 1500);
        copy.offload();
        copy.deleteRecordsBefore(own.get(0).offset());
        Await.until(
                "Kafka to delete the attached segments",
                () -> clone.archive().segments("payments").get(0).startOffset()
                        == own.get(0).offset());
        Replay.assertFrom(copy, own.get(0).offset(), own, READ_COMMITTED);
        copy.delete();
        Await.until(
                "the clone's own segments to be deleted",
                () -> clone.archive().objects("payments", ".log").isEmpty());
        assertEquals(before, objectsOf("payments"));
        Replay.assertFrom(topic, 0, written.committed(), READ_COMMITTED);
    }

    @Test
    @Order(2)
    void aRunningOwnerAMissingKeyAndAClientsTopicStopTheRestore() throws Exception {
        Topic topic = Topic.create(source.broker(), "secret", Map.of());
        List<Entry> records = Workload.produce(topic, 1500);
        topic.offload();
        String takeOver = source.archive().failure(restore(clone, "secret"));
        assertTrue(takeOver.contains("is still running") && takeOver.contains("--from"), takeOver);

        String noKey = clone.archive().failure(restore(clone, "secret", from));
        assertTrue(noKey.contains("`main`"), noKey);
        clone.sidecar().reconfigure(key);
        List<String> plan = List.of(
                "restore-cluster", "secret", from, "--brokers", clone.broker().bootstrap());
        Await.until(
                "the sidecar to report its key",
                () -> clone.archive().attempt(plan).exitCode() == 0);

        // A client creates the topic after the broker has written its directory, and before the command has resumed.
        Store store = Store.of("directory", clone.dir());
        clone.archive()
                .killWhen(
                        () -> store.keys("control/changes/").stream().anyMatch(name -> name.contains("restore-")),
                        restore(clone, "secret", from));
        assertTrue(clone.archive().hasProblem("a restore is unfinished"));
        Topic copy = topic.on(clone.broker());
        Await.until("the directory", () -> Files.exists(copy.dir()));
        clone.broker()
                .admin()
                .createTopics(List.of(new NewTopic("secret", 1, (short) 1)))
                .all()
                .get();
        String conflict = clone.archive().failure(restore(clone, "secret", from));
        assertTrue(conflict.contains("a client has created the topic") && conflict.contains("--abandon"), conflict);
        copy.delete();
        clone.archive().run(restore(clone, "--abandon"));
        clone.archive().run(restore(clone, "secret", from));
        Replay.assertAllRecords(copy, records);
    }

    @Test
    @Order(3)
    void aClonesLogStartFollowsTheDeletionsInItsSource() throws Exception {
        Topic topic = Topic.create(source.broker(), "shrinking", Map.of());
        List<Entry> records = Workload.produce(topic, 3000);
        topic.offload();
        clone.archive().run(restore(clone, "shrinking", from));
        Topic copy = topic.on(clone.broker());
        long second = source.archive().segments("shrinking").get(1).startOffset();

        String oldest = source.archive().objects("shrinking", ".live").get(0);
        Files.delete(source.dir().resolve("store").resolve(oldest));
        String lost = clone.archive().failure("cat", "shrinking");
        assertTrue(lost.contains("has lost the segment from offset 0"), lost);
        source.archive().run("verify", "shrinking", "--repair");
        clone.archive().assertCat(records, "shrinking");

        topic.deleteRecordsBefore(second);
        Await.until(
                "Kafka to delete the first segment",
                () -> source.archive().objects("shrinking", ".log").stream()
                        .noneMatch(name -> name.contains("/%020d".formatted(0))));
        assertEquals(second, firstOffsetRead(copy));
        Replay.assertFrom(copy, second, records.subList((int) second, records.size()), Map.of());

        List<Entry> own = Workload.produce(copy, 10);
        topic.delete();
        Await.until(
                "Kafka to delete every segment",
                () -> source.archive().objects("shrinking", ".log").isEmpty());
        // The sidecar would go on serving the segments that it has cached.
        clone.sidecar().kill();
        clone.startSidecar();
        Await.until(
                "the clone to start at its own records",
                () -> firstOffsetRead(copy) == own.get(0).offset());
        Replay.assertFrom(copy, own.get(0).offset(), own, Map.of());
    }

    /** Returns the first offset that a new consumer with {@code auto.offset.reset=earliest} gets. */
    private static long firstOffsetRead(Topic topic) throws Exception {
        Map<String, Object> settings =
                Map.of("bootstrap.servers", topic.broker().bootstrap(), "auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.assign(List.of(topic.partition()));
            List<Long> offsets = new ArrayList<>();
            Await.until("a record of " + topic.name(), () -> {
                consumer.poll(Duration.ofMillis(100)).forEach(record -> offsets.add(record.offset()));
                return !offsets.isEmpty();
            });
            return offsets.get(0);
        }
    }

    @Test
    @Order(4)
    void aDeletedTopicComesBackAtAnEarlierTimeAndItsMirrorGoesOn() throws Exception {
        Topic topic = Topic.create(source.broker(), "orders", Map.of("retention.ms", "604800000"));
        Archive archive = source.archive();
        // The backup keeps its own copy of tiered records only under a policy that outlasts Kafka's retention.
        archive.configure(key + rule("orders", "retention = '30d'"));
        Catalog catalog = Catalog.sqlite(dir, dir.resolve("warehouse"));
        List<String> mirror = catalog.command("mirror", "orders", "--format=json", "--once");
        List<Entry> kept = new ArrayList<>(Workload.produce(topic, OrderGenerator.ofYesterday(), 50));
        List<JsonObject> rows = new ArrayList<>(RowFormat.JSON.of(topic, kept));
        archive.run(backUpOnce("orders"));
        Instant until = Instant.now();
        rows.addAll(RowFormat.JSON.of(topic, Workload.produce(topic, OrderGenerator.ofYesterday(), 30)));
        archive.run(backUpOnce("orders"));
        assertEquals(0, archive.attempt(mirror).exitCode());
        topic.offload();
        topic.delete();
        Await.until(
                "Kafka to delete the tiered segments",
                () -> archive.objects("orders", ".live").stream().noneMatch(name -> name.contains("-p-")));

        archive.run(restore(source, "orders", "--until=" + until));
        List<Entry> reusing = new ArrayList<>(Workload.produce(topic, OrderGenerator.ofYesterday(), 20));
        assertEquals(50, reusing.get(0).offset());
        // No checkpoint has the restored topic, so a second restore must find it by its tiered segments.
        Topic.offloadExistingRecords(List.of(topic));
        String[] plan = {
            "restore-cluster",
            "orders",
            from,
            "--json",
            "--brokers",
            clone.broker().bootstrap()
        };
        assertTrue(clone.archive().text(plan).contains("\"end_offset\":70"));
        // A checkpoint now has that topic, and the archive lacks its last records.
        reusing.addAll(Workload.produce(topic, OrderGenerator.ofYesterday(), 20));
        archive.run(backUpOnce("secret"));
        String refusal = clone.archive().failure(plan);
        assertTrue(refusal.contains("For the earlier topic, pass --until"), refusal);

        kept.addAll(reusing);
        rows.addAll(RowFormat.JSON.of(topic, reusing));
        Replay.assertAllRecords(topic, kept);
        archive.run(backUpOnce("orders"));
        archive.assertCat(kept, "orders");
        Archive.Outcome outcome = archive.attempt(mirror);
        assertEquals(0, outcome.exitCode(), outcome.errors());
        assertTrue(outcome.errors().contains("keeps its rows for offsets 50 to 79"), outcome.errors());
        try (var python = new PyIceberg(dir.resolve("pyiceberg.log"))) {
            assertEquals(rows.size(), python.table(catalog, "kafka.orders").count());
        }
    }

    @Test
    @Order(5)
    void kafkasOwnMetadataManagerDownloadsTheHistory() throws Exception {
        Topic topic = Topic.create(source.broker(), "history", Map.of());
        List<Entry> records = new ArrayList<>(Workload.produce(topic, OrderGenerator.ofYesterday(), 3000));
        Topic.offloadExistingRecords(List.of(topic));
        records.addAll(Workload.produce(topic, OrderGenerator.ofYesterday(), 20));
        source.archive().run(backUpOnce("history"));
        assertTrue(withoutPlugin.get().contains("has no coldlog plugin"), withoutPlugin.get());

        clone.broker().restart(Broker.coldlogSettings("unix:" + clone.socket()));
        clone.startSidecar();
        String report = clone.archive().text(restore(clone, "history", from));
        assertTrue(report.contains("downloaded and not attached"), report);
        assertFalse(report.contains("kafka-configs.sh"), report);
        Topic copy = topic.on(clone.broker());
        Replay.assertAllRecords(copy, records);
        copy.offload();
        Replay.assertAllRecords(copy, records);
    }

    @Test
    @Order(6)
    void thePlanFindsAGapAndLeavesRetentionOffForExpiredRecords() throws Exception {
        var settings = Map.of("remote.storage.enable", "false", "retention.ms", "3600000");
        Topic topic = Topic.create(source.broker(), "gapped", settings);
        // With this, the backup keeps yesterday's records. Kafka keeps them for the newer ones in their segment.
        source.archive().configure(key + rule("gapped", "retention = '30d'"));
        List<Entry> records = new ArrayList<>();
        for (int round = 0; round < 4; round++) {
            long timestamp = System.currentTimeMillis() - (round == 2 ? 86_400_000 : 0);
            records.addAll(Workload.produce(
                    topic, (number, offset) -> Entry.of(offset, timestamp, null, new byte[] {1}, List.of()), 10));
            source.archive().run(backUpOnce("gapped"));
        }
        var gapped = Map.of(topic.partition(), new OffsetAndMetadata(5));
        source.broker().admin().alterConsumerGroupOffsets("slow", gapped).all().get();
        var quota = new ClientQuotaAlteration(
                new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, "slow")),
                List.of(new ClientQuotaAlteration.Op("consumer_byte_rate", 1e6)));
        source.broker().admin().alterClientQuotas(List.of(quota)).all().get();
        Await.until("the quota", () -> hasQuotas(source));
        source.archive().run(backUpOnce("gapped"));
        List<String> entries = source.archive().objects("gapped", ".live");
        Files.delete(source.dir().resolve("store").resolve(entries.get(1)));

        String refusal = clone.archive().failure(restore(clone, "gapped", from));
        assertTrue(refusal.contains("offsets 10 to 19 of gapped-0 are not archived"), refusal);
        String report = clone.archive().text(restore(clone, "gapped", from, "--skip-gaps"));
        assertTrue(report.contains("Offsets 0 to 19 of gapped-0 are not restored"), report);
        assertTrue(report.contains("--topic gapped --add-config retention.ms=3600000"), report);
        assertTrue(report.contains("ACLs and quotas are not restored") && !hasQuotas(clone), report);
        Topic copy = topic.on(clone.broker());
        assertEquals(20, copy.offset(OffsetSpec.earliest()));
        var group = clone.broker().admin().listConsumerGroupOffsets("slow").partitionsToOffsetAndMetadata();
        assertEquals(20, group.get().get(topic.partition()).offset());
        Replay.assertFrom(copy, 20, records.subList(20, 40), Map.of());
    }

    private static boolean hasQuotas(SingleBrokerStack stack) throws Exception {
        var quotas = stack.broker().admin().describeClientQuotas(ClientQuotaFilter.all());
        return !quotas.entities().get().isEmpty();
    }

    private static String[] backUpOnce(String topic) {
        return new String[] {
            "backup", topic, "--once", "--brokers", source.broker().bootstrap()
        };
    }

    private static String[] restore(SingleBrokerStack target, String... args) {
        var command = Stream.of(
                "restore-cluster", "--yes", "--brokers", target.broker().bootstrap());
        return Stream.concat(command, Stream.of(args)).toArray(String[]::new);
    }

    private static Set<String> objectsOf(String topic) throws Exception {
        return Set.copyOf(source.archive().objects(topic, ""));
    }
}
