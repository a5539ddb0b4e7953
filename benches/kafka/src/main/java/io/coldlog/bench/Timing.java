package io.coldlog.bench;

import static java.nio.file.StandardOpenOption.DELETE_ON_CLOSE;
import static java.nio.file.StandardOpenOption.READ;
import static java.nio.file.StandardOpenOption.WRITE;

import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.util.List;

/** The elapsed time, CPU time and store traffic of one step that moves a known number of bytes. */
record Timing(long bytes, double seconds, double cpuSeconds, Minio.Traffic traffic) {
    private static final long MAX_TOUCHED_BYTES = 4096 * Backlog.MIB;

    interface Work {
        void run() throws Exception;
    }

    /** Runs and times the work. The CPU time is the total for {@code processes}. */
    static Timing of(long bytes, List<ProcessHandle> processes, Work work) throws Exception {
        sync();
        Minio.Traffic before = Minio.traffic();
        touchMemory(Math.min(bytes + bytes / 4, MAX_TOUCHED_BYTES));
        double cpu = cpu(processes);
        long start = System.nanoTime();
        work.run();
        double seconds = (System.nanoTime() - start) / 1e9;
        return new Timing(bytes, seconds, cpu(processes) - cpu, Minio.traffic().since(before));
    }

    /** Flushes dirty pages, so that an earlier step's writes are not charged to the next. */
    static void sync() throws IOException, InterruptedException {
        new ChildProcess(
                        "sync",
                        new ProcessBuilder("sync"),
                        Project.logs("bench").resolve("sync.log"))
                .awaitSuccess();
    }

    /**
     * Fills and frees some page cache just before a timing. A virtual machine may return free memory to its host, and
     * the first use of such a page costs many times the write. The broker's heap is touched in advance, so this gives
     * the page cache the same treatment.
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

    /** Fails unless all the bytes were downloaded, which shows that the caches were cold and MinIO counts traffic. */
    Timing requireDownloaded() {
        if (traffic.sentBytes() < bytes || traffic.gets() == 0) {
            throw new AssertionError("a cold read of " + bytes + " bytes had only " + traffic);
        }
        return this;
    }

    /** Returns the throughput in MiB per second. */
    double rate() {
        return bytes / seconds / Backlog.MIB;
    }

    double perGib(double amount) {
        return amount * 1024 * Backlog.MIB / bytes;
    }
}
