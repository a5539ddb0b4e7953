package io.coldlog.harness;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;

/** A tiered topic of one partition. Every call is bounded by the admin client's own timeout. */
public record Topic(Broker broker, String name) {
    /** Segments are as small as Kafka allows, and stay on the broker too until {@link #offload}. */
    private static final Map<String, String> DEFAULTS =
            Map.of("remote.storage.enable", "true", "segment.bytes", "1048576", "retention.ms", "-1");

    public static Topic create(Broker broker, String name, Map<String, String> settings) throws Exception {
        Map<String, String> configs = new HashMap<>(DEFAULTS);
        configs.putAll(settings);
        broker.admin()
                .createTopics(List.of(new NewTopic(name, 1, (short) 1).configs(configs)))
                .all()
                .get();
        Topic topic = new Topic(broker, name);
        Await.until("the broker to open " + name, () -> Files.exists(topic.dir()));
        return topic;
    }

    public TopicPartition partition() {
        return new TopicPartition(name, 0);
    }

    public Path dir() {
        return broker.logDir().resolve(partition().toString());
    }

    public long offset(OffsetSpec spec) throws ExecutionException, InterruptedException {
        return broker.admin()
                .listOffsets(Map.of(partition(), spec))
                .partitionResult(partition())
                .get()
                .offset();
    }

    public void set(String key, String value) throws ExecutionException, InterruptedException {
        var change = new AlterConfigOp(new ConfigEntry(key, value), AlterConfigOp.OpType.SET);
        broker.admin()
                .incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.TOPIC, name), List.of(change)))
                .all()
                .get();
    }

    /** Has the broker roll its active segment, tier everything and delete its own copies. */
    public void startOffload() throws ExecutionException, InterruptedException {
        set("local.retention.ms", "1");
    }

    /** Whether no record is left on the broker's disk, so that any read has to go through the plugin. */
    public boolean isOffloaded() throws ExecutionException, InterruptedException {
        return localBytes() == 0 && offset(OffsetSpec.earliestLocal()) == offset(OffsetSpec.latest());
    }

    public void offload() throws Exception {
        startOffload();
        Await.until(name + " to leave the broker's disk", this::isOffloaded);
    }

    public long localBytes() {
        return Dirs.bytes(dir(), ".log") + Dirs.bytes(dir(), ".log.deleted");
    }

    public void delete() throws ExecutionException, InterruptedException {
        broker.admin().deleteTopics(List.of(name)).all().get();
    }
}
