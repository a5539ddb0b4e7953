package io.coldlog.harness;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;

import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;

/** A child process that logs to a file, and is killed when this JVM exits. */
public final class ChildProcess {
    private static final int TAIL_LINES = 20;
    private static final Set<Process> RUNNING = ConcurrentHashMap.newKeySet();

    static {
        Runtime.getRuntime().addShutdownHook(new Thread(() -> RUNNING.forEach(Process::destroyForcibly)));
    }

    private final String name;
    private final Path log;
    private final Process process;

    /** Starts the process. Appends its standard error to {@code log}, and its standard output unless redirected. */
    public ChildProcess(String name, ProcessBuilder builder, Path log) throws IOException {
        this(name, builder, log, false);
    }

    /** Starts a process whose standard input and output are used by {@link #ask}. */
    static ChildProcess interactive(String name, ProcessBuilder builder, Path log) throws IOException {
        return new ChildProcess(name, builder, log, true);
    }

    private ChildProcess(String name, ProcessBuilder builder, Path log, boolean isInteractive) throws IOException {
        this.name = name;
        this.log = log;
        Files.createDirectories(log.getParent());
        Redirect toLog = Redirect.appendTo(log.toFile());
        if (builder.redirectOutput() == Redirect.PIPE && !isInteractive) {
            builder.redirectOutput(toLog);
        }
        process = builder.redirectError(toLog).start();
        RUNNING.add(process);
        process.onExit().thenAccept(RUNNING::remove);
    }

    ProcessHandle handle() {
        return process.toHandle();
    }

    boolean isAlive() {
        return process.isAlive();
    }

    String log() throws IOException {
        return new String(Files.readAllBytes(log), UTF_8);
    }

    /** Writes a line to the process, and returns the line that it replies with. */
    String ask(String line) throws Exception {
        process.outputWriter(UTF_8).append(line).append('\n').flush();
        var answer = CompletableFuture.supplyAsync(
                () -> process.inputReader(UTF_8).lines().findFirst());
        Optional<String> text = answer.completeOnTimeout(Optional.empty(), Await.TIMEOUT.toSeconds(), SECONDS)
                .get();
        if (text.isEmpty()) {
            kill();
            throw failure("did not answer");
        }
        return text.get();
    }

    /** Waits until the condition holds. Fails immediately if the process exits. */
    void await(String what, Callable<Boolean> condition) throws Exception {
        await(what, Await.TIMEOUT, condition);
    }

    void await(String what, Duration timeout, Callable<Boolean> condition) throws Exception {
        Await.until(what + "; see " + log, timeout, () -> {
            if (!process.isAlive()) {
                throw failure("exited with " + process.exitValue());
            }
            return condition.call();
        });
    }

    /** Waits for the process to exit with status 0. */
    public void awaitSuccess() throws IOException, InterruptedException {
        awaitExit(0);
    }

    /** Waits for the process to exit with status 0, with a longer timeout than the default. */
    public void awaitSuccess(Duration timeout) throws IOException, InterruptedException {
        process.waitFor(timeout.minus(Await.TIMEOUT).toSeconds(), SECONDS);
        awaitSuccess();
    }

    /** Sends SIGTERM to a JVM, and waits for the exit code that reports that signal. */
    void stopJvm() throws IOException, InterruptedException {
        process.destroy();
        awaitExit(128 + 15);
    }

    void awaitExit(int code) throws IOException, InterruptedException {
        if (awaitExit() != code) {
            throw failure("exited with " + process.exitValue());
        }
    }

    int awaitExit() throws IOException, InterruptedException {
        if (!process.waitFor(Await.TIMEOUT.toSeconds(), SECONDS)) {
            kill();
            throw failure("did not finish");
        }
        return process.exitValue();
    }

    /** Kills the process with SIGKILL, and waits for it to exit. */
    public void kill() {
        process.destroyForcibly()
                .onExit()
                .orTimeout(Await.TIMEOUT.toSeconds(), SECONDS)
                .join();
    }

    private AssertionError failure(String what) throws IOException {
        List<String> lines = log().lines().toList();
        List<String> tail = lines.subList(Math.max(0, lines.size() - TAIL_LINES), lines.size());
        return new AssertionError(name + " " + what + ". " + log + " ends:\n" + String.join("\n", tail));
    }
}
