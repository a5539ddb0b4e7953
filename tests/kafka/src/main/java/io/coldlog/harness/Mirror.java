package io.coldlog.harness;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.Callable;

/** A {@code coldlog mirror} process. Each starts with an empty data directory, as on a new machine. */
public final class Mirror implements AutoCloseable {
    private final ChildProcess process;

    /** Starts the mirror with a command from {@link Catalog#command}, and a new data directory under {@code dir}. */
    public Mirror(Archive archive, List<String> command, Path dir, Path log) throws IOException {
        process = new ChildProcess(
                "coldlog mirror", archive.command(Files.createTempDirectory(dir, "mirror"), command), log);
    }

    /** Waits until the condition holds. Fails immediately if the mirror exits. */
    public void await(String what, Callable<Boolean> condition) throws Exception {
        process.await(what, condition);
    }

    /** Waits until the condition holds, with a longer timeout than the default. */
    public void await(String what, Duration timeout, Callable<Boolean> condition) throws Exception {
        process.await(what, timeout, condition);
    }

    public void awaitExit(int code) throws IOException, InterruptedException {
        process.awaitExit(code);
    }

    /** Returns the mirror's log, including the output of earlier mirrors that used the same file. */
    public String log() throws IOException {
        return process.log();
    }

    public ProcessHandle process() {
        return process.handle();
    }

    /** Kills the mirror with SIGKILL. */
    public void kill() {
        process.kill();
    }

    @Override
    public void close() {
        kill();
    }
}
