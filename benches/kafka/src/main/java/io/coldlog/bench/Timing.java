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
record Timing(long bytes, double seconds, double cpuSeconds, Traffic traffic) {
    private static final long MAX_TOUCHED_BYTES = 4096 * Backlog.MIB;

    interface Work {
        void run() throws Exception;
    }

    /** Runs and times the work. The CPU time is the total for {@code processes}. */
    static Timing of(long bytes, List<ProcessHandle> processes, Work work) throws Exception {
        sync();
        Traffic before = Traffic.settled();
        touchMemory(Math.min(bytes + bytes / 4, MAX_TOUCHED_BYTES));
        Timing timing = withoutTraffic(bytes, processes, work);
        return new Timing(
                bytes, timing.seconds, timing.cpuSeconds, Traffic.settled().since(before));
    }

    /** Times work that neither writes files nor downloads, and so needs no preparation. The traffic is null. */
    static Timing withoutTraffic(long bytes, List<ProcessHandle> processes, Work work) throws Exception {
        double cpu = cpu(processes);
        long start = System.nanoTime();
        work.run();
        double seconds = (System.nanoTime() - start) / 1e9;
        return new Timing(bytes, seconds, cpu(processes) - cpu, null);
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

    /** Fails unless all the bytes were downloaded, which shows that the caches were cold and traffic is counted. */
    Timing requireDownloaded() {
        if (traffic.sentBytes() < bytes || traffic.gets() == 0) {
            throw new AssertionError("a cold read of " + bytes + " bytes had only " + traffic);
        }
        return this;
    }

    /** Fails unless the cheap store sent the segments from its own files, and did not leave them to MinIO. */
    void requireCheapStore() {
        if (traffic.cheapBytes() < 0.99 * bytes) {
            throw new AssertionError("MinIO served a read of " + bytes + " bytes from the cheap store: " + traffic);
        }
    }

    /** Returns the bytes that were downloaded for each byte that was read. */
    double downloadedShare() {
        return traffic.sentBytes() / bytes;
    }

    double cpuPerGib() {
        return perGib(cpuSeconds);
    }

    /** Returns the throughput in MiB per second. */
    double rate() {
        return bytes / seconds / Backlog.MIB;
    }

    double perGib(double amount) {
        return amount * 1024 * Backlog.MIB / bytes;
    }
}
