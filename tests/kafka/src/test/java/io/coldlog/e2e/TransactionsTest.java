package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;

/** Tests both isolation levels on tiered transactions that span segments. */
class TransactionsTest extends BrokerTest {
    static final Map<String, String> READ_COMMITTED = Map.of("isolation.level", "read_committed");

    @Test
    void bothIsolationLevelsHoldForTheConsumerAndForCat() throws Exception {
        Topic topic = topic("transactions");
        Transactions written = Transactions.write(topic);
        topic.offload();
        assertSpansSegments(topic, written.longAbort());
        assertSpansSegments(topic, written.longCommit());

        Replay.assertFrom(topic, 0, written.committed(), READ_COMMITTED);
        Replay.assertAllRecords(topic, written.all());
        archive.assertCat(written.committed(), topic.name());
        archive.assertCat(written.all(), topic.name(), "--uncommitted");

        // Start reading inside the aborted transaction, so that the reader never sees its first record.
        long inside = written.longAbort().get(written.longAbort().size() / 2).offset();
        List<Entry> rest = written.committed().stream()
                .filter(entry -> entry.offset() >= inside)
                .toList();
        Replay.assertFrom(topic, inside, rest, READ_COMMITTED);
        archive.assertCat(rest, topic.name(), "--from", String.valueOf(inside));
    }

    private void assertSpansSegments(Topic topic, List<Entry> transaction) throws Exception {
        long first = transaction.get(0).offset();
        long last = transaction.get(transaction.size() - 1).offset();
        assertTrue(archive.segments(topic.name()).stream()
                .anyMatch(segment -> first < segment.startOffset() && segment.startOffset() <= last));
    }
}
