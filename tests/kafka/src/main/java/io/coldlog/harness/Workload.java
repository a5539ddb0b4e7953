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

/** A stock producer of sample records, which knows what the broker acknowledged. */
public final class Workload implements AutoCloseable {
    private static final int VALUE_BYTES = 1024;
    /** No two write the same records, so one's cannot pass for another's. */
    private static final AtomicInteger MADE = new AtomicInteger();

    private final Topic topic;
    private final Records samples;
    private final Producer<byte[], byte[]> producer;
    private long sent;

    public Workload(Topic topic, Map<String, String> settings) {
        this(topic, new Samples(topic.partition() + "/" + MADE.incrementAndGet(), VALUE_BYTES), settings);
    }

    public Workload(Topic topic, Records samples, Map<String, String> settings) {
        this.topic = topic;
        this.samples = samples;
        Map<String, Object> configs = new HashMap<>(settings);
        configs.putIfAbsent("bootstrap.servers", topic.broker().bootstrap());
        configs.putIfAbsent("batch.size", 64 << 10);
        // With more, a batch that reaches a topic before its leader does can be overtaken by the next.
        configs.putIfAbsent("max.in.flight.requests.per.connection", 1);
        producer = new KafkaProducer<>(configs, new ByteArraySerializer(), new ByteArraySerializer());
    }

    /** Writes plain records of 1 KiB. */
    public static List<Entry> produce(Topic topic, int count) throws ExecutionException, InterruptedException {
        try (Workload workload = new Workload(topic, Map.of())) {
            return workload.send(count);
        }
    }

    public static List<Entry> produce(Topic topic, Records records, int count)
            throws ExecutionException, InterruptedException {
        try (Workload workload = new Workload(topic, records, Map.of())) {
            return workload.send(count);
        }
    }

    /** For beginning and ending transactions. */
    public Producer<byte[], byte[]> producer() {
        return producer;
    }

    /** Returns the records, at the offsets that they were given, once all are acknowledged. */
    public List<Entry> send(int count) throws ExecutionException, InterruptedException {
        long first = sent;
        List<Future<RecordMetadata>> acks = new ArrayList<>();
        for (int i = 0; i < count; i++) {
            Entry entry = samples.get(sent++, -1);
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
                return samples.get(first + i, offsets[i]);
            }

            @Override
            public int size() {
                return count;
            }
        };
    }

    @Override
    public void close() {
        producer.close(Await.PATIENCE);
    }
}
