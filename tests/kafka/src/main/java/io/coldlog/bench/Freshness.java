package io.coldlog.bench;

import io.coldlog.harness.Mirror;
import io.coldlog.harness.Orders;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.Stack;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.FutureTask;

/** How long after it was due a record comes back from a query, through a mirror with brokers and every default. */
final class Freshness {
    static final String P99 = "Mirror's p99 from produce to query, s";

    /** One a millisecond. */
    private static final int RECORDS = 60_000;

    private static final int RECORDS_A_SEND = 50;

    private Freshness() {}

    /** In seconds. The topic is made here, and named after the table. */
    static double p99(Stack stack, Table table) throws Exception {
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
            Workload.produce(topic, Orders.ofYesterday(), 1);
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

    /** A record's timestamp is when it is due, so that a stall counts against all that it holds up. */
    private static Void produce(Topic topic) throws Exception {
        Orders orders = new Orders(Duration.ZERO, Duration.ofMillis(1));
        try (var workload = new Workload(topic, orders, Map.of())) {
            for (int sent = RECORDS_A_SEND; sent <= RECORDS; sent += RECORDS_A_SEND) {
                Thread.sleep(Math.max(0, orders.get(sent, -1).timestamp() - System.currentTimeMillis()));
                workload.send(RECORDS_A_SEND);
            }
        }
        return null;
    }
}
