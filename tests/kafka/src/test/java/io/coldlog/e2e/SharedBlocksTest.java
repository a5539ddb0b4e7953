package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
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
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executors;
import org.junit.jupiter.api.Test;

/** Tests that a broker reads the right records while the blocks that the sidecar shares with it change or vanish. */
class SharedBlocksTest extends CustomConfigTest {
    private static final int SEGMENT_MIB = 12;

    private Topic topic;
    private List<Entry> records;

    private interface Fault {
        void inject() throws Exception;
    }

    @Override
    boolean expectsFailedCalls() {
        return true;
    }

    @Test
    void anEncryptedTopicIsReadFromSharedMemoryWhichEndsWithTheSidecar() throws Exception {
        restartWith(newKey("shared") + rule("shared-memory", "encryption_key = 'shared'", "compression = 'zstd'"));
        tier("shared-memory");
        Await.until("the broker to receive the shared memory", () -> {
            Replay.assertAllRecords(topic, records);
            return sharedMemories() == 1;
        });
        long before = sentBySidecar();
        Replay.assertAllRecords(topic, records);
        long sent = sentBySidecar() - before;
        assertTrue(sent < records.size() * 1024L / 2, () -> "the sidecar sent " + sent + " bytes");

        readDuring(() -> {
            stack.sidecar().kill();
            Await.until("the broker to close the shared memory", () -> sharedMemories() == 0);
            stack.startSidecar();
        });
        topic.delete();
    }

    @Test
    void readersGetTheRightRecordsWhileTheyCompeteForFewSlots() throws Exception {
        restartWith(SMALL_CACHE);
        tier("reused-slots");
        var threads = Executors.newCachedThreadPool();
        try {
            List<CompletableFuture<Void>> readers = new ArrayList<>();
            for (int from = 0; from < records.size(); from += records.size() / 6) {
                int first = from;
                readers.add(CompletableFuture.runAsync(
                        () -> Replay.assertFrom(topic, first, records.subList(first, records.size()), Map.of()),
                        threads));
            }
            readers.forEach(CompletableFuture::join);
        } finally {
            threads.shutdownNow();
        }
        assertEquals(List.of(), failedCalls(broker, mark));
    }

    @Test
    void cacheFilesMayBeTruncatedDamagedOrDeletedUnderAReader() throws Exception {
        String diskOnly = "[cache]\nmemory = '4MiB'\n";
        restartWith(diskOnly);
        tier("damaged-files");
        Path cache = stack.sidecar().dataDir().resolve("cache");
        for (Fault fault : List.<Fault>of(
                () -> changeFiles(cache, true), () -> changeFiles(cache, false), () -> Dirs.delete(cache))) {
            Replay.assertAllRecords(topic, records);
            assertFalse(Dirs.files(cache).isEmpty());
            readDuring(fault);
        }
        assertEquals(List.of(), failedCalls(broker, mark));
    }

    private void tier(String name) throws Exception {
        topic = Topic.create(broker, name, Map.of("segment.bytes", String.valueOf(SEGMENT_MIB << 20)));
        records = Workload.produce(topic, 2 * SEGMENT_MIB << 10);
        topic.offload();
    }

    /** Reads the topic, and injects a fault once the plugin is prefetching blocks for the reader. */
    private void readDuring(Fault fault) {
        List<Entry> read = new ArrayList<>();
        Replay.forEach(topic, 0, Map.of(), entry -> {
            read.add(entry);
            if (read.size() == SEGMENT_MIB * 1024 / 2) {
                try {
                    fault.inject();
                } catch (Exception e) {
                    throw new AssertionError(e);
                }
            }
        });
        assertTrue(records.equals(read), "the consumer got other records than were produced");
        assertTrue(broker.process().isAlive());
    }

    private static void changeFiles(Path cache, boolean truncates) throws IOException {
        for (Path path : Dirs.files(cache)) {
            try (var file = new RandomAccessFile(path.toFile(), "rw")) {
                if (truncates) {
                    file.setLength(file.length() / 2);
                } else {
                    file.seek(file.length() / 2);
                    file.writeBytes("damage");
                }
            }
        }
    }

    private long sharedMemories() throws IOException {
        long count = 0;
        try (var descriptors =
                Files.newDirectoryStream(Path.of("/proc/" + broker.process().pid(), "fd"))) {
            for (Path descriptor : descriptors) {
                try {
                    count += Files.readSymbolicLink(descriptor).toString().contains("coldlog-blocks") ? 1 : 0;
                } catch (NoSuchFileException closedMeanwhile) {
                    // A descriptor that is closed does not count.
                }
            }
        }
        return count;
    }

    private long sentBySidecar() throws IOException {
        Path counters = Path.of("/proc/" + stack.sidecar().process().pid(), "io");
        return Long.parseLong(Files.readAllLines(counters).get(1).replace("wchar: ", ""));
    }
}
