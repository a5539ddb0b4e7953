package io.coldlog.harness;

import static java.util.stream.Collectors.toSet;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;

/** One partition of a tiered topic, as one broker sees it. The admin client's timeout bounds every call. */
public record Topic(Broker broker, String name, int number) {
    /**
     * The default settings. Segments are as small as Kafka allows, and also stay on the broker until {@link #offload}.
     */
    private static final Map<String, String> DEFAULTS =
            Map.of("remote.storage.enable", "true", "segment.bytes", "1048576", "retention.ms", "-1");

    /** Creates a topic with one partition, led by {@code broker} and replicated to {@code followers}. */
    public static Topic create(Broker broker, String name, Map<String, String> settings, Integer... followers)
            throws Exception {
        Map<String, String> configs = new HashMap<>(DEFAULTS);
        configs.putAll(settings);
        List<Integer> replicas =
                Stream.concat(Stream.of(broker.id()), Stream.of(followers)).toList();
        broker.admin()
                .createTopics(List.of(new NewTopic(name, Map.of(0, replicas)).configs(configs)))
                .all()
                .get();
        return new Topic(broker, name, 0).awaitOpened();
    }

    /** Adds the next partition to the topic, and returns it. */
    public Topic expand(Broker leader, Integer... followers) throws Exception {
        List<Integer> replicas =
                Stream.concat(Stream.of(leader.id()), Stream.of(followers)).toList();
        broker.admin()
                .createPartitions(Map.of(name, NewPartitions.increaseTo(number + 2, List.of(replicas))))
                .all()
                .get();
        return new Topic(leader, name, number + 1).awaitOpened();
    }

    private Topic awaitOpened() throws Exception {
        Await.until("the broker to open " + partition(), () -> Files.exists(dir()));
        return this;
    }

    /** Returns the same partition as another broker sees it. */
    public Topic on(Broker other) {
        return new Topic(other, name, number);
    }

    public TopicPartition partition() {
        return new TopicPartition(name, number);
    }

    /** Returns the partition's directory on this broker. */
    public Path dir() {
        Stream<Path> candidates = broker.logDirs().stream()
                .map(logDir -> logDir.resolve(partition().toString()));
        return candidates
                .filter(Files::exists)
                .findFirst()
                .orElse(broker.logDir().resolve(partition().toString()));
    }

    public TopicDescription describe() throws ExecutionException, InterruptedException {
        return broker.admin()
                .describeTopics(List.of(name))
                .allTopicNames()
                .get()
                .get(name);
    }

    public String id() throws ExecutionException, InterruptedException {
        return describe().topicId().toString();
    }

    /** Returns the leader's broker id, or 0 if the partition has no leader. */
    public int leader() throws ExecutionException, InterruptedException {
        Node leader = describe().partitions().get(number).leader();
        return leader == null ? 0 : Math.max(leader.id(), 0);
    }

    public void awaitInSync(Integer... replicas) throws Exception {
        Await.until(partition() + " to be in sync on " + List.of(replicas), () -> {
            List<Node> inSync = describe().partitions().get(number).isr();
            return inSync.stream().map(Node::id).collect(toSet()).equals(Set.of(replicas));
        });
    }

    /** Reassigns the partition, and waits until these replicas are in sync and the first is the leader. */
    public void reassign(Integer... replicas) throws Exception {
        startReassignment(replicas);
        awaitInSync(replicas);
        elect(ElectionType.PREFERRED, replicas[0]);
    }

    public void startReassignment(Integer... replicas) throws ExecutionException, InterruptedException {
        var assignment = Optional.of(new NewPartitionReassignment(List.of(replicas)));
        broker.admin()
                .alterPartitionReassignments(Map.of(partition(), assignment))
                .all()
                .get();
    }

    public void elect(ElectionType type, int winner) throws Exception {
        Await.until(winner + " to lead " + partition(), () -> {
            broker.admin().electLeaders(type, Set.of(partition())).partitions().get();
            return leader() == winner;
        });
    }

    public void deleteRecordsBefore(long offset) throws ExecutionException, InterruptedException {
        broker.admin()
                .deleteRecords(Map.of(partition(), RecordsToDelete.beforeOffset(offset)))
                .all()
                .get();
    }

    public long offset(OffsetSpec spec) throws ExecutionException, InterruptedException {
        return broker.admin()
                .listOffsets(Map.of(partition(), spec))
                .partitionResult(partition())
                .get()
                .offset();
    }

    public void set(String key, String value) throws ExecutionException, InterruptedException {
        set(Map.of(key, value));
    }

    public void set(Map<String, String> settings) throws ExecutionException, InterruptedException {
        List<AlterConfigOp> changes = settings.entrySet().stream()
                .map(setting -> new AlterConfigOp(
                        new ConfigEntry(setting.getKey(), setting.getValue()), AlterConfigOp.OpType.SET))
                .toList();
        broker.admin()
                .incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.TOPIC, name), changes))
                .all()
                .get();
    }

    /** Makes the broker roll its active segment, tier every segment and delete its local copies. */
    public void startOffload() throws ExecutionException, InterruptedException {
        set("local.retention.ms", "1");
    }

    /** Returns true if no record is left on the broker's disk, so that every read goes through the plugin. */
    public boolean isOffloaded() throws ExecutionException, InterruptedException {
        return localBytes() == 0 && offset(OffsetSpec.earliestLocal()) == offset(OffsetSpec.latest());
    }

    /** Calls {@link #startOffload}, and waits until no record is left on the broker's disk. */
    public void offload() throws Exception {
        startOffload();
        Await.until(name + " to leave the broker's disk", this::isOffloaded);
    }

    /** Offloads the partitions, and then restores local retention so that new records stay on the broker. */
    public static void offloadExistingRecords(List<Topic> partitions) throws Exception {
        for (Topic partition : partitions) {
            partition.offload();
        }
        Topic first = partitions.get(0);
        first.set("local.retention.ms", "-2");
        var resource = new ConfigResource(ConfigResource.Type.TOPIC, first.name);
        Await.until(first.name + " to keep its records", () -> {
            var configs = first.broker
                    .admin()
                    .describeConfigs(List.of(resource))
                    .all()
                    .get();
            return configs.get(resource).get("local.retention.ms").value().equals("-2");
        });
    }

    public long localBytes() {
        return Dirs.bytes(dir(), ".log") + Dirs.bytes(dir(), ".log.deleted");
    }

    public void delete() throws ExecutionException, InterruptedException {
        broker.admin().deleteTopics(List.of(name)).all().get();
    }
}
