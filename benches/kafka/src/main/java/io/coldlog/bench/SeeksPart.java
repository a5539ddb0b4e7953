package io.coldlog.bench;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;

/**
 * The {@code first-record} and {@code seeks} parts: measure seeks, concurrent consumers and stalled requests, on
 * high-latency MinIO.
 */
record SeeksPart(BenchEnvironment environment, Results results) {
    static final String FIRST_RECORD = "Time to the first record after a cold seek, high-latency MinIO, ms";
    static final String RANDOM = "Bytes downloaded per byte read: random seeks";
    static final String FAN_OUT = "Bytes downloaded per byte stored: 32 consumers";
    static final String SLOW_TAIL = "Cold replay from high-latency MinIO when some requests stall, MiB/s";

    static final String SLOWEST_SEEK = "Slowest random seek when some requests stall, ms";

    private static final int SEEKS = 64;
    private static final int CONSUMERS = 32;
    /** Slightly fewer records than one fetch returns, since a consumer that has used up a fetch sends another. */
    private static final String RECORDS_PER_SEEK = "960";

    /** Measures only the time to the first record. */
    void firstRecord(Contestant contestant, Backlog sought) throws Exception {
        contestant.withBroker(Minio.HIGH_LATENCY, SocketBuffers.SYSTEM, brokerRun -> {
            try (var consumer = consumer(brokerRun, sought)) {
                coldSeeks(consumer, contestant.name(), sought, new Random(0));
            }
        });
    }

    /** Measures the time to the first record, and then all the other rows. */
    void run(Contestant contestant, Backlog scanned, Backlog sought, Backlog shared) throws Exception {
        String name = contestant.name();
        contestant.withBroker(Minio.HIGH_LATENCY, SocketBuffers.SYSTEM, brokerRun -> {
            Random random = new Random(0);
            try (var consumer = consumer(brokerRun, sought)) {
                coldSeeks(consumer, name, sought, random);
                results.add(FAN_OUT, name, fanOut(brokerRun, shared));
                Minio.PROXY.setSlowTail(true);
                randomSeeks(consumer, name, sought, random);
            }
            results.add(SLOW_TAIL, name, brokerRun.replayCold(scanned).rate());
            Minio.PROXY.setSlowTail(false);
            ProcessMemory.recordSidecar(results, contestant.backend, "replaying to 32 consumers, and seeking", "VmHWM");
        });
    }

    private static VerifyingConsumer consumer(BrokerRun brokerRun, Backlog backlog) {
        return new VerifyingConsumer(
                brokerRun.broker.bootstrap(), backlog, Map.of("max.poll.records", RECORDS_PER_SEEK));
    }

    /** Seeks once into each segment, so that its indexes are cold too. */
    private void coldSeeks(VerifyingConsumer consumer, String name, Backlog backlog, Random random) throws Exception {
        Timing.sync();
        Measurements millis = new Measurements();
        for (Path log : backlog.logs(environment.snapshot)) {
            long base = Long.parseLong(log.getFileName().toString().replace(".log", ""));
            int partition = Integer.parseInt(log.getParent().toString().replaceAll(".*-", ""));
            long offset = base + random.nextLong(Files.size(log) / RecordValues.BYTES * 9 / 10);
            // Wait for the downloads that the previous seek triggered.
            Traffic.settled();
            long start = System.nanoTime();
            consumer.readAt(partition, offset);
            millis.add((System.nanoTime() - start) / 1e6);
        }
        System.err.println("  the cold seeks, ms: " + millis);
        results.add(FIRST_RECORD, name, millis.median());
    }

    private void randomSeeks(VerifyingConsumer consumer, String name, Backlog backlog, Random random) throws Exception {
        Traffic before = Traffic.settled();
        Measurements millis = new Measurements();
        long records = 0;
        for (int seek = 0; seek < SEEKS; seek++) {
            long start = System.nanoTime();
            records += consumer.readAt(random.nextInt(backlog.partitions()), random.nextLong(backlog.records() - 2000));
            millis.add((System.nanoTime() - start) / 1e6);
        }
        results.add(SLOWEST_SEEK, name, millis.max());
        results.add(RANDOM, name, Traffic.settled().since(before).sentBytes() / records / RecordValues.BYTES);
    }

    private double fanOut(BrokerRun brokerRun, Backlog backlog) throws Exception {
        Callable<Void> replay = () -> {
            try (var consumer = new VerifyingConsumer(brokerRun.broker.bootstrap(), backlog, Map.of())) {
                consumer.replay();
            }
            return null;
        };
        var threads = Executors.newFixedThreadPool(CONSUMERS);
        try {
            Timing all = Timing.of(backlog.logBytes(environment.snapshot), List.of(), () -> {
                for (var consumer : threads.invokeAll(Collections.nCopies(CONSUMERS, replay))) {
                    consumer.get();
                }
            });
            return all.requireDownloaded().downloadedShare();
        } finally {
            threads.shutdownNow();
        }
    }
}
