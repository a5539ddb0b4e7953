package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ThreadFactory;

/** Creates daemon threads, which never keep the broker from exiting, and schedules delayed tasks. */
final class Daemons {
    private Daemons() {}

    /** Returns a factory of daemon threads with the given name. */
    static ThreadFactory named(String name) {
        return work -> {
            Thread thread = new Thread(work, name);
            thread.setDaemon(true);
            return thread;
        };
    }

    /** Runs a short task on the JDK's timer thread after a delay. */
    static void after(Duration delay, Runnable work) {
        CompletableFuture.delayedExecutor(delay.toNanos(), NANOSECONDS, Runnable::run)
                .execute(work);
    }
}
