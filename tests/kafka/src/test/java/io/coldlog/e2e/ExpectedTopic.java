package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BiFunction;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.TopicPartition;

/** The records that a broker served for a topic at one isolation level. Tests compare other readers with them. */
record ExpectedTopic(String isolation, List<Partition> partitions) {
    record Partition(Topic topic, long start, long end, List<Entry> records) {
        TopicPartition id() {
            return topic.partition();
        }
    }

    static ExpectedTopic read(List<Topic> topics, String isolation) throws Exception {
        List<Partition> partitions = new ArrayList<>();
        for (Topic topic : topics) {
            long start = topic.offset(OffsetSpec.earliest());
            List<Entry> records = new ArrayList<>();
            Replay.forEach(topic, start, Map.of("isolation.level", isolation), records::add);
            partitions.add(new Partition(topic, start, topic.offset(OffsetSpec.latest()), records));
        }
        return new ExpectedTopic(isolation, partitions);
    }

    String topic() {
        return partitions.get(0).topic().name();
    }

    List<TopicPartition> ids() {
        return partitions.stream().map(Partition::id).toList();
    }

    Map<TopicPartition, Long> ends() {
        Map<TopicPartition, Long> ends = new HashMap<>();
        partitions.forEach(partition -> ends.put(partition.id(), partition.end()));
        return ends;
    }

    int count() {
        return partitions.stream().mapToInt(each -> each.records().size()).sum();
    }

    /** Checks that a Java consumer with these settings, assigned to each partition in turn, gets the same. */
    void assertReplayed(Map<String, String> settings) {
        Map<String, String> all = new HashMap<>(settings);
        all.put("isolation.level", isolation);
        partitions.forEach(each -> Replay.assertFrom(each.topic(), each.start(), each.records(), all));
    }

    /** Checks that a client got each record once, in order within its partition, and nothing else. */
    <T> void assertSame(Map<Integer, List<T>> received, BiFunction<Integer, Entry, T> form) {
        assertEquals(partitions.size(), received.size(), () -> "got the partitions " + received.keySet());
        for (Partition partition : partitions) {
            int number = partition.topic().number();
            List<Entry> expected = partition.records();
            List<T> actual = received.get(number);
            for (int i = 0; i < Math.min(expected.size(), actual.size()); i++) {
                assertEquals(form.apply(number, expected.get(i)), actual.get(i), partition.id()::toString);
            }
            assertEquals(expected.size(), actual.size(), () -> "records of " + partition.id());
        }
    }

    @Override
    public String toString() {
        return topic() + ", " + isolation;
    }
}
