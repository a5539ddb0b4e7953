package io.coldlog.bench;

import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.IntStream;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * The {@code producer} part: measures a fixed-rate producer's latency without tiering, and during a rate-limited
 * upload.
 */
record ProducerPart(BenchEnvironment environment, Results results) {
    static final String P99 = "Producer p99 latency during an upload to high-latency MinIO, ms";

    private static final int RECORDS_PER_SECOND = 5000;
    private static final int SECONDS = 15;
    private static final String TOPIC = "live";

    void run(Backlog backlog) throws Exception {
        environment.restore(environment.snapshot);
        BrokerRun untiered = new BrokerRun(environment, new LocalDisk(), Minio.LOW_LATENCY, SocketBuffers.SYSTEM);
        warmUp(untiered.broker);
        results.add(P99, Results.LOCAL, p99(untiered.broker, RECORDS_PER_SECOND, SECONDS));
        untiered.kill();

        // The rate is low enough for the upload to outlast the producer.
        long rate = Math.min(50 * Backlog.MIB, backlog.bytes() / SECONDS / 2);
        ColdlogBackend limited = new ColdlogBackend(environment, "[upload]\nrate = '" + rate + "B/s'");
        Minio.empty();
        BrokerRun tiered = BrokerRun.onNewArchive(environment, limited, Minio.HIGH_LATENCY, List.of(backlog));
        warmUp(tiered.broker);
        double idle = Minio.receivedBytes();
        tiered.beginUpload(backlog);
        Await.until("the upload to begin", () -> Minio.receivedBytes() > idle + Backlog.MIB);
        double before = Minio.receivedBytes();
        results.add(P99, ColdlogBackend.NAME, p99(tiered.broker, RECORDS_PER_SECOND, SECONDS));
        double uploaded = Minio.receivedBytes() - before;
        if (uploaded < 0.8 * rate * SECONDS || tiered.isUploaded(backlog)) {
            throw new AssertionError("the upload did not keep to its rate: it sent " + uploaded + " bytes");
        }
        tiered.kill();
    }

    private static void warmUp(Broker broker) throws Exception {
        new Backlog(TOPIC, 1, 0).create(broker);
        p99(broker, 10 * RECORDS_PER_SECOND, 10);
        Timing.sync();
    }

    /**
     * Returns the p99 latency in ms. Each record is timed from its scheduled send time, so that a stall counts against
     * every record it delays.
     */
    private static double p99(Broker broker, int rate, int seconds) {
        var latencies = new AtomicLongArray(rate * seconds);
        try (var producer = Backlog.producer(broker)) {
            producer.partitionsFor(TOPIC);
            long start = System.nanoTime();
            for (int number = 0; number < latencies.length(); number++) {
                int at = number;
                long due = start + number * 1_000_000_000L / rate;
                LockSupport.parkNanos(due - System.nanoTime());
                producer.send(
                        new ProducerRecord<>(TOPIC, RecordValues.NOISE.array(0, number)),
                        (sent, error) -> latencies.set(at, error == null ? System.nanoTime() - due : Long.MAX_VALUE));
            }
        }
        long[] sorted =
                IntStream.range(0, latencies.length()).mapToLong(latencies::get).toArray();
        Arrays.sort(sorted);
        if (sorted[sorted.length - 1] == Long.MAX_VALUE) {
            throw new AssertionError("the broker refused a record");
        }
        return sorted[sorted.length * 99 / 100] / 1e6;
    }
}
