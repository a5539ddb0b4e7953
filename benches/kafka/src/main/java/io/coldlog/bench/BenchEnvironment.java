package io.coldlog.bench;

import io.coldlog.harness.Broker;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Stream;

/**
 * The benchmark's broker, and a snapshot of its log directory. Each backend starts from that snapshot, so all get the
 * same bytes.
 */
final class BenchEnvironment implements AutoCloseable {
    /**
     * The flags that Kafka's documentation recommends, with enough heap for a peer's cache. The heap is touched before
     * any timing starts.
     */
    private static final List<String> JVM_FLAGS = List.of(
            "-Xms8g",
            "-Xmx8g",
            "-XX:+UseG1GC",
            "-XX:MaxGCPauseMillis=20",
            "-XX:G1HeapRegionSize=16M",
            "-XX:MaxInlineLevel=15",
            "-XX:+UseTransparentHugePages",
            "-XX:+AlwaysPreTouch");

    /** The flags for producing, which is not measured. The broker starts sooner with them. */
    private static final List<String> QUICK_JVM_FLAGS =
            List.of("-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1");

    /** It has as many partitions as a measured topic, and exceeds coldlog's memory cache, so that it runs the same code. */
    final Backlog warmUp = new Backlog("warm-up", 8, 320 * Backlog.MIB);

    final Path dir = Files.createTempDirectory("coldlog-bench").toRealPath();
    final Path logs = Project.logs("bench");
    final Path snapshot = dir.resolve("snapshot");
    final Broker broker;
    /** The closed segments, relative to the log directory. They never change, so hard links can share them. */
    private final Set<Path> closedLogs = new HashSet<>();

    BenchEnvironment() throws Exception {
        Dirs.delete(logs);
        broker = new Broker(Project.kafkaVersion(), dir.resolve("broker"), logs.resolve("broker.log"), Map.of());
    }

    /** Produces the backlogs with tiering off, and saves the log directory as the snapshot. */
    void produce(List<Backlog> backlogs) throws Exception {
        broker.useJvmFlags(QUICK_JVM_FLAGS);
        start(Backend.UNTIERED, SocketBuffers.SYSTEM);
        broker.useJvmFlags(JVM_FLAGS);
        warmUp.produce(broker);
        for (Backlog backlog : backlogs) {
            backlog.produce(broker);
        }
        broker.stop();
        Files.move(broker.logDir(), snapshot);
        Stream.concat(Stream.of(warmUp), backlogs.stream())
                .flatMap(backlog -> backlog.logs(snapshot).stream())
                .forEach(log -> closedLogs.add(snapshot.relativize(log)));
    }

    /** Restores the stopped broker's log directory from the snapshot, or from another saved log directory. */
    void restore(Path saved) throws IOException {
        Dirs.delete(broker.logDir());
        for (Path file : Dirs.files(saved)) {
            Path copy = broker.logDir().resolve(saved.relativize(file));
            Files.createDirectories(copy.getParent());
            if (closedLogs.contains(saved.relativize(file))) {
                Files.createLink(copy, file);
            } else if (!file.toString().endsWith(".deleted")) {
                Files.copy(file, copy);
            }
        }
    }

    /** Starts the broker with these plugin settings and an empty remote index cache. */
    void start(Map<String, String> plugin, SocketBuffers buffers) throws Exception {
        Dirs.delete(broker.logDir().resolve("remote-log-index-cache"));
        Map<String, String> settings = new HashMap<>(buffers.brokerSettings);
        // The tests' shorter intervals would add idle work to every backend's CPU time.
        settings.put("remote.log.manager.task.interval.ms", "1500");
        settings.put("log.retention.check.interval.ms", "1500");
        settings.put("log.segment.delete.delay.ms", "500");
        settings.put("log.cleaner.backoff.ms", "15000");
        settings.putAll(plugin);
        broker.configure(settings);
        broker.start();
    }

    @Override
    public void close() throws IOException {
        broker.close();
        Dirs.delete(dir);
    }
}
