package io.coldlog.bench;

import io.coldlog.harness.Mirror;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.FutureTask;

/**
 * Measures the time from producing a record until a query returns it, through a mirror that reads from brokers with
 * default settings.
 */
final class MirrorLatency {
    static final String P99 = "Mirror p99 latency from produce to query, seconds";

    /** The number of records, which are sent at one per millisecond. */
    private static final int RECORDS = 60_000;

    private static final int RECORDS_PER_SEND = 50;

    private MirrorLatency() {}

    /** Creates the table's topic, produces to it, and returns the p99 latency in seconds. */
    static double p99(SingleBrokerStack stack, Table table) throws Exception {
        Topic topic = Topic.create(stack.broker(), table.name().replace("kafka.", ""), Map.of());
        var command = table.catalog()
                .command(
                        "mirror",
                        topic.name(),
                        "--format=json",
                        "--brokers",
                        stack.broker().bootstrap());
        List<Long> delaysMs = new ArrayList<>();
        try (var mirror =
                new Mirror(stack.archive(), command, stack.dir(), stack.logs().resolve("mirror.log"))) {
            Workload.produce(topic, OrderGenerator.ofYesterday(), 1);
            mirror.await("the first row", () -> table.count() == 1);
            var producing = new FutureTask<Void>(() -> produce(topic));
            new Thread(producing).start();
            mirror.await("every row", () -> {
                var rows = table.rows("kafka_offset > " + delaysMs.size(), "kafka_timestamp");
                long now = System.currentTimeMillis();
                rows.forEach(row -> delaysMs.add(now
                        - Instant.parse(row.get("kafka_timestamp").getAsString())
                                .toEpochMilli()));
                return delaysMs.size() >= RECORDS;
            });
            producing.get();
        }
        Collections.sort(delaysMs);
        return delaysMs.get(RECORDS * 99 / 100) / 1e3;
    }

    /** Timestamps each record with its scheduled send time, so that a stall counts against every record it delays. */
    private static Void produce(Topic topic) throws Exception {
        OrderGenerator orders = new OrderGenerator(Duration.ZERO, Duration.ofMillis(1));
        try (var workload = new Workload(topic, orders, Map.of())) {
            for (int sent = RECORDS_PER_SEND; sent <= RECORDS; sent += RECORDS_PER_SEND) {
                Thread.sleep(Math.max(0, orders.get(sent, -1).timestamp() - System.currentTimeMillis()));
                workload.send(RECORDS_PER_SEND);
            }
        }
        return null;
    }
}
