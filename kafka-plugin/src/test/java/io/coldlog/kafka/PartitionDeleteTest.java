package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.internal.v1.DeleteAllRequest;
import io.coldlog.internal.v1.DeleteAllResponse;
import io.coldlog.internal.v1.DeleteResponse;
import io.coldlog.internal.v1.ListSegmentsResponse;
import io.coldlog.internal.v1.LoadResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.internal.v1.StoredSegment;
import io.grpc.Status;
import java.nio.file.Files;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/**
 * Tests the partition deletes that Kafka requests only once, on its metadata thread. Each call must return before the
 * sidecar replies.
 */
class PartitionDeleteTest extends PluginFixture {
    private static final TopicIdPartition PARTITION = SEGMENT.topicIdPartition();

    private ColdlogMetadataManager manager;

    @BeforeEach
    void startManagers() {
        usePlugin(LONG_TIMEOUTS, Map.of("log.dirs", dir.toString()));
        manager = new ColdlogMetadataManager(() -> caller);
        manager.configure(Map.of("address", "unix:" + socket(), "log.dir", dir.toString(), "cluster.id", "blue"));
    }

    @AfterEach
    void stopManager() {
        manager.close();
    }

    @Test
    void aTopicDeleteSurvivesRestartsAndFailures() throws Exception {
        sidecar.close();
        caller = Caller.TOPIC_DELETION;
        delete().result();
        delete().result();
        restartManagers();
        startSidecar();

        sidecar.accept(SegmentsGrpc.getDeleteAllMethod()).end(Status.UNAVAILABLE);
        DeleteAllRequest request = answerDeleteAll();
        assertEquals(Segments.toProto(PARTITION), request.getPartition());
        assertTrue(request.getTopicDeleted());
        awaitNoJournal(ColdlogStorageManager.JOURNAL);
        assertFalse(sidecar.hasCall(SegmentsGrpc.getDeleteAllMethod()));
    }

    @Test
    void disablingTieringWithKafkasManagerDeletesOnlyTheNamedSegments() throws Exception {
        caller = Caller.TIERING_DISABLED;
        delete().result();
        answerDelete();
        awaitNoJournal(ColdlogStorageManager.JOURNAL);
        assertFalse(sidecar.hasCall(SegmentsGrpc.getDeleteAllMethod()));
    }

    @Test
    void theMetadataManagerDeletesATopicInTheBackground() throws Exception {
        listAs(Caller.TOPIC_DELETION);
        var first = sidecar.accept(SegmentsGrpc.getDeleteAllMethod());
        assertEquals("blue", first.header("coldlog-cluster-id"));
        restartManagers();

        assertTrue(answerDeleteAll().getTopicDeleted());
        awaitNoJournal(ColdlogMetadataManager.JOURNAL);
    }

    @Test
    void anOlderSidecarIsAskedToDeleteEachSegment() throws Exception {
        listAs(Caller.TOPIC_DELETION);
        answerAsAnOlderSidecar(Status.PERMISSION_DENIED.withDescription(
                "client `kafka` has the role `broker`, and no role may call this method"));
        answerDelete();
        awaitNoJournal(ColdlogMetadataManager.JOURNAL);
    }

    @Test
    void anOlderSidecarKeepsTheSegmentsOfATopicThatWasTieredAgain() throws Exception {
        listAs(Caller.TIERING_DISABLED);
        answerAsAnOlderSidecar(Status.UNIMPLEMENTED);
        awaitNoJournal(ColdlogMetadataManager.JOURNAL);
        assertFalse(sidecar.hasCall(SegmentsGrpc.getDeleteMethod()));
    }

    @Test
    void reenablingTieringCancelsAnUnfinishedDelete() throws Exception {
        listAs(Caller.TIERING_DISABLED);
        var first = sidecar.accept(SegmentsGrpc.getDeleteAllMethod());
        manager.onPartitionLeadershipChanges(Set.of(PARTITION), Set.of());
        assertFalse(Files.exists(dir.resolve(ColdlogMetadataManager.JOURNAL)));
        first.end(Status.UNAVAILABLE);

        // Deletes run in order, so the next one shows that the cancelled one was not repeated.
        listAs(Caller.TOPIC_DELETION);
        assertTrue(answerDeleteAll().getTopicDeleted());
    }

    @Test
    void aPartitionIsNotTieredAgainUntilADeleteThatHasBegunEnds() throws Exception {
        listAs(Caller.TIERING_DISABLED);
        var delete = sidecar.accept(SegmentsGrpc.getDeleteAllMethod());
        assertFalse(delete.request().getTopicDeleted());
        manager.onPartitionLeadershipChanges(Set.of(PARTITION), Set.of());
        answerLoad();
        assertFalse(manager.isReady(PARTITION));

        delete.reply(DeleteAllResponse.getDefaultInstance()).end(Status.OK);
        await("the partition to be ready", () -> manager.isReady(PARTITION));
    }

    @Test
    void aPartitionDeleteCancelsAStalledIndexRead() throws Exception {
        var read = new BrokerThread<>(() -> plugin.fetchIndex(SEGMENT, IndexType.OFFSET));
        sidecar.accept(SegmentsGrpc.getReadIndexMethod());
        caller = Caller.TOPIC_DELETION;
        delete().result();
        read.assertFails(RemoteStorageException.class, "CANCELLED");
    }

    private void restartManagers() {
        stopManager();
        startManagers();
    }

    private void listAs(Caller listingCaller) throws Exception {
        caller = listingCaller;
        assertFalse(new BrokerThread<>(() -> manager.listRemoteLogSegments(PARTITION))
                .result()
                .hasNext());
        caller = Caller.TIERING_POOL;
    }

    private DeleteAllRequest answerDeleteAll() throws Exception {
        var call = sidecar.accept(SegmentsGrpc.getDeleteAllMethod());
        DeleteAllRequest request = call.request();
        call.reply(DeleteAllResponse.getDefaultInstance()).end(Status.OK);
        return request;
    }

    /** Refuses {@code DeleteAll}, and then lists one segment that was stored after the delete was requested. */
    private void answerAsAnOlderSidecar(Status refusal) throws Exception {
        sidecar.accept(SegmentsGrpc.getDeleteAllMethod()).end(refusal);
        var stored =
                StoredSegment.newBuilder().setSegment(Segments.toProto(SEGMENT)).setStoredAtMs(Long.MAX_VALUE);
        sidecar.accept(SegmentsGrpc.getListSegmentsMethod())
                .reply(ListSegmentsResponse.newBuilder().addSegments(stored).build())
                .end(Status.OK);
    }

    private void answerDelete() throws Exception {
        var call = sidecar.accept(SegmentsGrpc.getDeleteMethod());
        assertEquals(Segments.toProto(SEGMENT), call.request().getSegment());
        call.reply(DeleteResponse.getDefaultInstance()).end(Status.OK);
    }

    private void answerLoad() throws Exception {
        sidecar.accept(SegmentsGrpc.getLoadMethod())
                .reply(LoadResponse.getDefaultInstance())
                .end(Status.OK);
    }

    private void awaitNoJournal(String name) throws Exception {
        await("the journal to be removed", () -> !Files.exists(dir.resolve(name)));
    }
}
