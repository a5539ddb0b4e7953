package io.coldlog.bench;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;

/** The {@code seeks} part: measures seeks, concurrent consumers and stalled requests, on the high-latency store. */
record SeeksPart(BenchEnvironment environment, Results results) {
    static final String FIRST_RECORD = "Time to the first record after a cold seek, high-latency store, ms";
    static final String RANDOM = "Bytes downloaded per byte read: random seeks";
    static final String FAN_OUT = "Bytes downloaded per byte stored: 32 consumers";
    static final String SLOW_TAIL = "Cold replay from the high-latency store when some requests stall, MiB/s";

    static final String SLOWEST_SEEK = "Slowest random seek when some requests stall, ms";

    private static final int SEEKS = 64;
    private static final int CONSUMERS = 32;
    /** Slightly fewer records than one fetch returns, since a consumer that has used up a fetch sends another. */
    private static final String RECORDS_PER_SEEK = "960";

    /** Runs the part. {@code scanned} and {@code sought} must already be archived. */
    void run(Backend backend, Backlog scanned, Backlog sought, Backlog shared) throws Exception {
        BrokerRun brokerRun = new BrokerRun(environment, backend, Minio.HIGH_LATENCY);
        brokerRun.archive(shared);
        brokerRun.warmUp();
        results.add(FAN_OUT, backend.name(), fanOut(brokerRun, shared));
        seek(brokerRun, backend.name(), sought);
        results.add(SLOW_TAIL, backend.name(), brokerRun.replayCold(scanned).rate());
        new ReplayPart(environment, results).recordMemory(backend, "replaying to 32 consumers, and seeking", "VmHWM");
        Files.delete(Minio.SLOW_TAIL);
        brokerRun.end();
    }

    /** Measures cold seeks, and then random seeks while some requests stall. Leaves the stalls enabled. */
    private void seek(BrokerRun brokerRun, String name, Backlog backlog) throws Exception {
        Random random = new Random(0);
        try (var consumer = new VerifyingConsumer(
                brokerRun.broker.bootstrap(), backlog, Map.of("max.poll.records", RECORDS_PER_SEEK))) {
            Timing.sync();
            Measurements millis = new Measurements();
            // Seek once into each segment, so that its indexes are cold too.
            for (Path log : backlog.logs(environment.snapshot)) {
                long base = Long.parseLong(log.getFileName().toString().replace(".log", ""));
                int partition = Integer.parseInt(log.getParent().toString().replaceAll(".*-", ""));
                long offset = base + random.nextLong(Files.size(log) / Backlog.VALUE_BYTES * 9 / 10);
                // Wait for the downloads that the previous seek triggered.
                Minio.traffic();
                long start = System.nanoTime();
                consumer.readAt(partition, offset);
                millis.add((System.nanoTime() - start) / 1e6);
            }
            results.add(FIRST_RECORD, name, millis.median());

            Minio.Traffic before = Minio.traffic();
            Files.createFile(Minio.SLOW_TAIL);
            Measurements slowed = new Measurements();
            long records = 0;
            for (int seek = 0; seek < SEEKS; seek++) {
                long start = System.nanoTime();
                records += consumer.readAt(
                        random.nextInt(backlog.partitions()), random.nextLong(backlog.records() - 2000));
                slowed.add((System.nanoTime() - start) / 1e6);
            }
            results.add(SLOWEST_SEEK, name, slowed.max());
            results.add(RANDOM, name, Minio.traffic().since(before).sentBytes() / records / Backlog.VALUE_BYTES);
        }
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
            return all.requireDownloaded().traffic().sentBytes() / all.bytes();
        } finally {
            threads.shutdownNow();
        }
    }
}
