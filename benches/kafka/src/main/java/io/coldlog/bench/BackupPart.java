package io.coldlog.bench;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Backup;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Store;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.FutureTask;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Measures {@code coldlog backup} on high-latency MinIO under a steady load. The lag is the time from a record's
 * scheduled send until a consumer gets it from a replay endpoint, so it includes the endpoint's own delay.
 */
final class BackupPart {
    static final String P99 = "Backup p99 lag from produce to replay, seconds";
    static final String MEMORY = "Backup memory, MiB";
    static final String REQUESTS = "Backup requests a second, without parts of large objects: ";
    private static final String CPU = "Backup CPU seconds per GiB: ";
    private static final String FOLLOWING = "before the first fold";
    private static final String FOLDING = "with one fold";

    private static final Backlog TOPIC = new Backlog("load", 1000, 0);
    private static final int RECORD_BYTES = 16 << 10;
    private static final int RECORDS_PER_SECOND = (int) (50 * Backlog.MIB / RECORD_BYTES);
    private static final int SECONDS = 100;
    /** The backup's first fold begins a minute after its start. */
    private static final long FOLLOWING_UNTIL_MS = 55_000;
    /** The consumer reads one partition in this many. */
    private static final int SAMPLE_STEP = 100;

    private BackupPart() {}

    static void run(Results results) throws Exception {
        Minio.empty();
        try (BenchEnvironment environment = new BenchEnvironment()) {
            Broker broker = environment.broker;
            broker.useJvmFlags(List.of("-Xmx2g"));
            environment.start(Backend.UNTIERED, SocketBuffers.SYSTEM);
            TOPIC.create(broker);
            Store store = Store.of("s3", null);
            var far = new Archive(store.via(Minio.HIGH_LATENCY), environment.dir.resolve("far"));
            var near = new Archive(store, environment.dir.resolve("near"));
            long startedMs = System.currentTimeMillis();
            try (var backup = new Backup(
                            far, broker.bootstrap(), environment.dir, environment.logs.resolve("backup.log"));
                    var endpoint = new Endpoint(
                            near, environment.dir.resolve("endpoint"), environment.logs.resolve("endpoint.log"))) {
                backup.await(
                        "every partition to be followed",
                        () -> near.status().getAsJsonArray("backups").asList().stream()
                                .anyMatch(each ->
                                        each.getAsJsonObject().get("partitions").getAsInt() == TOPIC.partitions()));
                backup.awaitCaughtUp();
                measure(results, broker, backup, endpoint.start(), startedMs + FOLLOWING_UNTIL_MS);
            }
        }
    }

    private static void measure(Results results, Broker broker, Backup backup, Endpoint endpoint, long foldAtMs)
            throws Exception {
        List<TopicPartition> sample = TOPIC.topicPartitions().stream()
                .filter(partition -> partition.partition() % SAMPLE_STEP == 0)
                .toList();
        Map<String, Object> settings = Map.of("bootstrap.servers", endpoint.address(), "auto.offset.reset", "earliest");
        List<Long> lagsMs = new ArrayList<>();
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.assign(sample);
            var producing = new FutureTask<Void>(() -> produce(broker));
            Usage start = Usage.of(backup);
            new Thread(producing).start();
            boolean[] isFollowing = {true};
            Await.until("every sampled record", Duration.ofMinutes(10), () -> {
                var records = consumer.poll(Duration.ofMillis(100));
                long nowMs = System.currentTimeMillis();
                records.forEach(record -> lagsMs.add(nowMs - record.timestamp()));
                if (isFollowing[0] && nowMs > foldAtMs) {
                    isFollowing[0] = false;
                    Usage.of(backup).record(results, start, FOLLOWING);
                }
                return lagsMs.size() == SECONDS * RECORDS_PER_SECOND / SAMPLE_STEP;
            });
            producing.get();
            Usage.of(backup).record(results, start, FOLDING);
        }
        Collections.sort(lagsMs);
        results.add(P99, ColdlogBackend.NAME, lagsMs.get(lagsMs.size() * 99 / 100) / 1e3);
        results.add(MEMORY, ColdlogBackend.NAME, ProcessMemory.of(backup.process(), "VmHWM"));
    }

    /** Timestamps each record with its scheduled send time, so that a stall counts against every record it delays. */
    private static Void produce(Broker broker) {
        byte[] value = new byte[RECORD_BYTES];
        new Random(0).nextBytes(value);
        Map<String, Object> settings =
                Map.of("bootstrap.servers", broker.bootstrap(), "linger.ms", 50, "max.request.size", 8 << 20);
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            long startMs = System.currentTimeMillis();
            for (int number = 0; number < SECONDS * RECORDS_PER_SECOND; number++) {
                long dueMs = startMs + number * 1000L / RECORDS_PER_SECOND;
                LockSupport.parkNanos(
                        Duration.ofMillis(dueMs - System.currentTimeMillis()).toNanos());
                producer.send(new ProducerRecord<>(TOPIC.name(), number % TOPIC.partitions(), dueMs, null, value));
            }
        }
        return null;
    }

    /** The backup's totals at one moment. */
    private record Usage(long nanos, long requests, Duration cpu) {
        static Usage of(Backup backup) {
            Duration cpu = backup.process().info().totalCpuDuration().orElseThrow();
            return new Usage(System.nanoTime(), Minio.PROXY.requestsWithoutParts.sum(), cpu);
        }

        void record(Results results, Usage start, String phase) {
            double seconds = NANOSECONDS.toMillis(nanos - start.nanos) / 1e3;
            double gib = Math.min(seconds, SECONDS) * RECORDS_PER_SECOND * RECORD_BYTES / (1024.0 * Backlog.MIB);
            results.add(REQUESTS + phase, ColdlogBackend.NAME, (requests - start.requests) / seconds);
            results.add(CPU + phase, ColdlogBackend.NAME, cpu.minus(start.cpu).toMillis() / 1e3 / gib);
        }
    }
}
