package io.coldlog.bench;

import io.coldlog.harness.Dirs;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/**
 * The high-latency store that takes almost no CPU. It sends the segments of one archive from its own files, and
 * forwards all other requests to MinIO.
 */
final class CheapStore {
    static final FarStore SERVER = new FarStore(Minio.LOW_LATENCY);
    static final String ENDPOINT = SERVER.endpoint();

    /** Only segments are this large. Smaller objects, some of which change, are left to MinIO. */
    private static final long MIN_OBJECT_BYTES = Backlog.MIB;

    private static final Path SHARED_MEMORY = Path.of("/dev/shm");
    private static Map<String, Long> loaded = Map.of();

    private CheapStore() {}

    /**
     * Replaces the store's files with the segments among these objects, which are given by key and size. Downloading
     * them also brings MinIO's own files into the page cache.
     */
    static void load(Map<String, Long> objects) throws IOException, InterruptedException {
        if (objects.equals(loaded)) {
            return;
        }
        SERVER.files.clear();
        List<String> keys = objects.keySet().stream()
                .filter(key -> objects.get(key) >= MIN_OBJECT_BYTES)
                .toList();
        // Files in memory are neither written back nor evicted during a measurement.
        boolean fitsInMemory = SHARED_MEMORY.toFile().getUsableSpace()
                > keys.stream().mapToLong(objects::get).sum();
        Path parent = fitsInMemory ? SHARED_MEMORY : Path.of(System.getProperty("java.io.tmpdir"));
        Path dir = Files.createTempDirectory(parent, "coldlog-bench");
        try {
            Minio.download(keys, dir);
            SERVER.files.open(dir);
        } finally {
            Dirs.delete(dir);
        }
        loaded = objects;
    }
}
