package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Sidecar;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.net.URI;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests pausing, rate limits, flushes and a store outage, on a real broker whose sidecar has default settings. */
class OperationsTest {
    @TempDir
    static Path dir;

    private static FaultProxy proxy;
    private static Archive archive;
    private static Sidecar sidecar;
    private static Broker broker;
    private static String address;

    @BeforeAll
    static void start() throws Exception {
        Path logs = Project.logs("operations");
        proxy = new FaultProxy(URI.create(Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT")), Long.MAX_VALUE);
        archive = new Archive(Store.of("s3", dir).via(proxy.endpoint()), dir);
        address = "unix:" + dir.resolve("coldlog.sock");
        sidecar = new Sidecar(archive, dir.resolve("sidecar"), logs.resolve("sidecar.log"));
        Map<String, String> settings = Broker.settingsWithMetadataManager(address);
        broker = new Broker(Project.kafkaVersion(), dir.resolve("broker"), logs.resolve("broker.log"), settings);
        sidecar.start(address, broker.logDirs());
        broker.start();
    }

    @AfterAll
    static void stop() throws Exception {
        broker.close();
        sidecar.close();
        proxy.close();
    }

    @Test
    void aPausedBrokerKeepsItsSegmentsAndCatchesUp() throws Exception {
        Topic topic = Topic.create(broker, "paused", Map.of());
        List<Entry> records = new ArrayList<>(Workload.produce(topic, 2_000));
        topic.offload();
        runControlCommand("pause", topic.name(), "--comment", "a test");

        int mark = broker.logMark();
        records.addAll(Workload.produce(topic, 2_000));
        broker.awaitLog(mark, "uploads are paused (ADMINISTRATIVE: a test)");
        Await.until("the lag to show", () -> lagOffsets(topic) > 0);
        Replay.assertAllRecords(topic, records);
        assertEquals(2_000, topic.offset(OffsetSpec.earliestLocal()));

        runControlCommand("resume", topic.name());
        topic.offload();
        Replay.assertAllRecords(topic, records);
        assertEquals(List.of(), archive.objects(topic.name(), ".gone"));
    }

    @Test
    void twentyLimitedPartitionsLeaveACopierThreadAndAFlushLiftsTheirLimit() throws Exception {
        runControlCommand("policy", "set", "limited", "upload_rate=100KB/s");
        List<Topic> limited = new ArrayList<>(List.of(Topic.create(broker, "limited", Map.of())));
        while (limited.size() < 20) {
            limited.add(limited.get(limited.size() - 1).expand(broker));
        }
        // If these partitions held every copier thread, none would be free again before the test timed out.
        for (Topic partition : limited) {
            Workload.produce(partition, 3_500);
        }
        Topic free = Topic.create(broker, "free", Map.of());
        Workload.produce(free, 2_000);
        free.offload();
        assertTrue(archive.segments("limited").size() < 20);

        JsonObject job = json("flush", "limited", "--wait");
        assertEquals(20, job.getAsJsonArray("tail").size());
        assertEquals(60, archive.segments("limited").size());
    }

    @Test
    void withTheStoreDownBothStartAndHotDataIsServed() throws Exception {
        Topic topic = Topic.create(broker, "hot", Map.of());
        List<Entry> records = new ArrayList<>(Workload.produce(topic, 100));
        broker.stop();
        proxy.setDisconnected(true);
        try {
            sidecar.start(address, broker.logDirs());
            broker.start();
            records.addAll(Workload.produce(topic, 2_000));
            Replay.assertFrom(topic, 0, records, Map.of());
            assertFalse(topic.isOffloaded());
        } finally {
            proxy.setDisconnected(false);
        }
        topic.offload();
        Replay.assertAllRecords(topic, records);
    }

    private static void runControlCommand(String... args) throws Exception {
        archive.run(args);
        Await.until(
                "the sidecar to take up " + List.of(args),
                () -> archive.status()
                        .getAsJsonArray("sidecars")
                        .get(0)
                        .getAsJsonObject()
                        .get("up_to_date")
                        .getAsBoolean());
    }

    /** Returns the topic's lag in offsets, or -1 while it is unknown. */
    private static long lagOffsets(Topic topic) throws Exception {
        for (var listed : archive.status().getAsJsonArray("topics")) {
            var lag = listed.getAsJsonObject().getAsJsonObject("figures").get("lag");
            if (listed.getAsJsonObject().get("topic").getAsString().equals(topic.name()) && !lag.isJsonNull()) {
                return lag.getAsJsonObject().get("offsets").getAsLong();
            }
        }
        return -1;
    }

    private static JsonObject json(String... args) throws Exception {
        List<String> all = new ArrayList<>(List.of(args));
        all.add("--json");
        return JsonParser.parseString(archive.text(all.toArray(String[]::new))).getAsJsonObject();
    }
}
