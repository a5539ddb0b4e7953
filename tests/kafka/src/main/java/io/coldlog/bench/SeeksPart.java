package io.coldlog.bench;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;

/** Readers other than one steady scan, and a store other than a steady one. All are far. */
record SeeksPart(Stage stage, Results results) {
    static final String FIRST_RECORD = "First record after a cold seek, far, ms";
    static final String RANDOM = "Downloaded for each byte read: random seeks";
    static final String FAN_OUT = "Downloaded for each byte stored: 32 consumers";
    static final String SLOW_TAIL = "Replay, cold, far, MiB/s with a slow tail";

    static final String SLOWEST_SEEK = "Slowest random seek with a slow tail, ms";

    private static final int SEEKS = 64;
    private static final int CONSUMERS = 32;
    /** Just under what one fetch brings, since a consumer that has used up a fetch sends the next. */
    private static final String RECORDS_A_SEEK = "960";

    /** The first two backlogs are archived already. */
    void run(Contestant contestant, Backlog scanned, Backlog sought, Backlog shared) throws Exception {
        Turn turn = new Turn(stage, contestant, Minio.FAR);
        turn.archive(shared);
        turn.warmUp();
        results.add(FAN_OUT, contestant.name(), fanOut(turn, shared));
        seek(turn, contestant.name(), sought);
        results.add(SLOW_TAIL, contestant.name(), turn.replayCold(scanned).rate());
        new ReplayPart(stage, results).memory(contestant, "replaying to 32 consumers, and seeking", "VmHWM");
        Files.delete(Minio.SLOW_TAIL);
        turn.end();
    }

    /** Leaves the slow tail on. */
    private void seek(Turn turn, String name, Backlog backlog) throws Exception {
        Random random = new Random(0);
        try (var reads = new Reads(turn.broker.bootstrap(), backlog, Map.of("max.poll.records", RECORDS_A_SEEK))) {
            Timing.sync();
            Samples millis = new Samples();
            // Once in each segment, so that its indexes are cold too.
            for (Path log : backlog.logs(stage.snapshot)) {
                long base = Long.parseLong(log.getFileName().toString().replace(".log", ""));
                int partition = Integer.parseInt(log.getParent().toString().replaceAll(".*-", ""));
                long offset = base + random.nextLong(Files.size(log) / Backlog.VALUE_BYTES * 9 / 10);
                // Whatever the last seek set off has ended.
                Minio.traffic();
                long start = System.nanoTime();
                reads.readAt(partition, offset);
                millis.add((System.nanoTime() - start) / 1e6);
            }
            results.add(FIRST_RECORD, name, millis.median());

            Minio.Traffic before = Minio.traffic();
            Files.createFile(Minio.SLOW_TAIL);
            Samples slowed = new Samples();
            long records = 0;
            for (int seek = 0; seek < SEEKS; seek++) {
                long start = System.nanoTime();
                records +=
                        reads.readAt(random.nextInt(backlog.partitions()), random.nextLong(backlog.records() - 2000));
                slowed.add((System.nanoTime() - start) / 1e6);
            }
            results.add(SLOWEST_SEEK, name, slowed.max());
            results.add(RANDOM, name, Minio.traffic().since(before).sentBytes() / records / Backlog.VALUE_BYTES);
        }
    }

    private double fanOut(Turn turn, Backlog backlog) throws Exception {
        Callable<Void> replay = () -> {
            try (var reads = new Reads(turn.broker.bootstrap(), backlog, Map.of())) {
                reads.replay();
            }
            return null;
        };
        var threads = Executors.newFixedThreadPool(CONSUMERS);
        try {
            Timing all = Timing.of(backlog.logBytes(stage.snapshot), List.of(), () -> {
                for (var consumer : threads.invokeAll(Collections.nCopies(CONSUMERS, replay))) {
                    consumer.get();
                }
            });
            return all.downloaded().traffic().sentBytes() / all.bytes();
        } finally {
            threads.shutdownNow();
        }
    }
}
