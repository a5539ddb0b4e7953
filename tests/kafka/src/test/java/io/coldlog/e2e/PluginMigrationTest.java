package io.coldlog.e2e;

import static io.coldlog.e2e.TransactionsTest.READ_COMMITTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/**
 * Tests migration from another plugin: a broker that tiered with Kafka's {@code LocalTieredStorage} restarts with
 * coldlog.
 */
class PluginMigrationTest {
    private static final String PREVIOUS = "org.apache.kafka.server.log.remote.storage.LocalTieredStorage";

    @TempDir
    Path oldStore;

    @Test
    void topicsAreReadAndDeletedAcrossBothPlugins() throws Exception {
        String jar = Project.localTieredStorageJar().toString();
        try (SingleBrokerStack stack =
                new SingleBrokerStack(Project.kafkaVersion() + "-" + SharedStack.STORE_KIND + "-migration")) {
            stack.start(
                    Project.kafkaVersion(),
                    SharedStack.STORE_KIND,
                    Map.of(
                            "remote.log.storage.manager.class.name", PREVIOUS,
                            "remote.log.storage.manager.class.path", jar,
                            "rsm.config.dir", oldStore.toString()));
            Broker broker = stack.broker();
            Topic expiring = Topic.create(broker, "expiring", Map.of());
            Topic deleted = Topic.create(broker, "deleted", Map.of());
            Transactions before = Transactions.write(expiring);
            Workload.produce(deleted, 2_000);
            expiring.offload();
            deleted.offload();
            List<Path> oldFiles = Dirs.files(oldStore);

            Map<String, String> settings = new HashMap<>(Broker.coldlogSettings("unix:" + stack.socket()));
            settings.put("rsm.config.previous.class.name", PREVIOUS);
            settings.put("rsm.config.previous.class.path", jar);
            settings.put("rsm.config.previous.dir", oldStore.toString());
            broker.restart(settings);
            Transactions after = Transactions.write(expiring);
            Workload.produce(deleted, 2_000);
            expiring.offload();
            deleted.offload();

            assertEquals(oldFiles, Dirs.files(oldStore));
            stack.archive().assertCat(after.committed(), expiring.name());
            Replay.assertFrom(expiring, 0, join(before.committed(), after.committed()), READ_COMMITTED);
            Replay.assertAllRecords(expiring, join(before.all(), after.all()));

            assertDeletedFromBothStores(stack.archive(), expiring, () -> expiring.set("retention.ms", "1"));
            // This topic was never read, so the plugin does not yet know which store holds its segments.
            assertDeletedFromBothStores(stack.archive(), deleted, deleted::delete);
            assertEquals(List.of(), BrokerTest.failedCalls(broker, 0));
        }
    }

    private interface Removal {
        void start() throws Exception;
    }

    private void assertDeletedFromBothStores(Archive archive, Topic topic, Removal removal) throws Exception {
        int coldlogSegments = archive.segments(topic.name()).size();
        assertFalse(isGoneFromOldStore(topic));
        removal.start();
        Await.until(topic.name() + " to leave the old store", () -> isGoneFromOldStore(topic));
        for (String suffix : List.of(".log", ".meta", ".live")) {
            Await.until(
                    topic.name() + " to leave the archive",
                    () -> archive.objects(topic.name(), suffix).isEmpty());
        }
        assertEquals(coldlogSegments, archive.objects(topic.name(), ".gone").size(), "tombstones");
    }

    private boolean isGoneFromOldStore(Topic topic) {
        return Dirs.files(oldStore).stream()
                .noneMatch(file -> file.toString().contains(topic.partition().toString()));
    }

    private static List<Entry> join(List<Entry> first, List<Entry> second) {
        return Stream.concat(first.stream(), second.stream()).toList();
    }
}
