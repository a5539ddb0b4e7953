package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Await;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.junit.jupiter.api.Test;

/** Tests that the replay endpoint serves new data while a broker is still tiering. */
class EndpointGrowthTest extends BrokerTest {
    /** The endpoint must prompt a metadata refresh: the consumer's own comes after five minutes, past the timeout. */
    @Test
    void aWaitingConsumerGetsNewSegmentsPartitionsAndTopics() throws Exception {
        Topic first = topic("growing-1");
        try (Endpoint endpoint = stack.startEndpoint();
                var consumer = EndpointTest.consumer(Map.of(
                        "bootstrap.servers", endpoint.address(),
                        "group.id", "growing",
                        "auto.offset.reset", "earliest"))) {
            consumer.subscribe(Pattern.compile("growing-.*"));
            Await.until("the consumer to join with nothing to read", () -> {
                consumer.poll(Duration.ofMillis(100));
                return consumer.groupMetadata().generationId() > 0;
            });
            assertArrives(consumer, first, tier(first));
            assertArrives(consumer, first, tier(first));

            Topic partition = first.expand(broker);
            assertArrives(consumer, partition, tier(partition));

            Topic topic = topic("growing-2");
            assertArrives(consumer, topic, tier(topic));
        }
    }

    private static List<Entry> tier(Topic topic) throws Exception {
        List<Entry> sent = Workload.produce(topic, 100);
        topic.startOffload();
        return sent;
    }

    private static void assertArrives(KafkaConsumer<byte[], byte[]> consumer, Topic topic, List<Entry> expected)
            throws Exception {
        List<Entry> got = new ArrayList<>();
        Await.until("the new records of " + topic.partition(), () -> {
            var records = consumer.poll(Duration.ofSeconds(1));
            assertEquals(records.count(), records.records(topic.partition()).size(), "another partition's came again");
            records.forEach(record -> got.add(Entry.of(record)));
            return got.size() >= expected.size();
        });
        assertEquals(expected, got);
    }
}
