package io.coldlog.bench;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;

/**
 * Reads from a new broker until its JIT compiler is nearly idle, as that of a broker in service is. The compiler would
 * otherwise take a third of a small machine during the measurements.
 */
final class JitWarmUp {
    private static final Duration TIMEOUT = Duration.ofSeconds(25);
    private static final int PASSES_PER_ROUND = 2;
    /** The share of one core below which the compiler counts as idle. */
    private static final double IDLE_SHARE = 0.1;

    private JitWarmUp() {}

    static void run(ProcessHandle broker, String bootstrap, Backlog backlog) throws IOException {
        VerifyingConsumer.warmUp(bootstrap, backlog);
        long deadline = System.nanoTime() + TIMEOUT.toNanos();
        double share;
        do {
            long startNs = System.nanoTime();
            long compiledNs = compilerNs(broker);
            try (var consumer = new VerifyingConsumer(bootstrap, backlog, Map.of())) {
                for (int pass = 0; pass < PASSES_PER_ROUND; pass++) {
                    // The broker takes different branches for one partition and for several.
                    for (int partition = 0; partition < backlog.partitions(); partition++) {
                        consumer.readAtLeast(partition, 0, backlog.records());
                    }
                    consumer.replay();
                }
            }
            share = (double) (compilerNs(broker) - compiledNs) / (System.nanoTime() - startNs);
        } while (share > IDLE_SHARE && System.nanoTime() - deadline < 0);
        System.err.printf("  the JIT compiler takes %.0f%% of a core%n", 100 * share);
    }

    /** Returns the CPU time of a JVM's compiler threads. */
    private static long compilerNs(ProcessHandle jvm) throws IOException {
        long total = 0;
        try (var threads = Files.newDirectoryStream(Path.of("/proc/" + jvm.pid(), "task"))) {
            for (Path thread : threads) {
                try {
                    if (Files.readString(thread.resolve("comm")).contains("CompilerThre")) {
                        total += Long.parseLong(
                                Files.readString(thread.resolve("schedstat")).split(" ")[0]);
                    }
                } catch (IOException threadEnded) {
                    // The compiler's threads do not end while they are busy.
                }
            }
        }
        return total;
    }
}
