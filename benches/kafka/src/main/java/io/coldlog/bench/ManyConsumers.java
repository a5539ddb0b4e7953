package io.coldlog.bench;

import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;

/**
 * Runs many consumers at once, each at a different offset. They run in a separate JVM, because their fetches would not
 * fit in the benchmark's heap.
 */
public final class ManyConsumers {
    static final int CONSUMERS = 200;
    /** The most records that each consumer reads, which is enough fetches to trigger read-ahead. */
    private static final long MAX_RECORDS = 8192;

    private ManyConsumers() {}

    /** Starts the consumers' JVM and waits for it to finish. */
    static void read(String bootstrap, Backlog backlog, Path log) throws IOException, InterruptedException {
        ProcessBuilder builder = new ProcessBuilder(
                Project.java(),
                "-Xmx2g",
                "-XX:+UseSerialGC",
                "-cp",
                System.getProperty("java.class.path"),
                ManyConsumers.class.getName(),
                bootstrap,
                backlog.name(),
                String.valueOf(backlog.partitions()),
                String.valueOf(backlog.bytes()));
        new ChildProcess(CONSUMERS + " consumers", builder, log).awaitSuccess();
    }

    /** Runs the consumers. The arguments are the bootstrap address and the backlog's name, partitions and bytes. */
    public static void main(String[] args) throws Exception {
        Backlog backlog = new Backlog(args[1], Integer.parseInt(args[2]), Long.parseLong(args[3]));
        int consumersPerPartition = (CONSUMERS + backlog.partitions() - 1) / backlog.partitions();
        long share = backlog.records() / consumersPerPartition;
        // All consumers connect before any of them reads, and stay connected until the process ends.
        List<Callable<Void>> consumers = new ArrayList<>();
        for (int number = 0; number < CONSUMERS; number++) {
            VerifyingConsumer reader = new VerifyingConsumer(args[0], backlog, Map.of());
            int partition = number % backlog.partitions();
            long offset = number / backlog.partitions() * share;
            consumers.add(() -> {
                reader.readAtLeast(partition, offset, Math.min(share, MAX_RECORDS));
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
