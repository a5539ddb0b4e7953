package io.coldlog.bench;

import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.Project;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.RecordGenerator;
import io.coldlog.harness.SampleGenerator;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;

/**
 * The {@code mirror} part: compares {@code coldlog mirror} with Spark. Both read the same archive in the low-latency
 * store, and write their tables there.
 */
record MirrorPart(SingleBrokerStack stack, PyIceberg python, Results results) {
    static final String PER_CORE = "Mirror backfill per core, MiB/s: ";
    static final String RATE = "Mirror backfill, MiB/s: ";
    static final String MEMORY = "Mirror peak memory, MiB: ";
    static final String RAW = "raw";
    static final String JSON = "JSON";

    private static final String SPARK = "Spark";
    private static final String SPARK_SCRIPT = Project.testFile("spark/query").toString();
    private static final int PARTITIONS = 4;
    private static final Duration SPAN = Duration.ofDays(3);
    /** The approximate size of one order in the log. */
    private static final int STORED_BYTES = 345;

    private static final int LARGE_BYTES = 1024;
    private static final int RECORDS_IN_FLIGHT = 20_000;

    private static final String VIEW = """
            CREATE TEMPORARY VIEW records USING kafka OPTIONS (
              kafka.bootstrap.servers '%s', subscribe '%s', kafka.isolation.level 'read_committed',
              kafka.max.poll.records '10000', includeHeaders 'true')
            """;
    /** Spark's copy statement. It avoids a shuffle, as the mirror does. */
    private static final String COPY = """
            CREATE TABLE kafka.%s USING iceberg PARTITIONED BY (days(kafka_timestamp))
            TBLPROPERTIES ('write.distribution-mode' = 'none', 'write.spark.fanout.enabled' = 'true')
            AS SELECT topic AS kafka_topic, partition AS kafka_partition, offset AS kafka_offset,
              timestamp AS kafka_timestamp, key AS kafka_key, headers AS kafka_headers, %s
            FROM (SELECT *, from_json(string(value), '%s') AS fields FROM records)
            """;

    private static final String SCHEMA = "id string, customer string, status string, sku string, quantity long,"
            + " price double, express boolean, placed_ms long, note string,"
            + " address struct<street: string, city: string, postcode: string>";

    private record TieredTopic(String topic, long records, double mib) {}

    static void run(long bytes, int runs, Results results) throws Exception {
        try (SingleBrokerStack stack = new SingleBrokerStack("bench-mirror");
                PyIceberg python = new PyIceberg(stack.logs().resolve("pyiceberg.log"))) {
            new MirrorPart(stack, python, results).run(bytes, runs);
        }
    }

    private void run(long bytes, int runs) throws Exception {
        new ChildProcess(
                        "Spark's build",
                        new ProcessBuilder(SPARK_SCRIPT),
                        stack.logs().resolve("spark.log"))
                .awaitSuccess(Duration.ofMinutes(30));
        stack.start(Project.kafkaVersion(), "s3");
        for (int run = 0; run < runs; run++) {
            results.add(MirrorLatency.P99, ColdlogBackend.NAME, MirrorLatency.p99(stack, newTable("live" + run)));
        }
        TieredTopic full = tierOrders("whole", bytes);
        TieredTopic quarter = tierOrders("quarter", bytes / 4);
        TieredTopic large =
                tier("large", bytes / PARTITIONS / LARGE_BYTES, () -> new SampleGenerator("large", LARGE_BYTES));
        stack.stopServers();
        for (int run = 0; run < runs; run++) {
            add(ColdlogBackend.NAME, RAW + ", 1 KiB records", large, mirror(large, RAW));
            for (String format : List.of(RAW, JSON)) {
                results.add(
                        MEMORY + format + ", a quarter of the data",
                        ColdlogBackend.NAME,
                        mirror(quarter, format).peakMib());
                add(ColdlogBackend.NAME, format, full, mirror(full, format));
                add(SPARK, format, full, spark(full, format));
            }
        }
    }

    private TieredTopic tierOrders(String name, long bytes) throws Exception {
        long perPartition = bytes / PARTITIONS / STORED_BYTES;
        return tier(name, perPartition, () -> new OrderGenerator(SPAN, SPAN.dividedBy(perPartition)));
    }

    private TieredTopic tier(String name, long perPartition, Supplier<RecordGenerator> records) throws Exception {
        var settings = Map.of("segment.bytes", String.valueOf(128 * Backlog.MIB));
        List<Topic> partitions = new ArrayList<>(List.of(Topic.create(stack.broker(), name, settings)));
        while (partitions.size() < PARTITIONS) {
            partitions.add(partitions.get(partitions.size() - 1).expand(stack.broker()));
        }
        for (Topic partition : partitions) {
            try (var workload = new Workload(partition, records.get(), Map.of())) {
                for (long left = perPartition; left > 0; left -= RECORDS_IN_FLIGHT) {
                    workload.send((int) Math.min(left, RECORDS_IN_FLIGHT));
                }
            }
        }
        Topic.offloadExistingRecords(partitions);
        double logBytes =
                stack.archive().segments(name).stream().mapToLong(Segment::size).sum();
        return new TieredTopic(name, perPartition * PARTITIONS, logBytes / Backlog.MIB);
    }

    private ResourceUsage mirror(TieredTopic tiered, String format) throws Exception {
        Table table = newTable(tiered.topic);
        var args = table.catalog().command("mirror", tiered.topic, "--format", format, "--once");
        return fill(table, tiered, "mirror", stack.archive().command(newDir(), args));
    }

    private ResourceUsage spark(TieredTopic tiered, String format) throws Exception {
        Table table = newTable(tiered.topic);
        try (Endpoint endpoint = stack.startEndpoint()) {
            String view = VIEW.formatted(endpoint.address(), tiered.topic);
            String copy =
                    COPY.formatted(tiered.topic, format.equals(RAW) ? "value AS kafka_value" : "fields.*", SCHEMA);
            var command = new ProcessBuilder(SPARK_SCRIPT, newDir().toString());
            command.command().addAll(table.catalog().inSpark(view, copy));
            command.environment().put("COLDLOG_SPARK_JVM_FLAGS", "-Xmx2g -XX:+UseParallelGC");
            return fill(table, tiered, "spark", command);
        }
    }

    private ResourceUsage fill(Table table, TieredTopic tiered, String name, ProcessBuilder command) throws Exception {
        ResourceUsage usage = ResourceUsage.of(name, command, stack.logs());
        long rows = table.count();
        if (rows != tiered.records) {
            throw new AssertionError(name + " wrote " + rows + " rows for " + tiered.records + " records");
        }
        return usage;
    }

    private void add(String backend, String format, TieredTopic tiered, ResourceUsage usage) {
        results.add(PER_CORE + format, backend, tiered.mib / usage.cpuSeconds());
        results.add(RATE + format, backend, tiered.mib / usage.seconds());
        results.add(MEMORY + format, backend, usage.peakMib());
    }

    private Table newTable(String topic) throws Exception {
        return python.table(Catalog.sqliteOverMinio(newDir()), "kafka." + topic);
    }

    private Path newDir() throws Exception {
        return Files.createTempDirectory(stack.dir(), "run");
    }
}
