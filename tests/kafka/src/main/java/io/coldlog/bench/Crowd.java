package io.coldlog.bench;

import io.coldlog.harness.Child;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;

/** Many consumers at once, each at its own place. Their fetches outgrow the benchmark's heap, so they get a JVM. */
public final class Crowd {
    static final int CONSUMERS = 200;
    /** Enough fetches each to set off read-ahead. */
    private static final long MOST_RECORDS = 8192;

    private Crowd() {}

    static void read(String bootstrap, Backlog backlog, Path log) throws IOException, InterruptedException {
        ProcessBuilder builder = new ProcessBuilder(
                Project.java(),
                "-Xmx2g",
                "-XX:+UseSerialGC",
                "-cp",
                System.getProperty("java.class.path"),
                Crowd.class.getName(),
                bootstrap,
                backlog.name(),
                String.valueOf(backlog.partitions()),
                String.valueOf(backlog.bytes()));
        new Child(CONSUMERS + " consumers", builder, log).awaitSuccess();
    }

    public static void main(String[] args) throws Exception {
        Backlog backlog = new Backlog(args[1], Integer.parseInt(args[2]), Long.parseLong(args[3]));
        int inPartition = (CONSUMERS + backlog.partitions() - 1) / backlog.partitions();
        long share = backlog.records() / inPartition;
        // All connect before any reads, and stay until the process ends.
        List<Callable<Void>> consumers = new ArrayList<>();
        for (int number = 0; number < CONSUMERS; number++) {
            Reads reads = new Reads(args[0], backlog, Map.of());
            int partition = number % backlog.partitions();
            long offset = number / backlog.partitions() * share;
            consumers.add(() -> {
                reads.readAtLeast(partition, offset, Math.min(share, MOST_RECORDS));
                return null;
            });
        }
        var threads = Executors.newFixedThreadPool(CONSUMERS);
        try {
            for (var consumer : threads.invokeAll(consumers)) {
                consumer.get();
            }
        } finally {
            threads.shutdownNow();
        }
    }
}
