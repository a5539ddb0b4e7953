package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;

/** Makes one blocking call to the plugin, while the test's own thread plays the sidecar. */
final class BrokerThread<T> {
    private final FutureTask<T> task;
    private final Thread thread;
    private volatile boolean flagAtEnd;

    BrokerThread(Callable<T> work) {
        task = new FutureTask<>(() -> {
            try {
                return work.call();
            } finally {
                flagAtEnd = Thread.currentThread().isInterrupted();
            }
        });
        thread = new Thread(task);
        thread.setDaemon(true);
        thread.start();
    }

    T result() throws Exception {
        return task.get(ScriptedSidecar.PATIENCE_S, SECONDS);
    }

    /** The class has to match exactly, since Kafka treats each subclass in its own way. */
    void assertFails(Class<? extends Exception> type, String messagePart) {
        Throwable failure = assertThrows(ExecutionException.class, this::result).getCause();
        assertEquals(type, failure.getClass(), failure::toString);
        assertTrue(failure.getMessage().contains(messagePart), failure::toString);
    }

    void assertInterruptFailsWith(Class<? extends Exception> type) {
        thread.interrupt();
        assertFails(type, "interrupted");
        assertTrue(flagAtEnd, "the interrupt flag was cleared");
    }
}
