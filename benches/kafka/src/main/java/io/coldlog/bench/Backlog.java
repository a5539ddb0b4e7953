package io.coldlog.bench;

import static java.util.concurrent.TimeUnit.DAYS;

import io.coldlog.harness.Broker;
import io.coldlog.harness.Dirs;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A topic of 1 KiB records in closed segments of 128 MiB. */
record Backlog(String name, int partitions, long bytes, RecordValues values) {
    static final long MIB = 1 << 20;
    /** A record's size in the log, plus a margin so that a partition does not spill into an extra segment. */
    private static final int STORED_BYTES = 1040;

    /** Describes a backlog of records that do not compress. */
    Backlog(String name, int partitions, long bytes) {
        this(name, partitions, bytes, RecordValues.NOISE);
    }

    /** Returns the number of records in each partition. */
    long records() {
        return bytes / partitions / STORED_BYTES;
    }

    List<TopicPartition> topicPartitions() {
        return IntStream.range(0, partitions)
                .mapToObj(number -> new TopicPartition(name, number))
                .toList();
    }

    static KafkaProducer<byte[], byte[]> producer(Broker broker) {
        Map<String, Object> settings = Map.of("bootstrap.servers", broker.bootstrap());
        return new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    /**
     * Creates the topic and waits for its leaders. Otherwise a refused first batch could be overtaken by later ones.
     */
    void create(Broker broker) throws Exception {
        var settings = Map.of("segment.bytes", String.valueOf(128 * MIB), "retention.ms", "-1");
        var topic = new NewTopic(name, partitions, (short) 1).configs(settings);
        broker.admin().createTopics(List.of(topic)).all().get();
        new VerifyingConsumer(broker.bootstrap(), this, Map.of()).close();
    }

    /** Creates the topic, fills it, and closes the last segment of each partition. */
    void produce(Broker broker) throws Exception {
        create(broker);
        // The records are older than segment.ms, so one record with the current time closes the last segment.
        long past = System.currentTimeMillis() - DAYS.toMillis(8);
        try (var producer = producer(broker)) {
            for (long offset = 0; offset < records(); offset++) {
                for (int partition = 0; partition < partitions; partition++) {
                    long time = past + offset / 16;
                    producer.send(new ProducerRecord<>(name, partition, time, null, values.array(partition, offset)));
                }
            }
            producer.flush();
            for (int partition = 0; partition < partitions; partition++) {
                var closing =
                        new ProducerRecord<byte[], byte[]>(name, partition, null, values.array(partition, records()));
                if (producer.send(closing).get().offset() != records()) {
                    throw new AssertionError("some records of " + name + " were not written");
                }
            }
        }
    }

    /** Returns the {@code .log} files of the closed segments. */
    List<Path> logs(Path logDir) {
        return topicPartitions().stream()
                .map(partition -> Dirs.files(logDir.resolve(partition.toString())).stream()
                        .filter(file -> file.toString().endsWith(".log"))
                        .toList())
                .flatMap(logs -> logs.subList(0, logs.size() - 1).stream())
                .toList();
    }

    long logBytes(Path logDir) {
        return logs(logDir).stream().mapToLong(log -> log.toFile().length()).sum();
    }

    @Override
    public String toString() {
        return partitions == 1 ? "1 partition" : partitions + " partitions";
    }
}
