package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.OffsetSpec;

/** A producer that keeps writing, and a consumer that keeps rereading from offset 0 and checking every record. */
final class BackgroundLoad implements AutoCloseable {
    private final List<Entry> records = new CopyOnWriteArrayList<>();
    private final ExecutorService threads = Executors.newFixedThreadPool(2);
    private final List<Future<Void>> jobs;
    private volatile boolean isOver;

    BackgroundLoad(Topic topic, Map<String, String> settings) {
        jobs = List.of(threads.submit(() -> produce(topic, settings)), threads.submit(() -> consume(topic, settings)));
    }

    private Void produce(Topic topic, Map<String, String> settings) throws Exception {
        try (var producer = new Workload(topic, settings)) {
            while (!isOver) {
                records.addAll(producer.send(100));
                pace();
            }
        }
        return null;
    }

    private Void consume(Topic topic, Map<String, String> settings) throws InterruptedException {
        try (var consumer = Replay.consumer(topic, 0, settings)) {
            for (int next = 0; !isOver; pace()) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    assertEquals(next, record.offset());
                    if (next < records.size()) {
                        assertEquals(records.get(next), Entry.of(record));
                    }
                    next++;
                }
                if (next >= records.size()) {
                    next = 0;
                    consumer.seek(topic.partition(), next);
                }
            }
        }
        return null;
    }

    private static void pace() throws InterruptedException {
        Thread.sleep(100);
    }

    /** Waits until the leader has tiered all of its current records and deleted them from its disk. */
    void awaitTiering(Topic topic) throws Exception {
        long end = topic.offset(OffsetSpec.latest());
        Await.until("offset " + end + " to be tiered", () -> {
            for (Future<Void> job : jobs) {
                if (job.isDone()) {
                    job.get();
                }
            }
            return topic.offset(OffsetSpec.earliestLocal()) > end;
        });
    }

    List<Entry> finish() throws Exception {
        isOver = true;
        for (Future<Void> job : jobs) {
            job.get();
        }
        return records;
    }

    @Override
    public void close() {
        isOver = true;
        threads.shutdownNow();
    }
}
