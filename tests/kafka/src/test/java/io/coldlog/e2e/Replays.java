package io.coldlog.e2e;

import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;

/** Consumes a topic from start to end, again and again in the background, and checks every record. */
final class Replays implements AutoCloseable {
    private final AtomicInteger begun = new AtomicInteger();
    private final CompletableFuture<Void> running;
    private volatile boolean closed;

    Replays(Topic topic, List<Entry> expected) {
        running = CompletableFuture.runAsync(() -> {
            while (!closed) {
                begun.incrementAndGet();
                Replay.assertWhole(topic, expected);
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
