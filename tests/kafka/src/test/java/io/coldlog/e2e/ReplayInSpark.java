package io.coldlog.e2e;

import static java.util.stream.Collectors.joining;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import java.util.List;
import org.junit.jupiter.api.Test;

/** Spark's stock Kafka source and two endpoints. {@code make test-spark} runs it. */
class ReplayInSpark extends EndpointTest {
    private static final String VIEW = """
            CREATE TEMPORARY VIEW records USING kafka OPTIONS (
              kafka.bootstrap.servers '%s', subscribe '%s', kafka.isolation.level '%s',
              minPartitions '8', includeHeaders 'true')
            """;
    /** Each record in the form of {@link Printed#IN_HEX}, with the task that read it. */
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
        for (Served topic : served.everything()) {
            String view = VIEW.formatted(bootstrap, topic.topic(), topic.isolation());
            List<JsonObject> rows = new Programs(dir).spark(List.of(view, SELECT));
            Printed.IN_HEX.assertSame(
                    topic,
                    rows.stream().map(row -> row.get("line").getAsString()).collect(joining("\n")));
            long tasks = rows.stream().map(row -> row.get("task")).distinct().count();
            assertTrue(tasks > topic.partitions().size(), tasks + " tasks read " + topic);
        }
    }
}
