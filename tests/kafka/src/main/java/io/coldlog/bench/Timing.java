package io.coldlog.bench;

import io.coldlog.harness.Child;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.util.List;

/** What it took to move some bytes. */
record Timing(long bytes, double seconds, double cpuSeconds, Minio.Traffic traffic) {
    interface Work {
        void run() throws Exception;
    }

    /** CPU is that of {@code processes}. */
    static Timing of(long bytes, List<ProcessHandle> processes, Work work) throws Exception {
        sync();
        Minio.Traffic before = Minio.traffic();
        double cpu = cpu(processes);
        long start = System.nanoTime();
        work.run();
        double seconds = (System.nanoTime() - start) / 1e9;
        return new Timing(bytes, seconds, cpu(processes) - cpu, Minio.traffic().since(before));
    }

    /** An earlier step's dirty pages would otherwise be written out during the next. */
    static void sync() throws IOException, InterruptedException {
        new Child("sync", new ProcessBuilder("sync"), Project.logs("bench").resolve("sync.log")).awaitSuccess();
    }

    private static double cpu(List<ProcessHandle> processes) {
        return processes.stream()
                .mapToDouble(process ->
                        process.info().totalCpuDuration().orElseThrow().toNanos() / 1e9)
                .sum();
    }

    /** Fails if a cache was not cold, or the store does not count. */
    Timing downloaded() {
        if (traffic.sentBytes() < bytes || traffic.gets() == 0) {
            throw new AssertionError("a cold read of " + bytes + " bytes had only " + traffic);
        }
        return this;
    }

    /** In MiB a second. */
    double rate() {
        return bytes / seconds / Backlog.MIB;
    }

    double perGib(double amount) {
        return amount * 1024 * Backlog.MIB / bytes;
    }
}
