package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Await;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests that the broker reads the sidecar's disk cache directly, and falls back when the files are damaged. */
class CacheFilesTest extends BrokerTest {
    @Test
    void aWarmReplayBypassesTheSidecarUnlessTheFilesAreDamaged() throws Exception {
        Topic topic = topic("cache-files");
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.offload();
        long bytes = archive.run("cat", topic.name(), "--format", "raw").length;
        Path cache = stack.sidecar().dataDir().resolve("cache");
        stack.sidecar().kill();
        Dirs.delete(cache);
        stack.startSidecar();
        Replay.assertAllRecords(topic, records);
        Await.until("the disk cache to fill", () -> size(cache) >= bytes);

        stack.startSidecar();
        long before = readBySidecar();
        Replay.assertAllRecords(topic, records);
        long read = readBySidecar() - before;
        assertTrue(read < bytes / 2, () -> "the sidecar read " + read + " of " + bytes + " bytes");

        for (Path path : Dirs.files(cache)) {
            try (var file = new RandomAccessFile(path.toFile(), "rw")) {
                file.seek(file.length() / 2);
                int original = file.read();
                file.seek(file.length() / 2);
                file.write(~original);
            }
        }
        Replay.assertAllRecords(topic, records);
    }

    private static long size(Path dir) {
        return Dirs.files(dir).stream()
                .mapToLong(file -> file.toFile().length())
                .sum();
    }

    private long readBySidecar() throws IOException {
        Path counters =
                Path.of("/proc", String.valueOf(stack.sidecar().process().pid()), "io");
        return Long.parseLong(Files.readAllLines(counters).get(0).replace("rchar: ", ""));
    }
}
