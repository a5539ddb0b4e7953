package io.coldlog.e2e;

import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;

/** Repeatedly consumes a topic from start to end in the background, and checks every record. */
final class BackgroundReplays implements AutoCloseable {
    private final AtomicInteger begun = new AtomicInteger();
    private final CompletableFuture<Void> running;
    private volatile boolean closed;

    BackgroundReplays(Topic topic, List<Entry> expected) {
        running = CompletableFuture.runAsync(() -> {
            while (!closed) {
                begun.incrementAndGet();
                Replay.assertAllRecords(topic, expected);
            }
        });
    }

    /** Waits for the end of a replay that begins after this call. */
    void awaitAnother() throws Exception {
        int next = begun.get() + 1;
        Await.until("a whole replay", () -> begun.get() > next || running.isDone());
        running.getNow(null);
    }

    @Override
    public void close() {
        closed = true;
        running.join();
    }
}
