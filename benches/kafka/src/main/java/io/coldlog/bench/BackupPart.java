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
import java.util.concurrent.Future;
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
    private static final String CPU = "Backup CPU seconds per GiB produced: ";
    private static final String FOLD_RATE = "Backup fold rate under that load, MiB/s";
    private static final String FOLD_REQUESTS = "Backup requests for each partition during one fold";
    static final String FOLLOWING = "between folds";
    private static final String FOLDING = "during a fold";
    private static final String MANIFESTS = "backup/bundles/";

    private static final Backlog TOPIC = new Backlog("load", 1000, 0);
    private static final int RECORD_BYTES = 16 << 10;
    private static final int MIB_PER_SECOND = 50;
    private static final int RECORDS_PER_SECOND = (int) (MIB_PER_SECOND * Backlog.MIB / RECORD_BYTES);
    /** The time from the backup's start to its first fold. */
    private static final long FIRST_FOLD_MS = 60_000;

    /** This is shorter than the default, under which the load would need 100 GiB of disk. */
    private static final int FOLD_INTERVAL_S = 150;

    private static final Duration MAX_FOLD_TIME = Duration.ofMinutes(4);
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
                            far,
                            broker.bootstrap(),
                            environment.dir,
                            environment.logs.resolve("backup.log"),
                            "--fold-interval=" + FOLD_INTERVAL_S + "s");
                    var endpoint = new Endpoint(
                            near, environment.dir.resolve("endpoint"), environment.logs.resolve("endpoint.log"))) {
                backup.await(
                        "every partition to be followed",
                        () -> near.status().getAsJsonArray("backups").asList().stream()
                                .anyMatch(each ->
                                        each.getAsJsonObject().get("partitions").getAsInt() == TOPIC.partitions()));
                backup.awaitCaughtUp();
                endpoint.start();
                var usage = new FutureTask<Void>(() -> measureUsage(results, backup, store, startedMs));
                new Thread(usage).start();
                measureLag(results, broker, endpoint, usage);
                usage.get();
                results.add(MEMORY, ColdlogBackend.NAME, ProcessMemory.of(backup.process(), "VmHWM"));
            }
        }
    }

    /** Measures the requests and the CPU time from the end of the first fold to the end of the second. */
    private static Void measureUsage(Results results, Backup backup, Store store, long startedMs) throws Exception {
        Await.until("the first bundle", () -> store.keys(MANIFESTS).size() > 1);
        awaitFold(store);
        Usage following = Usage.of(backup);
        long remainingMs = startedMs + FIRST_FOLD_MS + FOLD_INTERVAL_S * 1000 - System.currentTimeMillis();
        if (remainingMs < 10_000) {
            throw new AssertionError("the first fold ended too late to measure the time before the second");
        }
        Thread.sleep(remainingMs);
        Usage folding = Usage.of(backup);
        awaitFold(store);
        Usage folded = Usage.of(backup);
        folding.record(results, following, FOLLOWING);
        folded.record(results, folding, FOLDING);
        results.add(FOLD_RATE, ColdlogBackend.NAME, MIB_PER_SECOND * FOLD_INTERVAL_S / folded.secondsSince(folding));
        results.add(
                FOLD_REQUESTS, ColdlogBackend.NAME, (double) (folded.requests - folding.requests) / TOPIC.partitions());
        return null;
    }

    /** Waits until a fold has deleted the bundles that exist now. It polls slowly, to leave MinIO to the backup. */
    private static void awaitFold(Store store) throws Exception {
        String oldest = Collections.min(store.keys(MANIFESTS));
        Await.until("a fold", MAX_FOLD_TIME, () -> {
            Thread.sleep(1000);
            return !store.keys(MANIFESTS).contains(oldest);
        });
    }

    private static void measureLag(Results results, Broker broker, Endpoint endpoint, Future<?> until)
            throws Exception {
        List<TopicPartition> sample = TOPIC.topicPartitions().stream()
                .filter(partition -> partition.partition() % SAMPLE_STEP == 0)
                .toList();
        Map<String, Object> settings = Map.of("bootstrap.servers", endpoint.address(), "auto.offset.reset", "earliest");
        List<Long> lagsMs = new ArrayList<>();
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.assign(sample);
            var producing = new FutureTask<>(() -> produce(broker, until));
            new Thread(producing).start();
            Await.until("every sampled record", Duration.ofMinutes(10), () -> {
                var records = consumer.poll(Duration.ofMillis(100));
                long nowMs = System.currentTimeMillis();
                records.forEach(record -> lagsMs.add(nowMs - record.timestamp()));
                return producing.isDone() && lagsMs.size() == producing.get() / SAMPLE_STEP;
            });
        }
        Collections.sort(lagsMs);
        results.add(P99, ColdlogBackend.NAME, lagsMs.get(lagsMs.size() * 99 / 100) / 1e3);
    }

    /**
     * Produces until the task is done, and returns the number of records. Each has its scheduled send time as its
     * timestamp, so that a stall counts against every record it delays.
     */
    private static int produce(Broker broker, Future<?> until) {
        byte[] value = new byte[RECORD_BYTES];
        new Random(0).nextBytes(value);
        Map<String, Object> settings =
                Map.of("bootstrap.servers", broker.bootstrap(), "linger.ms", 50, "max.request.size", 8 << 20);
        int number = 0;
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            long startMs = System.currentTimeMillis();
            for (; !until.isDone() || number % SAMPLE_STEP != 0; number++) {
                long dueMs = startMs + number * 1000L / RECORDS_PER_SECOND;
                LockSupport.parkNanos(
                        Duration.ofMillis(dueMs - System.currentTimeMillis()).toNanos());
                producer.send(new ProducerRecord<>(TOPIC.name(), number % TOPIC.partitions(), dueMs, null, value));
            }
        }
        return number;
    }

    /** The backup's totals at one moment. */
    private record Usage(long nanos, long requests, Duration cpu) {
        static Usage of(Backup backup) {
            Duration cpu = backup.process().info().totalCpuDuration().orElseThrow();
            return new Usage(System.nanoTime(), Minio.PROXY.requestsWithoutParts.sum(), cpu);
        }

        double secondsSince(Usage start) {
            return NANOSECONDS.toMillis(nanos - start.nanos) / 1e3;
        }

        void record(Results results, Usage start, String phase) {
            double seconds = secondsSince(start);
            double gib = seconds * MIB_PER_SECOND / 1024;
            results.add(REQUESTS + phase, ColdlogBackend.NAME, (requests - start.requests) / seconds);
            results.add(CPU + phase, ColdlogBackend.NAME, cpu.minus(start.cpu).toMillis() / 1e3 / gib);
        }
    }
}
