package io.coldlog.harness;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** {@code coldlog replay} as its own process, which may be killed and started again at the same address. */
public final class Endpoint implements AutoCloseable {
    private final Archive archive;
    private final Path dir;
    private final Path log;
    /** Known before it starts, since each of several nodes is given the addresses of all. */
    private final String address = Ports.reserve();

    private Child process;

    /** Starts nothing yet. */
    public Endpoint(Archive archive, Path dir, Path log) throws IOException {
        this.archive = archive;
        this.dir = Files.createDirectories(dir);
        this.log = log;
    }

    /** Kills the endpoint if it is running, and starts it with an empty data dir, as on another machine. */
    public Endpoint start(String... options) throws Exception {
        close();
        Path data = dir.resolve("data");
        Dirs.delete(data);
        List<String> args = new ArrayList<>(List.of("--json", "replay", "--listen", address));
        args.addAll(List.of(options));
        Path out = dir.resolve("replay.out");
        process = new Child("coldlog replay", archive.command(data, args).redirectOutput(out.toFile()), log);
        process.await("the endpoint to listen", () -> Files.readString(out).endsWith("\n"));
        return this;
    }

    public String address() {
        return address;
    }

    public ProcessHandle process() {
        return process.handle();
    }

    /** SIGKILL. */
    @Override
    public void close() {
        if (process != null) {
            process.kill();
        }
    }
}
