package io.coldlog.harness;

import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** A {@code coldlog serve} process, which can be killed and restarted. */
public final class Sidecar implements AutoCloseable {
    private final Archive archive;
    private final Path dir;
    private final Path log;
    private ChildProcess process;

    public Sidecar(Archive archive, Path dir, Path log) throws IOException {
        this.archive = archive;
        this.dir = Files.createDirectories(dir);
        this.log = log;
    }

    /** Kills the sidecar if it is running, starts it, and returns the address that it bound. */
    public String start(String listen, List<Path> logDirs) throws Exception {
        kill();
        List<String> args = new ArrayList<>(List.of("--json", "serve", "--listen", listen));
        logDirs.forEach(logDir -> args.addAll(List.of("--log-dir", logDir.toString())));
        Path out = dir.resolve("serve.out");
        process = new ChildProcess(
                "coldlog serve", archive.command(dataDir(), args).redirectOutput(out.toFile()), log);
        process.await("the sidecar to listen", () -> Files.readString(out).endsWith("\n"));
        return JsonParser.parseString(Files.readString(out))
                .getAsJsonObject()
                .get("listen")
                .getAsString();
    }

    /** Changes the running sidecar's configuration file, and waits until the sidecar has reloaded it. */
    public void reconfigure(String toml) throws Exception {
        int mark = process.log().length();
        archive.configure(toml);
        process.await("the sidecar to reload", () -> process.log().indexOf("reloaded the configuration", mark) >= 0);
    }

    /** Uses another build of {@code coldlog} from the sidecar's next start. */
    public void useBinary(Path binary) {
        archive.useBinary(binary);
    }

    public ProcessHandle process() {
        return process.handle();
    }

    public Path dataDir() {
        return dir.resolve("data");
    }

    public void kill() {
        if (process != null) {
            process.kill();
        }
    }

    @Override
    public void close() {
        kill();
    }
}
