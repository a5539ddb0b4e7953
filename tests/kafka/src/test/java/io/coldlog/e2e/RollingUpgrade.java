package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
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
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/**
 * Tests a rolling upgrade of two brokers and their sidecars from the last release, on one archive.
 *
 * <p>Broker 1's sidecar is upgraded before its plugin jar, and broker 2's jar before its sidecar, so every combination
 * of versions runs. {@code make test-full} runs it.
 */
class RollingUpgrade {
    private static final Map<String, String> SHORT_INTERVALS =
            Map.of("log.flush.start.offset.checkpoint.interval.ms", "1000");

    @TempDir
    Path dir;

    private final List<Entry> records = new ArrayList<>();
    private Cluster cluster;
    private Archive released;
    private Archive current;
    private Topic topic;
    private int deletedTopics;

    @ParameterizedTest
    @EnumSource
    @Timeout(900)
    void releasedAndNewProcessesShareAnArchive(MetadataManager manager) throws Exception {
        Store store = Store.of("s3", dir);
        try (Cluster started = new Cluster("upgrade-" + manager, store, 2, SHORT_INTERVALS, Project.releasedBinary())) {
            cluster = started;
            for (int number : List.of(1, 2)) {
                cluster.add(manager, store).configure(withReleasedJar(cluster.settings(number, manager)));
            }
            cluster.start();
            released = cluster.archive();
            // Initialise with the released binary, since an upgrade never runs the new `coldlog init`.
            current = new Archive(store, dir, Project.releasedBinary());
            current.useBinary(Project.binary());
            topic = Topic.create(cluster.broker(1), "orders", Map.of(), 2);
            checkEachBroker();

            upgradeSidecar(1);
            checkEachBroker();
            cluster.broker(2).restart(cluster.settings(2, manager));
            checkEachBroker();
            cluster.broker(1).restart(cluster.settings(1, manager));
            checkEachBroker();
            upgradeSidecar(2);
            checkEachBroker();

            // The archive now records log start offsets, which the released sidecars never wrote.
            topic.deleteRecordsBefore(5);
            current.awaitCat(records.subList(5, records.size()), topic.name());
            current.run("gc", "--grace", "0s", "--apply");
            current.run("verify", "--deep");
            Replay.assertFrom(topic, 5, records.subList(5, records.size()), Map.of());
        }
    }

    private static Map<String, String> withReleasedJar(Map<String, String> settings) {
        Map<String, String> changed = new HashMap<>(settings);
        changed.replaceAll((key, value) ->
                key.endsWith(".class.path") ? Project.releasedPluginJar().toString() : value);
        return changed;
    }

    private void upgradeSidecar(int number) throws Exception {
        cluster.sidecar(number).useBinary(Project.binary());
        cluster.startSidecar(number);
    }

    /** Makes each broker lead, tier, serve every tiered record and delete a topic. Then reads with both binaries. */
    private void checkEachBroker() throws Exception {
        for (Broker broker : cluster.brokers()) {
            Topic led = topic.on(broker);
            led.reassign(broker.id(), 3 - broker.id());
            records.addAll(Workload.produce(led, 1_200));
            led.offload();
            Replay.assertAllRecords(led, records);

            Topic deleted = Topic.create(broker, "deleted" + ++deletedTopics, Map.of());
            Workload.produce(deleted, 10);
            deleted.offload();
            assertEquals(1, current.segments(deleted.name()).size());
            deleted.delete();
            Await.until(
                    deleted.name() + " to go",
                    () -> current.objects(deleted.name(), ".log").isEmpty());
        }
        for (Archive archive : List.of(released, current)) {
            archive.assertCat(records, topic.name());
            archive.run("verify", topic.name(), "--deep");
        }
    }
}
