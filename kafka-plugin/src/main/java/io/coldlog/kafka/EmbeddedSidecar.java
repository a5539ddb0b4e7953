package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeoutException;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.utils.Utils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Runs the sidecar as a child of the broker, restarts it whenever it exits, and copies its log to the broker's.
 *
 * <p>The sidecar exits when its standard input closes. The kernel closes that pipe however the broker ends, so the
 * sidecar cannot outlive it.
 */
final class EmbeddedSidecar implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(EmbeddedSidecar.class);
    /** Kafka loads the two managers separately, so they share no static field. */
    private static final String ADDRESS_PROPERTY = "io.coldlog.embedded.sidecar.address";

    private static final String READY_LINE = "Serving ";
    private static final Pattern LOG_LINE = Pattern.compile("\\S+Z +(TRACE|DEBUG|INFO|WARN|ERROR) (.*)");
    private static final int MAX_ERROR_LINES = 10;
    private static final long START_TIMEOUT_S = 60;
    private static final long STOP_TIMEOUT_S = 10;
    private static final long MIN_BACKOFF_MS = 250;
    private static final long MAX_BACKOFF_MS = 30_000;

    private final SidecarCommand command;
    private final CompletableFuture<Void> firstStart = new CompletableFuture<>();
    private final CountDownLatch closed = new CountDownLatch(1);
    private Process process;

    private EmbeddedSidecar(SidecarCommand command) {
        this.command = command;
    }

    /** Starts the sidecar and waits until it listens, which it does even if its archive cannot be used. */
    static EmbeddedSidecar start(SidecarCommand command) {
        EmbeddedSidecar sidecar = new EmbeddedSidecar(command);
        Daemons.named("coldlog-sidecar").newThread(sidecar::supervise).start();
        String failure;
        try {
            sidecar.firstStart.get(START_TIMEOUT_S, SECONDS);
            System.setProperty(ADDRESS_PROPERTY, command.address.toString());
            return sidecar;
        } catch (ExecutionException e) {
            failure = e.getCause().getMessage();
        } catch (TimeoutException e) {
            failure = "it did not listen within " + START_TIMEOUT_S + " s. Check the disk of its data dir.";
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            failure = "the broker interrupted the wait";
        }
        sidecar.close();
        throw new ConfigException("cannot start the coldlog sidecar: " + failure);
    }

    /** Returns the address of the sidecar that this broker's storage manager runs, if it runs one. */
    static Optional<Address> runningAddress() {
        return Optional.ofNullable(System.getProperty(ADDRESS_PROPERTY)).map(text -> Address.parse("", text));
    }

    private void supervise() {
        long backoffMs = MIN_BACKOFF_MS;
        try {
            do {
                long startNs = System.nanoTime();
                String failure = runOnce();
                if (firstStart.completeExceptionally(new IOException(failure)) || closed.getCount() == 0) {
                    return;
                }
                boolean ranLong = System.nanoTime() - startNs > MILLISECONDS.toNanos(MAX_BACKOFF_MS);
                backoffMs = ranLong ? MIN_BACKOFF_MS : Math.min(2 * backoffMs, MAX_BACKOFF_MS);
                LOG.error("Tiering is stopped until the coldlog sidecar restarts in {} ms: {}", backoffMs, failure);
            } while (!closed.await(backoffMs, MILLISECONDS));
        } catch (InterruptedException e) {
            LOG.error("The coldlog sidecar will not be restarted, because its thread was interrupted", e);
        }
    }

    /** Runs the sidecar until it exits, and returns a description of how it ended. */
    private String runOnce() throws InterruptedException {
        Process running;
        synchronized (this) {
            if (closed.getCount() == 0) {
                return "the plugin is closed";
            }
            try {
                process = command.builder.redirectErrorStream(true).start();
                running = process;
            } catch (IOException e) {
                return e.getMessage() + ". Put an executable coldlog for this system beside the plugin's jar, or on"
                        + " the broker's PATH.";
            }
        }
        Deque<String> errors = new ArrayDeque<>();
        try (var output = new BufferedReader(new InputStreamReader(running.getInputStream(), UTF_8))) {
            for (String line; (line = output.readLine()) != null; ) {
                handleLine(line, errors);
            }
        } catch (IOException e) {
            errors.add("cannot read its output: " + e.getMessage());
            running.destroyForcibly();
        }
        return String.join(" ", command.builder.command()) + " exited with status " + running.waitFor()
                + (errors.isEmpty() ? "" : ": " + String.join("\n", errors));
    }

    /** Logs a line of output at its own level. A line without a level explains an exit, so it is added to errors. */
    private void handleLine(String line, Deque<String> errors) {
        Matcher entry = LOG_LINE.matcher(line);
        if (line.startsWith(READY_LINE)) {
            LOG.info("{}", line);
            firstStart.complete(null);
        } else if (!entry.matches()) {
            LOG.error("{}", line);
            errors.add(line);
            if (errors.size() > MAX_ERROR_LINES) {
                errors.remove();
            }
        } else if (entry.group(1).equals("ERROR")) {
            LOG.error("{}", entry.group(2));
        } else if (entry.group(1).equals("WARN")) {
            LOG.warn("{}", entry.group(2));
        } else {
            // The sidecar writes the lower levels only if RUST_LOG asks for them.
            LOG.info("{}", entry.group(2));
        }
    }

    /** Stops the sidecar, and kills it if it has not exited in time. */
    @Override
    public synchronized void close() {
        closed.countDown();
        System.getProperties().remove(ADDRESS_PROPERTY, command.address.toString());
        if (process == null) {
            return;
        }
        Utils.closeQuietly(process.getOutputStream(), "the sidecar's standard input");
        try {
            process.waitFor(STOP_TIMEOUT_S, SECONDS);
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
        // Unlike the process's own method, this leaves its output open for the last lines to be logged.
        process.toHandle().destroyForcibly();
    }
}
