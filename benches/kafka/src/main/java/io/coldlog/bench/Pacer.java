package io.coldlog.bench;

import java.util.concurrent.locks.LockSupport;

/** Limits one direction of a connection to the bandwidth of a cloud store. */
final class Pacer {
    private static final double BYTES_PER_SECOND = 90e6;
    /** The most time that is made up for after a late wakeup or a slow reader. */
    private static final long CATCH_UP_NANOS = 20_000_000;

    private volatile boolean isAtStart = true;
    private long due;

    /** Starts a new message, which gets no credit for the time that the connection was idle. */
    void restart() {
        isAtStart = true;
    }

    /** Waits for as long as the network would take to carry the next piece. */
    void await(long bytes) {
        long now = System.nanoTime();
        due = isAtStart ? now : Math.max(due, now - CATCH_UP_NANOS);
        isAtStart = false;
        due += (long) (bytes * 1e9 / BYTES_PER_SECOND);
        for (long left = due - now; left > 0; left = due - System.nanoTime()) {
            LockSupport.parkNanos(left);
        }
    }
}
