package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Backup;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Ports;
import io.coldlog.harness.Replay;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Random;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.api.io.TempDir;

/** Tests {@code coldlog backup} on topics that Kafka does not tier. Each test has an archive that no sidecar uses. */
@ExtendWith(SharedStack.class)
class BackupTest {
    private static final Map<String, String> UNTIERED = Map.of("remote.storage.enable", "false");

    @TempDir
    Path dir;

    private Broker broker;
    private Path log;
    private Store store;
    private Archive archive;

    @BeforeEach
    void createArchive(SingleBrokerStack stack) throws Exception {
        broker = stack.broker();
        log = stack.logs().resolve("backup.log");
        store = Store.of("directory", dir);
        archive = new Archive(store, dir);
    }

    @Test
    void readersSeeTheEncryptedTailThroughAKillASecondProcessAndAFold() throws Exception {
        Topic topic = Topic.create(broker, "backup-tail", UNTIERED);
        archive.init(Archive.newKey(dir, "main")
                + Archive.newKey(dir, "next")
                + CustomConfigTest.rule(topic.name(), "encryption_key = 'main'"));
        List<Entry> records = new ArrayList<>(Transactions.write(topic).committed());
        String http = Ports.reserve();
        try (Backup first = follow(topic, "--name=twin", "--http", http);
                Endpoint endpoint = new Endpoint(archive, dir.resolve("endpoint"), log).start("--allow-anonymous")) {
            first.awaitCaughtUp();
            archive.assertCat(records, topic.name());
            assertEquals(
                    List.of(),
                    store.keys("data/").stream()
                            .filter(key -> key.endsWith(".log"))
                            .toList());
            assertNothingIsPlaintext(records.get(0));
            String rekey = archive.failure("rekey", topic.name(), "--to", "next");
            assertTrue(rekey.contains("still in the backup's bundles"), rekey);
            String metrics = Backup.metrics(http);
            for (String name : List.of("lag_offsets", "lag_seconds", "failing_partitions", "missed_offsets_total")) {
                assertTrue(metrics.contains("coldlog_backup_" + name + "{topic=\"backup-tail\"} 0"), metrics);
            }
            archive.run("verify", "--deep");
            JsonObject status = archive.status().getAsJsonArray("topics").get(0).getAsJsonObject();
            assertEquals("backed-up", status.get("state").getAsString());
            assertEquals(
                    archive.segments(topic.name()).stream()
                            .mapToLong(Archive.Segment::storedSize)
                            .sum(),
                    status.getAsJsonObject("figures").get("archived_bytes").getAsLong());

            var viaEndpoint = Map.of("bootstrap.servers", endpoint.address(), "isolation.level", "read_committed");
            try (var waiting = Replay.consumer(topic, 0, viaEndpoint);
                    Backup second = follow(topic, "--name=twin", "--fold-interval=2s")) {
                List<Entry> read = new ArrayList<>();
                for (int round = 0; round < 3; round++) {
                    records.addAll(Workload.produce(topic, 100));
                    second.await("the endpoint to serve new records", () -> {
                        waiting.poll(Duration.ofMillis(200)).forEach(record -> read.add(Entry.of(record)));
                        return read.size() >= records.size();
                    });
                    first.kill();
                }
                assertEquals(records, read);
                second.await(
                        "every bundle to be folded",
                        () -> store.keys("backup/bundles/").size() == 1);
            }
            Replay.assertFrom(topic, 0, records, viaEndpoint);
        }
        archive.run("rekey", topic.name(), "--to", "next");
        archive.assertCat(records, topic.name());
        assertNothingIsPlaintext(records.get(0));
        archive.run("verify", "--deep");
    }

    @Test
    void aBacklogThatIsLargerThanOneDownloadIsFoldedWhole() throws Exception {
        Topic topic = Topic.create(
                broker, "backup-backlog", Map.of("remote.storage.enable", "false", "segment.bytes", "67108864"));
        List<Entry> records = Workload.produce(topic, BackupTest::large, 300);
        archive.run(once(topic));
        assertEquals(1, store.keys("backup/bundles/").size());
        assertTrue(archive.segments(topic.name()).get(0).size() > 16 << 20);
        archive.assertCat(records, topic.name());
    }

