package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.junit.jupiter.api.Assertions.assertDoesNotThrow;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Dirs;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Predicate;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/**
 * Tests that the broker keeps working while its sidecar is down, cannot open its files, or is disconnected mid-call.
 */
class SidecarFaultsTest extends BrokerTest {
    private static final String NO_CONNECTION = "no connection to the coldlog sidecar";
    private static final String STREAMING = "Streaming segments that the sidecar cannot open";

    @Override
    boolean expectsFailedCalls() {
        return true;
    }

    @AfterEach
    void restoreTheSidecar() throws Exception {
        stack.startSidecar();
    }

    @Test
    void segmentsWaitOnTheBrokerForALateSidecar() throws Exception {
        stack.sidecar().kill();
        Topic topic = topic("late-sidecar");
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.startOffload();
        broker.awaitLog(mark, NO_CONNECTION);
        Replay.assertAllRecords(topic, records);

        stack.startSidecar();
        topic.offload();
        Replay.assertAllRecords(topic, records);
    }

    @Test
    void aConsumerSurvivesASidecarRestartWithAnEmptyDataDir() throws Exception {
        Topic topic = topic("empty-data-dir");
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.offload();

        stack.sidecar().kill();
        Dirs.delete(stack.sidecar().dataDir());
        var replay = CompletableFuture.runAsync(() -> Replay.assertAllRecords(topic, records));
        broker.awaitLog(mark, NO_CONNECTION);
        stack.startSidecar();
        replay.get();
    }

    @Test
    void segmentsAreStreamedToASidecarThatCannotOpenThem() throws Exception {
        assertFalse(broker.logSince(0).contains(STREAMING), "a sidecar with --log-dir was not sent paths");
        stack.sidecar().start("unix:" + stack.socket(), List.of());
        Topic topic = topic("streamed");
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.offload();

        Replay.assertAllRecords(topic, records);
        assertEquals(
                1,
                broker.logSince(0)
                        .lines()
                        .filter(line -> line.contains(STREAMING))
                        .count());
    }

    /** Another broker may already rely on a copy whose reply was lost, so this one must not delete it. */
    @Test
    void aCopyWhoseReplyIsLostIsNotCleanedUp() throws Exception {
        // Forward the replies to the plugin's reports, and drop the first reply after the copy is stored.
        try (ReplyDroppingProxy proxy = proxy(anyReply -> hasSegment("lost-reply"))) {
            Topic topic = topic("lost-reply");
            List<Entry> records = Workload.produce(topic, 100);
            topic.offload();
            assertTrue(proxy.hasDroppedReply());

            assertEquals(2, archive.objects(topic.name(), ".live").size(), "the unconfirmed copy and its repeat");
            assertEquals(List.of(), archive.objects(topic.name(), ".gone"));
            boolean beforeRetriable = Project.kafkaVersion().matches("(3\\.9|4\\.[01])\\..*");
            broker.awaitLog(mark, beforeRetriable ? "UnconfirmedCopy" : "Copy failed with retriable error");
            Replay.assertAllRecords(topic, records);
            archive.assertCat(records, topic.name());
        }
    }

    /** If the broker cached the failure as "no aborts", it would show aborted records from then on. */
    @Test
    void abortedRecordsStayHiddenAfterABrokenFetchOfTheirIndex() throws Exception {
        Topic topic = topic("broken-index-fetch");
        Transactions written = Transactions.write(topic);
        Path firstIndex = Dirs.files(topic.dir()).stream()
                .filter(file ->
                        file.toString().endsWith(".txnindex") && file.toFile().length() > 0)
                .findFirst()
                .orElseThrow();
        String aborts = Files.readString(firstIndex, ISO_8859_1);
        topic.offload();

        try (ReplyDroppingProxy proxy = proxy(reply -> new String(reply, ISO_8859_1).contains(aborts))) {
            Replay.assertFrom(topic, 0, written.committed(), TransactionsTest.READ_COMMITTED);
            assertTrue(proxy.hasDroppedReply());
            broker.awaitLog(mark, "cannot read the TRANSACTION index");
        }
    }

    private boolean hasSegment(String topic) {
        return !assertDoesNotThrow(() -> archive.objects(topic, ".live")).isEmpty();
    }

    private ReplyDroppingProxy proxy(Predicate<byte[]> shouldDrop) throws Exception {
        Path behind = stack.socket().resolveSibling("behind.sock");
        stack.sidecar().start("unix:" + behind, List.of(broker.logDir()));
        return new ReplyDroppingProxy(stack.socket(), behind, shouldDrop);
    }
}
