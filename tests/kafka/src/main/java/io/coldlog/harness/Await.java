package io.coldlog.harness;

import java.time.Duration;
import java.util.concurrent.Callable;

/** Polls until a condition holds. */
public final class Await {
    /** The default timeout. It is generous, so that a busy machine makes tests slow instead of failing them. */
    public static final Duration TIMEOUT = Duration.ofMinutes(2);

    private static final long POLL_MS = 100;

    private Await() {}

    /**
     * Waits until the condition holds, or throws what it throws. On timeout, fails with "gave up waiting for" and
     * {@code what}.
     */
    public static void until(String what, Callable<Boolean> condition) throws Exception {
        until(what, TIMEOUT, condition);
    }

    /** Waits until the condition holds, with another timeout than the default. */
    public static void until(String what, Duration timeout, Callable<Boolean> condition) throws Exception {
        long deadline = System.nanoTime() + timeout.toNanos();
        while (!condition.call()) {
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError("gave up waiting for " + what);
            }
            Thread.sleep(POLL_MS);
        }
    }
}
