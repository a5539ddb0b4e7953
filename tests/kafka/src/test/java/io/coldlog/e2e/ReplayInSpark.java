package io.coldlog.e2e;

import static java.util.stream.Collectors.joining;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests Spark's standard Kafka source against a two-node replay endpoint. {@code make test-spark} runs it. */
class ReplayInSpark extends EndpointTest {
    private static final String VIEW = """
            CREATE TEMPORARY VIEW records USING kafka OPTIONS (
              kafka.bootstrap.servers '%s', subscribe '%s', kafka.isolation.level '%s',
              minPartitions '8', includeHeaders 'true')
            """;
    /** Selects each record in the {@link ClientOutputFormat#HEX} format, with the id of the task that read it. */
    private static final String SELECT = """
            SELECT task, concat_ws(' ', string(partition), string(offset), string(unix_millis(timestamp)),
              nvl(lower(hex(key)), 'null'), nvl(lower(hex(value)), 'null'),
              concat_ws(',', transform(headers, h -> h.key || '=' || nvl(lower(hex(h.value)), 'null')))) AS line
            FROM (SELECT *, spark_partition_id() AS task FROM records)
            ORDER BY partition, offset
            """;

    @Test
    void severalTasksForEachPartitionGetWhatTheBrokerServed() throws Exception {
        String bootstrap = startTwoNodes().get(0).address();
        for (ExpectedTopic topic : fixture.allTopics()) {
            String view = VIEW.formatted(bootstrap, topic.topic(), topic.isolation());
            List<JsonObject> rows = new ExternalClients(dir).spark(List.of(view, SELECT));
            ClientOutputFormat.HEX.assertSame(
                    topic,
                    rows.stream().map(row -> row.get("line").getAsString()).collect(joining("\n")));
            long tasks = rows.stream().map(row -> row.get("task")).distinct().count();
            assertTrue(tasks > topic.partitions().size(), tasks + " tasks read " + topic);
        }
    }
}
