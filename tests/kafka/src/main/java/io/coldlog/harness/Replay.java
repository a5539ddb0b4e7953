package io.coldlog.harness;

import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Reads a partition with the standard Kafka consumer, and checks the records. */
public final class Replay {
    private Replay() {}

    /** Checks that the topic holds these records and no others. */
    public static void assertAllRecords(Topic topic, List<Entry> expected) {
        assertFrom(topic, 0, expected, Map.of());
    }

    /** Returns a consumer that is assigned to the partition and positioned at {@code offset}. */
    public static KafkaConsumer<byte[], byte[]> consumer(Topic topic, long offset, Map<String, String> settings) {
        Map<String, Object> configs = new HashMap<>(settings);
        configs.putIfAbsent("bootstrap.servers", topic.broker().bootstrap());
        // An offset that the broker has lost must fail the check, not move the consumer.
        configs.put("auto.offset.reset", "none");
        // Closing a consumer waits for its last fetch.
        configs.put("fetch.max.wait.ms", "100");
        var consumer = new KafkaConsumer<>(configs, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.assign(List.of(topic.partition()));
        consumer.seek(topic.partition(), offset);
        return consumer;
    }

    /** Checks that these records, and no others, lie between an offset and the end of the topic. */
    public static void assertFrom(Topic topic, long offset, List<Entry> expected, Map<String, String> settings) {
        RecordComparison comparison = new RecordComparison("the consumer of " + topic.partition(), expected);
        forEach(topic, offset, settings, comparison::next);
        comparison.end();
    }

    /** Passes each record from {@code offset} to the partition's current end to {@code action}. */
    public static void forEach(Topic topic, long offset, Map<String, String> settings, Consumer<Entry> action) {
        TopicPartition partition = topic.partition();
        try (var consumer = consumer(topic, offset, settings)) {
            long end = consumer.endOffsets(List.of(partition)).get(partition);
            long position = offset;
            long movedAt = System.nanoTime();
            while (position < end) {
                consumer.poll(Duration.ofMillis(100)).forEach(record -> action.accept(Entry.of(record)));
                if (consumer.position(partition) > position) {
                    position = consumer.position(partition);
                    movedAt = System.nanoTime();
                } else if (System.nanoTime() - movedAt > Await.TIMEOUT.toNanos()) {
                    throw new AssertionError("the consumer of " + topic.name() + " is stuck at offset " + position);
                }
            }
        }
    }
}
