package io.coldlog.harness;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** A {@code coldlog replay} process, which can be killed and restarted at the same address. */
public final class Endpoint implements AutoCloseable {
    private final Archive archive;
    private final Path dir;
    private final Path log;
    /** The address is reserved in advance, since each node of a multi-node endpoint needs the addresses of all. */
    private final String address = Ports.reserve();

    private ChildProcess process;

    /** Creates the endpoint without starting it. */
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
        process = new ChildProcess("coldlog replay", archive.command(data, args).redirectOutput(out.toFile()), log);
        process.await("the endpoint to listen", () -> Files.readString(out).endsWith("\n"));
        return this;
    }

    public String address() {
        return address;
    }

    public ProcessHandle process() {
        return process.handle();
    }

    /** Kills the endpoint with SIGKILL. */
    @Override
    public void close() {
        if (process != null) {
            process.kill();
        }
    }
}
