package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;

/** Makes one blocking call to the plugin on a new thread, while the test's thread acts as the sidecar. */
final class BrokerThread<T> {
    private final FutureTask<T> task;
    private final Thread thread;
    private volatile boolean wasInterruptedAtEnd;

    BrokerThread(Callable<T> work) {
        task = new FutureTask<>(() -> {
            try {
                return work.call();
            } finally {
                wasInterruptedAtEnd = Thread.currentThread().isInterrupted();
            }
        });
        thread = new Thread(task);
        thread.setDaemon(true);
        thread.start();
    }

    T result() throws Exception {
        return task.get(ScriptedSidecar.TIMEOUT_S, SECONDS);
    }

    /** Asserts that the call throws exactly this class, since Kafka handles each subclass differently. */
    void assertFails(Class<? extends Exception> type, String messagePart) {
        Throwable failure = assertThrows(ExecutionException.class, this::result).getCause();
        assertEquals(type, failure.getClass(), failure::toString);
        assertTrue(failure.getMessage().contains(messagePart), failure::toString);
    }

    void assertInterruptFailsWith(Class<? extends Exception> type) {
        thread.interrupt();
        assertFails(type, "interrupted");
        assertTrue(wasInterruptedAtEnd, "the interrupt flag was cleared");
    }
}
