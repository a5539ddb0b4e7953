package io.coldlog.bench;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Cluster.MetadataManager;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Sidecar;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * The {@code deletion} part: measures the effects of deleting a topic of many segments, and of {@code DeleteRecords},
 * on the high-latency store.
 */
record DeletionPart(Broker broker, Archive archive, Sidecar sidecar, String address) {
    static final String FIRST_WRITE = "Time from deleting a topic to the next acknowledged write, seconds: ";
    static final String ENDPOINT_DELAY = "Time until the replay endpoint reflects DeleteRecords, seconds: ";

    private static final String ARCHIVE_DELETE = "Time to delete a topic from the archive, seconds: ";
    /**
     * Settings for one record per segment: a record more than {@code segment.ms} newer than the first starts another.
     */
    private static final Map<String, String> SEGMENT_FOR_EACH_RECORD =
            Map.of("segment.ms", "1", "segment.index.bytes", "1024");

    static void run(int segments, int runs, Results results) throws Exception {
        Path logs = Project.logs("bench-deletion");
        Dirs.delete(logs);
        for (MetadataManager manager : MetadataManager.values()) {
            Path dir = Files.createTempDirectory("coldlog-bench").toRealPath();
            String address = "unix:" + dir.resolve("coldlog.sock");
            Store store = Store.of("s3", dir);
            Archive archive = new Archive(store, dir);
            Archive highLatency = new Archive(store.via(Minio.HIGH_LATENCY), dir.resolve("far"));
            try (var broker = new Broker(
                            Project.kafkaVersion(),
                            dir.resolve("broker"),
                            logs.resolve("broker.log"),
                            manager.settings(address));
                    var sidecar = new Sidecar(highLatency, dir.resolve("far"), logs.resolve("far.log"))) {
                broker.start();
                String managerName =
                        manager == MetadataManager.KAFKA ? "Kafka's metadata manager" : "coldlog's metadata manager";
                String label = segments + " segments, " + managerName;
                var part = new DeletionPart(broker, archive, sidecar, address);
                for (int run = 0; run < runs; run++) {
                    Topic topic;
                    try (var lowLatency = new Sidecar(archive, dir.resolve("near"), logs.resolve("near.log"))) {
                        lowLatency.start(address, broker.logDirs());
                        topic = part.tier("deleted" + run, segments);
                    }
                    part.delete(topic, label, results);
                }
                try (var endpoint = new Endpoint(highLatency, dir.resolve("endpoint"), logs.resolve("endpoint.log"))) {
                    part.deleteRecords(endpoint, runs, managerName, results);
                }
            } finally {
                Dirs.delete(dir);
            }
        }
    }

    private Topic tier(String name, int segments) throws Exception {
        Topic topic = Topic.create(broker, name, SEGMENT_FOR_EACH_RECORD);
        try (var workload = new Workload(topic, Map.of("linger.ms", "0"))) {
            for (int i = 0; i < segments; i++) {
                workload.producer()
                        .send(new ProducerRecord<>(name, 0, 1000L * (i + 1), null, new byte[1024]))
                        .get();
            }
        }
        topic.startOffload();
        // Wait in steps, since tiering all the segments can take longer than one timeout.
        for (long offset = 0; offset < segments; offset += 100) {
            long tiered = offset;
            Await.until("offset " + tiered + " to be tiered", () -> topic.offset(OffsetSpec.latestTiered()) >= tiered);
        }
        topic.offload();
        int stored = archive.segments(name).size();
        if (stored != segments) {
            throw new AssertionError(name + " has " + stored + " segments instead of " + segments);
        }
        return topic;
    }

    /**
     * Measures how soon the endpoint reflects {@code DeleteRecords}. Each request is sent just after a broker
     * checkpoint, so it waits the longest for the next one. The first request is not measured: it only aligns the rest.
     */
    private void deleteRecords(Endpoint endpoint, int runs, String label, Results results) throws Exception {
        sidecar.start(address, broker.logDirs());
        Topic topic = Topic.create(broker, "shortened", Map.of());
        Workload.produce(topic, runs + 10);
        topic.offload();
        try (var consumer = Replay.consumer(
                topic, 0, Map.of("bootstrap.servers", endpoint.start().address()))) {
            for (int run = 0; run <= runs; run++) {
                long offset = run + 1;
                long start = System.nanoTime();
                topic.deleteRecordsBefore(offset);
                Await.until(
                        "the endpoint to start at " + offset,
                        () -> consumer.beginningOffsets(List.of(topic.partition()))
                                .containsValue(offset));
                if (run > 0) {
                    results.add(ENDPOINT_DELAY + label, ColdlogBackend.NAME, (System.nanoTime() - start) / 1e9);
                }
            }
        }
    }

    private void delete(Topic topic, String label, Results results) throws Exception {
        sidecar.start(address, broker.logDirs());
        int mark = broker.logMark();
        long start = System.nanoTime();
        topic.delete();
        Workload.produce(Topic.create(broker, "after-" + topic.name(), Map.of()), 1);
        results.add(FIRST_WRITE + label, ColdlogBackend.NAME, (System.nanoTime() - start) / 1e9);

        broker.awaitLog(mark, "Finished deleting the tiered segments of " + topic.partition());
        results.add(ARCHIVE_DELETE + label, ColdlogBackend.NAME, (System.nanoTime() - start) / 1e9);
        if (archive.topics().contains(topic.name())) {
            throw new AssertionError(topic.name() + " is still in the archive");
        }
        sidecar.kill();
    }
}
