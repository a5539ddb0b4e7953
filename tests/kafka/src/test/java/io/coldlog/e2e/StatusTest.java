package io.coldlog.e2e;

import static java.util.stream.Collectors.toMap;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Project;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests {@code coldlog status} and {@code coldlog flush} on a broker that tiers only some of its topics. */
class StatusTest {
    private static final int RECORDS = 2_500;

    @TempDir
    Path dir;

    private Archive archive;

    @Test
    void onlyTheSegmentsThatKafkaUploadsAreLagAndHoldAFlush() throws Exception {
        archive = new Archive(Store.of("directory", dir), dir);
        archive.configure("[control]\ninterval = '300ms'\n");
        Map<String, String> settings = new HashMap<>(Broker.coldlogSettings(""));
        settings.remove("rsm.config.address");
        settings.put("rsm.config.config.file", dir.resolve("coldlog.toml").toString());
        Path folder = Files.createDirectory(dir.resolve("plugin"));
        Files.copy(Project.binary(), folder.resolve("coldlog"), StandardCopyOption.COPY_ATTRIBUTES);
        settings.put(
                "remote.log.storage.manager.class.path",
                Files.copy(Project.pluginJar(), folder.resolve("plugin.jar")).toString());
        Path log = Project.logs("status").resolve("broker.log");
        try (var broker = new Broker(Project.kafkaVersion(), dir.resolve("kafka"), log, settings)) {
            broker.start();
            Map<String, String> expected =
                    new HashMap<>(Map.of("tiered", "ok", "local", "untiered", "compacted", "untiered"));
            Workload.produce(Topic.create(broker, "tiered", Map.of()), RECORDS);
            Topic local = Topic.create(broker, "local", Map.of("remote.storage.enable", "false"));
            Workload.produce(local, RECORDS);
            Topic.create(broker, "compacted", Map.of("remote.storage.enable", "false", "cleanup.policy", "compact"));
            boolean hasCopyLag = !Project.kafkaVersion().matches("(3\\.9|4\\.[0-3])\\..*");
            if (hasCopyLag) {
                var delay = Map.of("remote.copy.lag.ms", "3600000", "message.timestamp.type", "LogAppendTime");
                Workload.produce(Topic.create(broker, "delayed", delay), RECORDS);
                expected.put("delayed", "ok");
            }

            String job = archive.text("flush", "--wait");
            assertTrue(job.contains("Kafka does not tier it"), job);
            assertEquals(hasCopyLag, job.contains("Kafka holds it back"), job);
            Await.until("the states " + expected, () -> states().equals(expected) && atRisk("local") == RECORDS);
            long archived = archive.segments("tiered").stream()
                    .mapToLong(Archive.Segment::endOffset)
                    .max()
                    .orElseThrow();
            Await.until("the active segment to be at risk", () -> atRisk("tiered") == RECORDS - archived);
            if (hasCopyLag) {
                Await.until("the delayed topic to be at risk", () -> atRisk("delayed") == RECORDS);
            }

            var named = archive.attempt(List.of("flush", "local", "--wait", "--json"));
            assertEquals(1, named.exitCode());
            assertTrue(named.toString().contains("untiered"), named.toString());

            // The flush must not go by a report from before the change.
            archive.run("pause", "local");
            local.set("remote.storage.enable", "true");
            assertEquals(
                    1,
                    archive.attempt(List.of("flush", "local", "--wait", "--timeout=3s"))
                            .exitCode());
            archive.run("resume", "local");
            archive.run("flush", "local", "--wait");
            assertEquals(2, archive.segments("local").size());
            var earlier = Pattern.compile("\\d{10}-\\p{XDigit}{8}").matcher(named.toString());
            assertTrue(earlier.find());
            assertEquals(1, archive.attempt(List.of("job", earlier.group())).exitCode());
            broker.stop();
        }
    }

    private Map<String, JsonObject> topics() throws Exception {
        return archive.status().getAsJsonArray("topics").asList().stream()
                .map(JsonElement::getAsJsonObject)
                .collect(toMap(topic -> topic.get("topic").getAsString(), topic -> topic));
    }

    private Map<String, String> states() throws Exception {
        return topics().entrySet().stream()
                .collect(toMap(
                        Map.Entry::getKey,
                        topic -> topic.getValue().get("state").getAsString()));
    }

    private long atRisk(String topic) throws Exception {
        JsonElement atRisk = topics().get(topic).get("at_risk");
        return atRisk.isJsonNull()
                ? -1
                : atRisk.getAsJsonObject().get("offsets").getAsLong();
    }
}
