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

/** A Java consumer in a group, which polls only while a test waits on it. */
final class GroupMember implements AutoCloseable {
    final KafkaConsumer<byte[], byte[]> consumer;
    private final Received received;

    /** The records that a group's members received, by partition, in order of arrival. */
    static final class Received {
        private final Map<Integer, List<Entry>> records = new HashMap<>();

        int count() {
            return records.values().stream().mapToInt(List::size).sum();
        }

        void assertSameAs(ExpectedTopic expected) {
            expected.assertSame(records, (partition, entry) -> entry);
        }
    }

    GroupMember(Map<String, String> settings, String group, ExpectedTopic expected, Received received) {
        Map<String, String> all = new HashMap<>(settings);
        all.put("group.id", group);
        all.put("isolation.level", expected.isolation());
        all.put("auto.offset.reset", "earliest");
        // A member learns of a rebalance from a heartbeat.
        all.put("heartbeat.interval.ms", "200");
        all.put("fetch.max.wait.ms", "100");
        consumer = EndpointTest.consumer(all);
        consumer.subscribe(List.of(expected.topic()));
        this.received = received;
    }

    /** Checks that the only member of a new group receives the whole topic. */
    static void assertReadsWholeTopic(Map<String, String> settings, String group, ExpectedTopic expected) {
        Received received = new Received();
        try (GroupMember member = new GroupMember(settings, group, expected, received)) {
            member.readTo(expected.count());
        }
        received.assertSameAs(expected);
    }

    /** Polls until the group has received this many records. */
    void readTo(int count) {
        pollUntil(count + " records", () -> received.count() >= count, this);
    }

    /** Polls the members in turn, with no pause between. */
    static void pollUntil(String what, BooleanSupplier condition, GroupMember... members) {
        long deadline = System.nanoTime() + Await.TIMEOUT.toNanos();
        while (!condition.getAsBoolean()) {
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError("gave up waiting for " + what);
            }
            List.of(members).forEach(GroupMember::poll);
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
