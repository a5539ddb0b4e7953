package io.coldlog.e2e;

import static java.util.stream.Collectors.toSet;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Archive.RewriteCounts;
import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.net.URI;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.UUID;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;

/** Tests one broker that tiers to MinIO, which is the default store, and to Azurite and HDFS. */
@EnabledIfSystemProperty(named = "harness.store", matches = "s3", disabledReason = "needs the servers")
@Tag("long")
class EveryStoreTest extends CustomConfigTest {
    /**
     * A prefix for the whole run. The tests share an archive, in which a store's name must always mean one location.
     */
    private static final UUID RUN = UUID.randomUUID();

    private final String hdfs = store("hdfs", Project.requireEnv("COLDLOG_TEST_HDFS_URL"));

    @Test
    void threeTopicsGoToThreeStoresUnderThreePolicies() throws Exception {
        String stores =
                SMALL_CACHE + hdfs + store("azure", "az://" + Project.requireEnv("COLDLOG_TEST_AZURE_CONTAINER"));
        restartWith(stores
                + newKey("payments")
                + rule("to-azure", "store = 'azure'", "compression = 'zstd'")
                + rule("to-hdfs", "store = 'hdfs'", "compression = 'zstd'", "encryption_key = 'payments'"));
        Map<String, Topic> topics = new HashMap<>();
        Map<Topic, List<Entry>> records = new HashMap<>();
        for (String store : List.of("default", "azure", "hdfs")) {
            Topic topic = Topic.create(broker, "to-" + store, Map.of("remote.storage.enable", "false"));
            topics.put(store, topic);
            records.put(topic, Workload.produce(topic, RECORDS));
        }
        // Each topic has a backlog, so their uploads overlap.
        for (Topic topic : topics.values()) {
            topic.set("remote.storage.enable", "true");
        }

        for (String store : topics.keySet()) {
            Topic topic = topics.get(store);
            topic.offload();
            boolean isPlain = store.equals("default");
            List<Segment> segments = archive.segments(topic.name());
            assertEquals(Set.of(store), storesOf(topic));
            assertEquals(
                    isPlain ? segments.size() : 0,
                    archive.objects(topic.name(), ".log").size());
            for (Segment segment : segments) {
                double ratio = (double) segment.storedSize() / segment.size();
                assertTrue(isPlain ? ratio == 1 : ratio < 0.8, segment::toString);
            }
            Replay.assertAllRecords(topic, records.get(topic));
        }

        // With no rule and no key configured, every topic except the encrypted one is still readable.
        archive.configure(stores);
        archive.assertCat(records.get(topics.get("azure")), "to-azure");
        String error = archive.failure("cat", "to-hdfs");
        assertTrue(error.contains("payments"), error);
    }

    @Test
    void aConsumerMissesNothingOfAMoveThatIsKilledHalfway() throws Exception {
        Topic topic = topic("moved");
        Store minio = Store.of("s3", dir);
        String target = "[stores.minio]\n" + minio.config() + "\n";
        restartWith(SMALL_CACHE + hdfs + target + rule(topic.name(), "store = 'hdfs'"));
        // Half of the segments must be more than the 16 that move at once, so that some have finished at the kill.
        List<Entry> records = Workload.produce(topic, 40_000);
        topic.offload();
        List<Segment> segments = archive.segments(topic.name());
        assertEquals(Set.of("hdfs"), storesOf(topic));

        URI endpoint = URI.create(Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT"));
        long half = segments.stream().mapToLong(Segment::storedSize).sum() / 2;
        try (var consumer = new BackgroundReplays(topic, records);
                var proxy = new FaultProxy(endpoint, half)) {
            Archive operator = archive.onAnotherMachine(dir.resolve("operator"));
            operator.configure(hdfs + target.replace(endpoint.toString(), proxy.endpoint()));
            consumer.awaitAnother();
            operator.killWhen(proxy::isByteLimitReached, "move", topic.name(), "--to", "minio");
            assertEquals(Set.of("hdfs", "minio"), storesOf(topic));
            consumer.awaitAnother();

            RewriteCounts rest = archive.rewrite("move", topic.name(), "minio");
            assertTrue(rest.changed() > 0 && rest.skipped() > 0, rest::toString);
            assertEquals(segments.size(), rest.changed() + rest.skipped());
            consumer.awaitAnother();
        }

        assertEquals(Set.of("minio"), storesOf(topic));
        assertEquals(segments.size(), archive.objects(topic.name(), ".live").size());
        assertEquals(
                segments.size(),
                minio.keys("data/").stream().filter(key -> key.endsWith(".log")).count());
        restartWith(SMALL_CACHE + target);
        Replay.assertAllRecords(topic, records);
    }

    private Set<String> storesOf(Topic topic) throws Exception {
        return archive.segments(topic.name()).stream().map(Segment::store).collect(toSet());
    }

    private static String store(String name, String server) {
        return "[stores.%s]\nurl = '%s/kafka-%s'\n".formatted(name, server.replaceAll("/$", ""), RUN);
    }
}
