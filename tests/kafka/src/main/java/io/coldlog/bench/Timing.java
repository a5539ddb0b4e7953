package io.coldlog.bench;

import static java.nio.file.StandardOpenOption.DELETE_ON_CLOSE;
import static java.nio.file.StandardOpenOption.READ;
import static java.nio.file.StandardOpenOption.WRITE;

import io.coldlog.harness.Child;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.util.List;

/** What it took to move some bytes. */
record Timing(long bytes, double seconds, double cpuSeconds, Minio.Traffic traffic) {
    private static final long MOST_TOUCHED = 4096 * Backlog.MIB;

    interface Work {
        void run() throws Exception;
    }

    /** CPU is that of {@code processes}. */
    static Timing of(long bytes, List<ProcessHandle> processes, Work work) throws Exception {
        sync();
        Minio.Traffic before = Minio.traffic();
        touchMemory(Math.min(bytes + bytes / 4, MOST_TOUCHED));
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

    /**
     * A virtual machine may give its free memory back to its host, and then the first use of a page costs many times the
     * write. The broker's heap is spared that, so the page cache is too: by filling and freeing some, just before.
     */
    private static void touchMemory(long bytes) throws IOException {
        try (var holes = FileChannel.open(Files.createTempFile("coldlog-bench", null), READ, WRITE, DELETE_ON_CLOSE)) {
            holes.write(ByteBuffer.allocate(1), bytes);
            for (var buffer = ByteBuffer.allocate(1 << 20); holes.read(buffer.clear()) > 0; ) {}
        }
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
