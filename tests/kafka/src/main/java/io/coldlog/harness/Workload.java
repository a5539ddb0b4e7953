package io.coldlog.harness;

import java.util.AbstractList;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Produces generated records with the standard Kafka producer, and returns the ones that the broker acknowledged. */
public final class Workload implements AutoCloseable {
    private static final int VALUE_BYTES = 1024;
    /** Gives each workload its own seed, so that one workload's records cannot be mistaken for another's. */
    private static final AtomicInteger INSTANCES = new AtomicInteger();

    private final Topic topic;
    private final RecordGenerator generator;
    private final Producer<byte[], byte[]> producer;
    private long sent;

    public Workload(Topic topic, Map<String, String> settings) {
        this(topic, new SampleGenerator(topic.partition() + "/" + INSTANCES.incrementAndGet(), VALUE_BYTES), settings);
    }

    public Workload(Topic topic, RecordGenerator generator, Map<String, String> settings) {
        this.topic = topic;
        this.generator = generator;
        Map<String, Object> configs = new HashMap<>(settings);
        configs.putIfAbsent("bootstrap.servers", topic.broker().bootstrap());
        configs.putIfAbsent("batch.size", 64 << 10);
        // With more requests in flight, a batch that arrives before the topic has a leader can be overtaken.
        configs.putIfAbsent("max.in.flight.requests.per.connection", 1);
        producer = new KafkaProducer<>(configs, new ByteArraySerializer(), new ByteArraySerializer());
    }

    /** Produces {@code count} records of 1 KiB with the default settings, and returns them. */
    public static List<Entry> produce(Topic topic, int count) throws ExecutionException, InterruptedException {
        try (Workload workload = new Workload(topic, Map.of())) {
            return workload.send(count);
        }
    }

    public static List<Entry> produce(Topic topic, RecordGenerator records, int count)
            throws ExecutionException, InterruptedException {
        try (Workload workload = new Workload(topic, records, Map.of())) {
            return workload.send(count);
        }
    }

    /** Returns the underlying producer, for beginning and ending transactions. */
    public Producer<byte[], byte[]> producer() {
        return producer;
    }

    /** Sends {@code count} records, waits for every acknowledgement, and returns the records with their offsets. */
    public List<Entry> send(int count) throws ExecutionException, InterruptedException {
        long first = sent;
        List<Future<RecordMetadata>> acks = new ArrayList<>();
        for (int i = 0; i < count; i++) {
            Entry entry = generator.get(sent++, -1);
            acks.add(producer.send(new ProducerRecord<>(
                    topic.name(),
                    topic.number(),
                    entry.timestamp(),
                    entry.keyBytes(),
                    entry.valueBytes(),
                    entry.headers())));
        }
        long[] offsets = new long[count];
        for (int i = 0; i < count; i++) {
            offsets[i] = acks.get(i).get().offset();
        }
        return new AbstractList<>() {
            @Override
            public Entry get(int i) {
                return generator.get(first + i, offsets[i]);
            }

            @Override
            public int size() {
                return count;
            }
        };
    }

    @Override
    public void close() {
        producer.close(Await.TIMEOUT);
    }
}
