package io.coldlog.e2e;

import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import org.apache.kafka.clients.admin.OffsetSpec;

/**
 * The records of two producers' interleaved transactions, some of which are aborted.
 *
 * @param committed the records that {@code read_committed} returns
 * @param all the records that {@code read_uncommitted} returns
 * @param longAbort an aborted transaction that begins in an earlier segment than its marker
 * @param longCommit a committed transaction that also spans segments
 */
record Transactions(List<Entry> committed, List<Entry> all, List<Entry> longAbort, List<Entry> longCommit) {
    /** More records than a segment holds. */
    private static final int LONG = 1_500;

    /** The number of transaction markers, one for each transaction that is written. */
    private static final int MARKERS = 8;

    static Transactions write(Topic topic) throws Exception {
        return write(topic, settings -> new Workload(topic, settings));
    }

    /** Writes the transactions with producers that {@code workloads} creates from the given settings. */
    static Transactions write(Topic topic, Function<Map<String, String>, Workload> workloads) throws Exception {
        long start = topic.offset(OffsetSpec.latest());
        var written = new Transactions(new ArrayList<>(), new ArrayList<>(), new ArrayList<>(), new ArrayList<>());
        try (Workload slow = transactional(topic.name() + "-slow", workloads);
                Workload quick = transactional(topic.name() + "-quick", workloads)) {
            // The first segment has no abort marker, and so no transaction index, yet it holds aborted records.
            slow.producer().beginTransaction();
            written.longAbort.addAll(slow.send(100));
            written.writeTransaction(quick, 200, true);
            written.longAbort.addAll(slow.send(LONG));
            written.writeTransaction(quick, 50, false);
            written.longAbort.addAll(slow.send(LONG));
            written.end(slow, written.longAbort, false);

            slow.producer().beginTransaction();
            written.longCommit.addAll(slow.send(LONG));
            for (int i = 0; i < 4; i++) {
                written.writeTransaction(quick, 30, i % 2 == 1);
            }
            written.longCommit.addAll(slow.send(100));
            written.end(slow, written.longCommit, true);
        }
        written.committed.sort(Comparator.comparingLong(Entry::offset));
        written.all.sort(Comparator.comparingLong(Entry::offset));
        // The broker writes a transaction's marker after it has replied to the producer.
        Await.until("every marker", () -> topic.offset(OffsetSpec.latest()) == start + written.all.size() + MARKERS);
        return written;
    }

    static Workload transactional(String id, Function<Map<String, String>, Workload> workloads) {
        var workload = workloads.apply(Map.of("transactional.id", id, "transaction.timeout.ms", "600000"));
        workload.producer().initTransactions();
        return workload;
    }

    private void writeTransaction(Workload workload, int count, boolean commit) throws Exception {
        workload.producer().beginTransaction();
        end(workload, workload.send(count), commit);
    }

    private void end(Workload workload, List<Entry> records, boolean commit) {
        all.addAll(records);
        if (commit) {
            workload.producer().commitTransaction();
            committed.addAll(records);
        } else {
            workload.producer().abortTransaction();
        }
    }
}
