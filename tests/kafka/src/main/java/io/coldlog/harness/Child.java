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

/** A process that logs to a file and does not outlive this JVM. */
public final class Child {
    private static final int TAIL_LINES = 20;
    private static final Set<Process> RUNNING = ConcurrentHashMap.newKeySet();

    static {
        Runtime.getRuntime().addShutdownHook(new Thread(() -> RUNNING.forEach(Process::destroyForcibly)));
    }

    private final String name;
    private final Path log;
    private final Process process;

    /** Standard error is appended to {@code log}, and so is standard output unless the builder redirects it. */
    public Child(String name, ProcessBuilder builder, Path log) throws IOException {
        this(name, builder, log, false);
    }

    /** One that is there to {@link #ask}. */
    static Child answering(String name, ProcessBuilder builder, Path log) throws IOException {
        return new Child(name, builder, log, true);
    }

    private Child(String name, ProcessBuilder builder, Path log, boolean answers) throws IOException {
        this.name = name;
        this.log = log;
        Files.createDirectories(log.getParent());
        Redirect toLog = Redirect.appendTo(log.toFile());
        if (builder.redirectOutput() == Redirect.PIPE && !answers) {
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

    /** Writes a line to it, and reads one. */
    String ask(String line) throws Exception {
        process.outputWriter(UTF_8).append(line).append('\n').flush();
        var answer = CompletableFuture.supplyAsync(
                () -> process.inputReader(UTF_8).lines().findFirst());
        Optional<String> text = answer.completeOnTimeout(Optional.empty(), Await.PATIENCE.toSeconds(), SECONDS)
                .get();
        if (text.isEmpty()) {
            kill();
            throw failure("did not answer");
        }
        return text.get();
    }

    /** Gives up at once if the process dies. */
    void await(String what, Callable<Boolean> condition) throws Exception {
        await(what, Await.PATIENCE, condition);
    }

    void await(String what, Duration longest, Callable<Boolean> condition) throws Exception {
        Await.until(what + "; see " + log, longest, () -> {
            if (!process.isAlive()) {
                throw failure("exited with " + process.exitValue());
            }
            return condition.call();
        });
    }

    public void awaitSuccess() throws IOException, InterruptedException {
        awaitExit(0);
    }

    /** For work that takes longer than any test's. */
    public void awaitSuccess(Duration longest) throws IOException, InterruptedException {
        process.waitFor(longest.minus(Await.PATIENCE).toSeconds(), SECONDS);
        awaitSuccess();
    }

    /** SIGTERM, which a JVM repeats in its exit code. */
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
        if (!process.waitFor(Await.PATIENCE.toSeconds(), SECONDS)) {
            kill();
            throw failure("did not finish");
        }
        return process.exitValue();
    }

    /** SIGKILL. */
    public void kill() {
        process.destroyForcibly()
                .onExit()
                .orTimeout(Await.PATIENCE.toSeconds(), SECONDS)
                .join();
    }

    private AssertionError failure(String what) throws IOException {
        List<String> lines = log().lines().toList();
        List<String> tail = lines.subList(Math.max(0, lines.size() - TAIL_LINES), lines.size());
        return new AssertionError(name + " " + what + ". " + log + " ends:\n" + String.join("\n", tail));
    }
}
