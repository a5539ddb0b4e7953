package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Cluster.MetadataManager;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.Project;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.ElectionType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;
import org.junit.jupiter.api.io.TempDir;

/** Tests a mirror that reads from brokers, through a clean leader election and an unclean one. */
@EnabledIfSystemProperty(named = "harness.store", matches = "s3", disabledReason = "once for each Kafka is enough")
class MirrorElectionTest {
    @TempDir
    Path dir;

    private final List<JsonObject> expected = new ArrayList<>();

    @Test
    void theMirrorStopsAtReplacedRecordsAndThenReadsTheirReplacements() throws Exception {
        Store store = Store.of("directory", dir);
        try (Cluster cluster = new Cluster(Project.kafkaVersion() + "-mirror-election", store, 1)) {
            cluster.add(MetadataManager.COLDLOG, store);
            cluster.add(MetadataManager.COLDLOG, store);
            cluster.start();
            Topic survivor = Topic.create(cluster.broker(2), "orders", Map.of(), 1);
            Topic loser = survivor.on(cluster.broker(1));
            produce(survivor, 60);
            cluster.archive().run(once(survivor));

            loser.reassign(1, 2);
            produce(loser, 40);
            survivor.broker().stop();
            produce(loser, 50);
            cluster.archive().run(once(loser));
            loser.offload();
            loser.broker().stop();

            // With no sidecar, the election is never recorded in the archive, which still serves the lost records.
            cluster.sidecar(2).kill();
            cluster.sidecar(1).kill();
            survivor.broker().start();
            survivor.elect(ElectionType.UNCLEAN, 2);
            for (int count : List.of(20, 60)) {
                produce(survivor, count);
                String errors = cluster.archive().failure(once(survivor));
                assertTrue(errors.contains("replaced offsets 100 to 149"), errors);
            }

            cluster.archive().run(once(survivor, "--accept-divergence"));
            produce(survivor, 10);
            cluster.archive().run(once(survivor));
            try (var python = new PyIceberg(dir.resolve("pyiceberg.log"))) {
                List<JsonObject> rows = python.table(catalog(), "kafka.orders").rows();
                assertEquals(240, rows.size());
                RowFormat.assertSame(byTime(expected), byTime(rows));
            }
        }
    }

    private void produce(Topic topic, int count) throws Exception {
        expected.addAll(RowFormat.JSON.of(topic, Workload.produce(topic, OrderGenerator.ofYesterday(), count)));
    }

    /** Sorts rows by timestamp, so that the two rows that share a replaced offset have a fixed order. */
    private static List<JsonObject> byTime(List<JsonObject> rows) {
        Comparator<JsonObject> order =
                Comparator.comparing(row -> row.get("kafka_timestamp").getAsString());
        return rows.stream().sorted(order).toList();
    }

    private Catalog catalog() {
        return Catalog.sqlite(dir, dir.resolve("warehouse"));
    }

    private String[] once(Topic topic, String... flags) {
        List<String> command = catalog().command("mirror", topic.name(), "--format=json", "--once");
        command.addAll(List.of("--brokers", topic.broker().bootstrap()));
        command.addAll(List.of(flags));
        return command.toArray(String[]::new);
    }
}
