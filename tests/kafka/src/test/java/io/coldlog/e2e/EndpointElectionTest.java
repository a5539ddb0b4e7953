package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Await;
import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Cluster.MetadataManager;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Entry;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.Project;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.ElectionType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;
import org.junit.jupiter.api.io.TempDir;

/** Tests that running consumers of the replay endpoint get the records that replace theirs in an unclean election. */
@EnabledIfSystemProperty(named = "harness.store", matches = "s3", disabledReason = "once for each Kafka is enough")
class EndpointElectionTest {
    private static final int SHARED = 100;
    private static final int LOST = 50;
    private static final int REPLACEMENTS = 80;

    @TempDir
    Path dir;

    private final List<Entry> expected = new ArrayList<>();

    @Test
    void consumersContinueAtTheFirstReplacedRecordEvenIfTheEndpointRestarts() throws Exception {
        Store store = Store.of("directory", dir);
        try (Cluster cluster = new Cluster(Project.kafkaVersion() + "-endpoint-election", store, 1);
                Endpoint running = endpoint(cluster, "running");
                Endpoint restarted = endpoint(cluster, "restarted")) {
            cluster.add(MetadataManager.COLDLOG, store);
            cluster.add(MetadataManager.COLDLOG, store);
            cluster.start();
            Topic survivor = Topic.create(cluster.broker(2), "orders", Map.of(), 1);
            Topic loser = survivor.on(cluster.broker(1));
            produce(survivor, SHARED);
            loser.reassign(1, 2);
            survivor.broker().stop();
            produce(loser, LOST);
            loser.offload();
            try (var ofRunning = new Consumers(running.start(), loser);
                    var ofRestarted = new Consumers(restarted.start(), loser)) {
                ofRunning.assertRead();
                ofRestarted.assertRead();

                restarted.process().destroyForcibly();
                loser.broker().stop();
                survivor.broker().start();
                survivor.elect(ElectionType.UNCLEAN, 2);
                produce(survivor, REPLACEMENTS);
                survivor.offload();
                restarted.start();
                ofRunning.assertRead();
                ofRestarted.assertRead();
            }
        }
    }

    private Endpoint endpoint(Cluster cluster, String name) throws IOException {
        return new Endpoint(cluster.archive(), dir.resolve(name), dir.resolve(name + ".log"));
    }

    private void produce(Topic topic, int count) throws Exception {
        expected.addAll(Workload.produce(topic, OrderGenerator.ofYesterday(), count));
    }

    /** A Java consumer and a librdkafka consumer, which read a partition from its start with default settings. */
    private final class Consumers implements AutoCloseable {
        private final KafkaConsumer<byte[], byte[]> java;
        private final List<Entry> readByJava = new ArrayList<>();
        private final ChildProcess librdkafka;
        private final Path output = Files.createTempFile(dir, "librdkafka", ".out");

        Consumers(Endpoint endpoint, Topic topic) throws IOException {
            java = EndpointTest.consumer(EndpointTest.at(endpoint));
            java.assign(List.of(topic.partition()));
            java.seekToBeginning(java.assignment());
            var follow = new ProcessBuilder(
                    Project.requireEnv("COLDLOG_TEST_KAFKA_PYTHON"),
                    Project.testFile("python/follow.py").toString(),
                    endpoint.address(),
                    topic.name(),
                    String.valueOf(SHARED + LOST + REPLACEMENTS));
            librdkafka =
                    new ChildProcess("follow.py", follow.redirectOutput(output.toFile()), Path.of(output + ".log"));
        }

        /** Waits until both consumers have read the last record, and asserts that they have read every other one. */
        void assertRead() throws Exception {
            Await.until("the Java consumer to read the last record", () -> {
                java.poll(Duration.ofMillis(100)).forEach(record -> readByJava.add(Entry.of(record)));
                return readByJava.contains(expected.get(expected.size() - 1));
            });
            assertEquals(expected, readByJava);
            List<String> lines = expected.stream()
                    .map(entry -> entry.offset() + " " + entry.timestamp())
                    .toList();
            Await.until(
                    "librdkafka to read the last record",
                    () -> Files.readAllLines(output).contains(lines.get(lines.size() - 1)));
            assertEquals(lines, Files.readAllLines(output));
        }

        @Override
        public void close() {
            librdkafka.kill();
            java.close();
        }
    }
}
