package io.coldlog.harness;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.net.Proxy;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;

/** A {@code coldlog backup} process. Each starts with an empty data directory, as on a new machine. */
public final class Backup implements AutoCloseable {
    private final Archive archive;
    private final ChildProcess process;

    /** Starts the backup, with a new data directory under {@code dir}. */
    public Backup(Archive archive, String bootstrap, Path dir, Path log, String... options) throws IOException {
        this.archive = archive;
        List<String> args = new ArrayList<>(List.of("backup", "--brokers", bootstrap));
        args.addAll(List.of(options));
        process = new ChildProcess(
                "coldlog backup", archive.command(Files.createTempDirectory(dir, "backup"), args), log);
    }

    /** Waits until the condition holds. Fails immediately if the backup exits. */
    public void await(String what, Callable<Boolean> condition) throws Exception {
        process.await(what, condition);
    }

    /** Waits for a checkpoint that began after this call, and then until no known topic has a record at risk. */
    public void awaitCaughtUp() throws Exception {
        long beganMs = awaitCheckpointAfter(System.currentTimeMillis());
        awaitCheckpointAfter(beganMs);
        await("no record to be at risk", () -> {
            var topics = archive.status().getAsJsonArray("topics").asList();
            return !topics.isEmpty()
                    && topics.stream()
                            .map(topic -> topic.getAsJsonObject().get("at_risk"))
                            .allMatch(atRisk -> atRisk.isJsonObject()
                                    && atRisk.getAsJsonObject().get("offsets").getAsLong() == 0);
        });
    }

    /** Waits until the backup reports a checkpoint that is later than the given time, and returns that one's time. */
    public long awaitCheckpointAfter(long timeMs) throws Exception {
        long[] found = {0};
        await("a checkpoint", () -> {
            for (JsonElement backup : archive.status().getAsJsonArray("backups")) {
                JsonObject status = backup.getAsJsonObject();
                if (!status.get("checkpoint_ms").isJsonNull()) {
                    found[0] = Math.max(found[0], status.get("checkpoint_ms").getAsLong());
                }
            }
            return found[0] > timeMs;
        });
        return found[0];
    }

    /** Returns the page of metrics of a backup that was started with {@code --http} and this address. */
    public static String metrics(String address) throws IOException {
        try (var page = URI.create("http://" + address + "/metrics")
                .toURL()
                .openConnection(Proxy.NO_PROXY)
                .getInputStream()) {
            return new String(page.readAllBytes(), UTF_8);
        }
    }

    public ProcessHandle process() {
        return process.handle();
    }

    /** Kills the backup with SIGKILL. */
    public void kill() {
        process.kill();
    }

    @Override
    public void close() {
        kill();
    }
}
