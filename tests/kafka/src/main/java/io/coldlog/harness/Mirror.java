package io.coldlog.harness;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.Callable;

/** {@code coldlog mirror} as its own process, with an empty data dir, as on another machine. */
public final class Mirror implements AutoCloseable {
    private final Child process;

    /** {@code command} comes from {@link Catalog#command}. The data dir goes under {@code dir}. */
    public Mirror(Archive archive, List<String> command, Path dir, Path log) throws IOException {
        process = new Child("coldlog mirror", archive.command(Files.createTempDirectory(dir, "mirror"), command), log);
    }

    /** Gives up at once if the mirror dies. */
    public void await(String what, Callable<Boolean> condition) throws Exception {
        process.await(what, condition);
    }

    /** For work that takes longer than any test's. */
    public void await(String what, Duration longest, Callable<Boolean> condition) throws Exception {
        process.await(what, longest, condition);
    }

    public void awaitExit(int code) throws IOException, InterruptedException {
        process.awaitExit(code);
    }

    /** With that of any mirror before it that had the same file. */
    public String log() throws IOException {
        return process.log();
    }

    public ProcessHandle process() {
        return process.handle();
    }

    /** SIGKILL. */
    public void kill() {
        process.kill();
    }

    @Override
    public void close() {
        kill();
    }
}
