package io.coldlog.e2e;

import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.consumer.KafkaConsumer;

/** A Java consumer in a group, which reads only while a test waits on it. */
final class Member implements AutoCloseable {
    final KafkaConsumer<byte[], byte[]> consumer;
    private final Received received;

    /** The records that any of a group's members got, by partition, in the order in which they came. */
    static final class Received {
        private final Map<Integer, List<Entry>> records = new HashMap<>();

        int count() {
            return records.values().stream().mapToInt(List::size).sum();
        }

        void assertSameAs(Served served) {
            served.assertSame(records, (partition, entry) -> entry);
        }
    }

    Member(Map<String, String> settings, String group, Served served, Received received) {
        Map<String, String> all = new HashMap<>(settings);
        all.put("group.id", group);
        all.put("isolation.level", served.isolation());
        all.put("auto.offset.reset", "earliest");
        // A member learns of a rebalance from a heartbeat.
        all.put("heartbeat.interval.ms", "200");
        all.put("fetch.max.wait.ms", "100");
        consumer = EndpointTest.consumer(all);
        consumer.subscribe(List.of(served.topic()));
        this.received = received;
    }

    /** Checks that a new group of one gets the whole topic. */
    static void assertReadsAlone(Map<String, String> settings, String group, Served served) {
        Received received = new Received();
        try (Member member = new Member(settings, group, served, received)) {
            member.readTo(served.count());
        }
        received.assertSameAs(served);
    }

    /** Until the group has got that many records. */
    void readTo(int count) {
        pollUntil(count + " records", () -> received.count() >= count, this);
    }

    /** Polls the members in turn, with no pause between. */
    static void pollUntil(String what, BooleanSupplier condition, Member... members) {
        long deadline = System.nanoTime() + Await.PATIENCE.toNanos();
        while (!condition.getAsBoolean()) {
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError("gave up waiting for " + what);
            }
            List.of(members).forEach(Member::poll);
        }
    }

    private void poll() {
        for (var record : consumer.poll(Duration.ofMillis(50))) {
            received.records
                    .computeIfAbsent(record.partition(), partition -> new ArrayList<>())
                    .add(Entry.of(record));
        }
    }

    @Override
    public void close() {
        consumer.close();
    }
}