    private static Entry large(long number, long offset) {
        byte[] value = new byte[60_000];
        new Random(number).nextBytes(value);
        return Entry.of(offset, 1_700_000_000_000L, null, value, List.of());
    }

    @Test
    void damageIsReportedAndStopsNeitherCheckpointsNorFolds() throws Exception {
        Topic topic = Topic.create(broker, "backup-damaged", UNTIERED);
        List<Entry> records = Workload.produce(topic, 10);
        Path root = dir.resolve("store/backup");
        Path manifest = Files.createDirectories(root.resolve("bundles")).resolve("1700000000000-0123456789abcdef");
        Files.writeString(manifest, "damaged");
        Files.writeString(Files.createDirectories(root.resolve("checkpoints")).resolve(manifest.getFileName()), "bad");
        assertTrue(archive.failure(once(topic)).contains("delete that object"));
        assertEquals(2, store.keys("backup/checkpoints/").size());
        assertEquals(1, archive.objects(topic.name(), ".log").size());
        assertTrue(archive.failure("verify").contains(manifest.getFileName().toString()));
        Files.delete(manifest);
        archive.run("verify");
        archive.assertCat(records, topic.name());
    }

    @Test
    void twoProcessesShareThePartitionsAndOneTakesAllAfterTheOtherStops() throws Exception {
        List<Topic> partitions = new ArrayList<>(List.of(Topic.create(broker, "backup-shared", UNTIERED)));
        while (partitions.size() < 8) {
            partitions.add(partitions.get(partitions.size() - 1).expand(broker));
        }
        try (Backup staying = follow(partitions.get(0), "--name=staying");
                Backup leaving = follow(partitions.get(0), "--name=leaving")) {
            staying.await("each process to have a part", () -> {
                List<Integer> counts = archive.status().getAsJsonArray("backups").asList().stream()
                        .map(backup ->
                                backup.getAsJsonObject().get("partitions").getAsInt())
                        .toList();
                return counts.size() == 2 && counts.get(0) + counts.get(1) == 8 && !counts.contains(0);
            });
            leaving.process().destroy();
            for (Topic partition : partitions) {
                Workload.produce(partition, 5);
            }
            staying.await(
                    "every record",
                    () -> archive.attempt(List.of("cat", "backup-shared"))
                                    .output()
                                    .lines()
                                    .count()
                            == 40);
            assertTrue(archive.hasProblem("backup leaving is stopped"));
            archive.run("forget", "leaving");
            assertFalse(archive.hasProblem("leaving"));
        }
    }

    @Test
    void missedOffsetsAreReportedAndTheTopicsRetentionAppliesAfterItsDeletion() throws Exception {
        Topic topic = Topic.create(broker, "backup-missed", UNTIERED);
        List<Entry> records = new ArrayList<>(Workload.produce(topic, 10));
        archive.run(once(topic));
        List<Entry> later = Workload.produce(topic, 20);
        topic.deleteRecordsBefore(15);
        String errors = archive.failure(once(topic));
        assertTrue(errors.contains("Kafka deleted 5 offsets of backup-missed-0"), errors);
        assertTrue(archive.failure("cat", topic.name()).contains("offsets 10 to 14 are not archived"));
        archive.assertCat(later.subList(5, 20), topic.name(), "--from", "15");

        Topic expiring = Topic.create(broker, "backup-expiring", UNTIERED);
        Workload.produce(expiring, 10);
        archive.run(once(expiring));
        topic.delete();
        // The generated records are older than this.
        expiring.set("retention.ms", "1");
        Await.until("the backup's copies to expire", () -> {
            archive.run("backup", "backup-*", "--brokers", broker.bootstrap(), "--once");
            return archive.objects(expiring.name(), ".log").isEmpty();
        });
        archive.assertCat(records, topic.name(), "--to", "10");
    }

