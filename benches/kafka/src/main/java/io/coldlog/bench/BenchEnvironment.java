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

    final Backlog warmUp = new Backlog("warm-up", 2, 128 * Backlog.MIB);
    final Path dir = Files.createTempDirectory("coldlog-bench").toRealPath();
    final Path logs = Project.logs("bench");
    final Path snapshot = dir.resolve("snapshot");
    final Broker broker;
    private final Set<Path> closedLogs = new HashSet<>();

    BenchEnvironment() throws Exception {
        Dirs.delete(logs);
        broker = new Broker(Project.kafkaVersion(), dir.resolve("broker"), logs.resolve("broker.log"), Map.of());
        broker.useJvmFlags(JVM_FLAGS);
    }

    /** Produces the backlogs with tiering off, and saves the log directory as the snapshot. */
    void produce(List<Backlog> backlogs) throws Exception {
        start(Backend.UNTIERED);
        warmUp.produce(broker);
        for (Backlog backlog : backlogs) {
            backlog.produce(broker);
        }
        broker.stop();
        Files.move(broker.logDir(), snapshot);
        closedLogs.addAll(warmUp.logs(snapshot));
        backlogs.forEach(backlog -> closedLogs.addAll(backlog.logs(snapshot)));
    }

    /** Restores the stopped broker's log directory from the snapshot. */
    void reset() throws IOException {
        Dirs.delete(broker.logDir());
        for (Path file : Dirs.files(snapshot)) {
            Path copy = broker.logDir().resolve(snapshot.relativize(file));
            Files.createDirectories(copy.getParent());
            if (closedLogs.contains(file)) {
                Files.createLink(copy, file);
            } else {
                Files.copy(file, copy);
            }
        }
    }

    /** Starts the broker with these plugin settings and an empty remote index cache. */
    void start(Map<String, String> plugin) throws Exception {
        Dirs.delete(broker.logDir().resolve("remote-log-index-cache"));
        // The default of 100 KiB would make the broker copy each response ten times, which hides the plugins' cost.
        Map<String, String> settings = new HashMap<>(Map.of("socket.send.buffer.bytes", "-1"));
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
