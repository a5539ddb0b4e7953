package io.coldlog.harness;

import java.time.Duration;
import java.util.concurrent.Callable;

/** Waits for a condition. */
public final class Await {
    /** Generous, so that a busy machine is slow rather than red. */
    public static final Duration PATIENCE = Duration.ofMinutes(2);

    private static final long POLL_MS = 100;

    private Await() {}

    /** {@code what} completes "waiting for". An exception from the condition ends the wait. */
    public static void until(String what, Callable<Boolean> condition) throws Exception {
        until(what, PATIENCE, condition);
    }

    static void until(String what, Duration longest, Callable<Boolean> condition) throws Exception {
        long deadline = System.nanoTime() + longest.toNanos();
        while (!condition.call()) {
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError("gave up waiting for " + what);
            }
            Thread.sleep(POLL_MS);
        }
    }
}
