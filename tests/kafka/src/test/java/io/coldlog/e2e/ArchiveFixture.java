package io.coldlog.e2e;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Project;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.extension.ExtensionContext;
import org.junit.jupiter.api.extension.ExtensionContext.Namespace;
import org.junit.jupiter.api.extension.ParameterContext;
import org.junit.jupiter.api.extension.ParameterResolver;

/**
 * An archive whose broker and sidecar have stopped, together with the records that the broker served.
 *
 * @param orders a topic with a transactional partition, a gzip partition and an uncompressed one
 * @param committedOrders the same topic without its aborted records
 * @param payments a topic with a partition for each other codec; the first partition's oldest segment is deleted
 */
record ArchiveFixture(
        SingleBrokerStack stack, ExpectedTopic orders, ExpectedTopic committedOrders, ExpectedTopic payments)
        implements AutoCloseable {
    /** More records than a segment holds, even when compressed. */
    private static final int RECORDS = 2_500;

    /** Gives every test the same fixture, which JUnit closes after the last test. */
    static final class Shared implements ParameterResolver {
        @Override
        public boolean supportsParameter(ParameterContext parameter, ExtensionContext context) {
            return parameter.getParameter().getType() == ArchiveFixture.class;
        }

        @Override
        public ArchiveFixture resolveParameter(ParameterContext parameter, ExtensionContext context) {
            var store = context.getRoot().getStore(Namespace.GLOBAL);
            return store.computeIfAbsent(ArchiveFixture.class, key -> make(), ArchiveFixture.class);
        }
    }

    private static ArchiveFixture make() {
        return SharedStack.make(
                "brokerless-" + Project.kafkaVersion() + "-" + SharedStack.STORE_KIND, ArchiveFixture::tier);
    }

    private static ArchiveFixture tier(SingleBrokerStack stack) throws Exception {
        stack.start(Project.kafkaVersion(), SharedStack.STORE_KIND);
        List<Topic> orders = create(stack, "orders", 3);
        Transactions.write(orders.get(0));
        produce(orders.get(1), "gzip");
        produce(orders.get(2), "none");
        List<Topic> payments = create(stack, "payments", 3);
        produce(payments.get(0), "lz4");
        produce(payments.get(1), "snappy");
        produce(payments.get(2), "zstd");

        // Read the expected records from the broker's own disk, so that they do not depend on coldlog.
        ExpectedTopic all = ExpectedTopic.read(orders, "read_uncommitted");
        ExpectedTopic committed = ExpectedTopic.read(orders, "read_committed");
        for (List<Topic> partitions : List.of(orders, payments)) {
            for (Topic partition : partitions) {
                partition.offload();
            }
        }
        deleteOldestSegment(stack.archive(), payments.get(0));
        var fixture = new ArchiveFixture(stack, all, committed, ExpectedTopic.read(payments, "read_uncommitted"));
        stack.stopServers();
        return fixture;
    }

    private static List<Topic> create(SingleBrokerStack stack, String name, int count) throws Exception {
        List<Topic> partitions = new ArrayList<>(List.of(Topic.create(stack.broker(), name, Map.of())));
        while (partitions.size() < count) {
            partitions.add(partitions.get(partitions.size() - 1).expand(stack.broker()));
        }
        return partitions;
    }

    private static void produce(Topic partition, String codec) throws Exception {
        try (Workload workload = new Workload(partition, Map.of("compression.type", codec))) {
            workload.send(RECORDS);
        }
    }

    private static void deleteOldestSegment(Archive archive, Topic first) throws Exception {
        long start = archive.segments(first.name()).get(0).endOffset();
        first.deleteRecordsBefore(start);
        Await.until(
                "the oldest segment to go",
                () -> archive.segments(first.name()).get(0).startOffset() == start);
    }

    List<ExpectedTopic> allTopics() {
        return List.of(orders, committedOrders, payments);
    }

    @Override
    public void close() throws IOException {
        stack.close();
    }
}
