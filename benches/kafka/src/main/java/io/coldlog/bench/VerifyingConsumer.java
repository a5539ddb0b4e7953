package io.coldlog.bench;

import io.coldlog.harness.Await;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;

/** A standard Kafka consumer that verifies the offset and the bytes of every record in a backlog. */
final class VerifyingConsumer implements AutoCloseable {
    private static final int SMALL_FETCH_PARTITIONS = 3;

    private final KafkaConsumer<ByteBuffer, ByteBuffer> consumer;
    private final Backlog backlog;
    private final long[] nextOffsets;

    VerifyingConsumer(String bootstrap, Backlog backlog, Map<String, String> settings) {
        Map<String, Object> configs = new HashMap<>(SocketBuffers.SYSTEM.consumerSettings);
        configs.putAll(settings);
        configs.put("bootstrap.servers", bootstrap);
        configs.put("auto.offset.reset", "none");
        consumer = new KafkaConsumer<>(configs, new ByteBufferDeserializer(), new ByteBufferDeserializer());
        this.backlog = backlog;
        nextOffsets = new long[backlog.partitions()];
        // This connects to the broker without reading the topic.
        consumer.endOffsets(backlog.topicPartitions());
    }

    /**
     * Warms up the server's JVM. Includes small fetches, since the JIT compiles the fetch path only after thousands.
     */
    static void warmUp(String bootstrap, Backlog backlog) {
        for (int round = 0; round < 2; round++) {
            try (var reader = new VerifyingConsumer(bootstrap, backlog, Map.of())) {
                reader.replay();
            }
            try (var reader = new VerifyingConsumer(bootstrap, backlog, Map.of("max.partition.fetch.bytes", "20000"))) {
                for (int partition = 0; partition < SMALL_FETCH_PARTITIONS; partition++) {
                    reader.readAtLeast(partition, 0, backlog.records());
                }
            }
        }
    }

    /** Reads every partition from offset 0 to the end of the backlog. */
    void replay() {
        consumer.assign(backlog.topicPartitions());
        backlog.topicPartitions().forEach(partition -> seek(partition, 0));
        for (long left = backlog.records() * backlog.partitions(); left > 0; ) {
            left -= poll();
        }
    }

    /** Seeks to an offset, and returns the number of records in the first poll that has any. */
    int readAt(int partition, long offset) {
        TopicPartition only = backlog.topicPartitions().get(partition);
        consumer.assign(List.of(only));
        seek(only, offset);
        return poll();
    }

    void readAtLeast(int partition, long offset, long records) {
        for (long left = records - readAt(partition, offset); left > 0; ) {
            left -= poll();
        }
    }

    private void seek(TopicPartition partition, long offset) {
        consumer.seek(partition, offset);
        consumer.resume(List.of(partition));
        nextOffsets[partition.partition()] = offset;
    }

    private int poll() {
        long deadline = System.nanoTime() + Await.TIMEOUT.toNanos();
        int count = 0;
        while (count == 0) {
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError("the consumer of " + backlog.name() + " is stuck");
            }
            for (var record : consumer.poll(Duration.ofSeconds(1))) {
                long offset = nextOffsets[record.partition()]++;
                if (record.offset() != offset
                        || !record.value().equals(backlog.values().value(record.partition(), offset))) {
                    throw new AssertionError("offset " + offset + " is wrong: " + record);
                }
                if (offset < backlog.records()) {
                    count++;
                }
                // Pause a finished partition, since a fetch that includes it may wait for more records.
                if (offset == backlog.records() - 1) {
                    consumer.pause(List.of(new TopicPartition(record.topic(), record.partition())));
                }
            }
        }
        return count;
    }

    @Override
    public void close() {
        consumer.close();
    }
}
