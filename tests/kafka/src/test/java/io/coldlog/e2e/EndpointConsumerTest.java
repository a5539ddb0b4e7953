package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.OffsetOutOfRangeException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Tests the replay endpoint with a Java consumer that assigns its own partitions. */
class EndpointConsumerTest extends EndpointTest {
    private Map<String, String> settings;

    @BeforeEach
    void start() throws Exception {
        settings = at(startEndpoint());
    }

    @Test
    void getsWhatTheBrokerServedAtBothIsolationLevels() {
        fixture.allTopics().forEach(topic -> topic.assertReplayed(settings));
    }

    @Test
    void skipsAnAbortedTransactionFromInsideItOneBatchAtATime() {
        ExpectedTopic.Partition all = fixture.orders().partitions().get(0);
        List<Entry> committed = fixture.committedOrders().partitions().get(0).records();
        // This offset is inside the long aborted transaction, two segments before its marker.
        long inside = all.records().get(500).offset();
        Replay.assertFrom(
                all.topic(),
                inside,
                committed.stream().filter(entry -> entry.offset() >= inside).toList(),
                with(settings, Map.of("isolation.level", "read_committed", "max.partition.fetch.bytes", "1")));
    }

    @Test
    void findsTheBrokersFirstAndLastOffsets() {
        for (ExpectedTopic topic : fixture.allTopics()) {
            try (var consumer = consumer(with(settings, Map.of("isolation.level", topic.isolation())))) {
                var starts = consumer.beginningOffsets(topic.ids());
                topic.partitions().forEach(each -> assertEquals(each.start(), starts.get(each.id())));
                assertEquals(topic.ends(), consumer.endOffsets(topic.ids()));
            }
        }
    }

    @Test
    void findsTheFirstRecordAtOrAfterATime() {
        try (var consumer = consumer(settings)) {
            for (ExpectedTopic topic : List.of(fixture.orders(), fixture.payments())) {
                for (ExpectedTopic.Partition partition : topic.partitions()) {
                    List<Entry> records = partition.records();
                    // Skip transactional partitions. A lookup can return a marker, whose timestamp no consumer shows.
                    if (records.size() < partition.end() - partition.start()) {
                        continue;
                    }
                    long middle = records.get(records.size() / 2).timestamp();
                    long last = records.get(records.size() - 1).timestamp();
                    for (long time : new long[] {0, middle, middle + 1, last}) {
                        Entry first = records.stream()
                                .filter(entry -> entry.timestamp() >= time)
                                .findFirst()
                                .orElseThrow();
                        var found = consumer.offsetsForTimes(Map.of(partition.id(), time))
                                .get(partition.id());
                        String what = partition.id() + " at " + time;
                        assertEquals(first.offset(), found.offset(), what);
                        assertEquals(first.timestamp(), found.timestamp(), what);
                    }
                    assertNull(consumer.offsetsForTimes(Map.of(partition.id(), Long.MAX_VALUE))
                            .get(partition.id()));
                }
            }
        }
    }

    @Test
    void anOffsetOutsideTheArchiveIsOutOfRange() {
        ExpectedTopic.Partition trimmed = fixture.payments().partitions().get(0);
        for (long offset : new long[] {trimmed.start() - 1, trimmed.end() + 1}) {
            try (var consumer = Replay.consumer(trimmed.topic(), offset, settings)) {
                var error = assertThrows(OffsetOutOfRangeException.class, () -> consumer.poll(Await.TIMEOUT));
                assertEquals(Map.of(trimmed.id(), offset), error.offsetOutOfRangePartitions());
            }
        }
    }

    @Test
    void anUnknownTopicIsReportedAndNotCreated() throws Exception {
        try (var consumer = consumer(settings);
                var admin = admin(settings)) {
            assertEquals(List.of(), consumer.partitionsFor("absent"));
            var described = admin.describeTopics(List.of("absent")).allTopicNames();
            assertInstanceOf(
                    UnknownTopicOrPartitionException.class,
                    assertThrows(ExecutionException.class, described::get).getCause());
            assertEquals(
                    Set.of("orders", "payments"), admin.listTopics().names().get());
        }
    }
}