    @Test
    @Tag("long")
    void aTopicWhoseStoreIsDownDelaysNoOtherAndCatchesUp() throws Exception {
        Topic cold = Topic.create(broker, "backup-isolated-cold", UNTIERED);
        Topic other = Topic.create(broker, "backup-isolated-other", UNTIERED);
        Path mount = dir.resolve("cold");
        archive.init(
                "[stores.cold]\nurl = '%s'\n".formatted(mount) + CustomConfigTest.rule(cold.name(), "store = 'cold'"));
        List<Entry> delayed = Workload.produce(cold, 10);
        List<Entry> records = Workload.produce(other, 10);
        Path unmounted = Files.move(mount, dir.resolve("unmounted"));
        try (Backup backup = new Backup(archive, broker.bootstrap(), dir, log, "backup-isolated-*")) {
            backup.await("the failure to be reported", () -> archive.hasProblem("the backup of " + cold.name()));
            archive.assertCat(records, other.name());
            Files.move(unmounted, mount);
            backup.awaitCaughtUp();
            archive.assertCat(delayed, cold.name());
        }
    }

    @Test
    @Tag("long")
    void aBackupLeavesALogVersionThatAnotherWriterHasReplaced() throws Exception {
        Topic topic = Topic.create(
                broker, "backup-replaced", Map.of("remote.storage.enable", "false", "cleanup.policy", "compact"));
        List<Entry> records = new ArrayList<>(Workload.produce(topic, BackupTest::withOwnKey, 10));
        try (Backup backup = follow(topic)) {
            backup.awaitCaughtUp();
            // This is all that remains of a writer that switched readers to its own version, and then lost its copies.
            String marker = archive.objects(topic.name(), "").stream()
                    .filter(key -> key.contains("/since-"))
                    .findFirst()
                    .orElseThrow();
            String version = "version-%010d-%08x-%020d-%020d".formatted(1, 1, 0, 0);
            Files.createFile(dir.resolve("store").resolve(marker).resolveSibling(version));
            records.addAll(Workload.produce(topic, BackupTest::withOwnKey, 10));
            backup.await(
                    "every record to be readable",
                    () -> archive.attempt(List.of("cat", topic.name()))
                                    .output()
                                    .lines()
                                    .count()
                            == records.size());
            archive.assertCat(records, topic.name());
        }
    }

    private static Entry withOwnKey(long number, long offset) {
        byte[] key = Long.toString(number).getBytes(ISO_8859_1);
        return Entry.of(offset, 1_700_000_000_000L, key, key, List.of());
    }

    @Test
    void mistakesAreNamed() throws Exception {
        assertTrue(archive.failure(2, "backup", "--once").contains("pass --brokers"));
        String unknown = archive.failure("backup", "no-such-topic", "--brokers", broker.bootstrap(), "--once");
        assertTrue(unknown.contains("no topic matches no-such-topic"), unknown);
        archive.run("init", "--take-over", "--cluster-id", "AAAAAAAAAAAAAAAAAAAAAQ");
        String foreign = archive.failure(2, "backup", "--brokers", broker.bootstrap(), "--once");
        assertTrue(foreign.contains("AAAAAAAAAAAAAAAAAAAAAQ has taken the archive over"), foreign);
        assertEquals(List.of(), store.keys("backup/"));
    }

    private Backup follow(Topic topic, String... options) throws Exception {
        List<String> args = new ArrayList<>(List.of(options));
        args.add(topic.name());
        return new Backup(archive, broker.bootstrap(), dir, log, args.toArray(String[]::new));
    }

    private String[] once(Topic topic) {
        return new String[] {"backup", topic.name(), "--brokers", broker.bootstrap(), "--once"};
    }

    private void assertNothingIsPlaintext(Entry record) throws Exception {
        String value = new String(record.valueBytes(), ISO_8859_1);
        for (Path file : Dirs.files(dir.resolve("store"))) {
            if (file.toString().contains("/data/")) {
                assertFalse(Files.readString(file, ISO_8859_1).contains(value), file.toString());
            }
        }
    }
}
