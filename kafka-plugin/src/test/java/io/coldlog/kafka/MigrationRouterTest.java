package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_FINISHED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.DeleteAllResponse;
import io.coldlog.internal.v1.ReadIndexResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.Status;
import java.io.InputStream;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.Function;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadataUpdate;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Tests whether each call goes to coldlog or to the previous plugin. */
class MigrationRouterTest extends PluginFixture {
    private static final RemoteStorageException ABSENT = new RemoteResourceNotFoundException("no such object");

    private final List<String> previousPluginCalls = new CopyOnWriteArrayList<>();
    private final Map<String, RemoteStorageException> failures = new ConcurrentHashMap<>();
    private RemoteLogSegmentMetadata segment = segment(COPY_SEGMENT_FINISHED, null);

    @BeforeEach
    void usePrevious() {
        Function<String, RemoteStorageException> script = call -> {
            previousPluginCalls.add(call);
            return failures.get(call);
        };
        plugin.close();
        plugin = new ColdlogStorageManager(new Timeouts(LONG, LONG, LONG, LONG), System::nanoTime, () -> caller);
        plugin.configure(Map.of(
                "address",
                "unix:" + socket(),
                "previous.class.name",
                FakePlugin.class.getName(),
                "previous.script",
                script));
        previousPluginCalls.clear();
    }

    @AfterEach
    void assertNoOtherSidecarCall() {
        SegmentsGrpc.getServiceDescriptor()
                .getMethods()
                .forEach(method -> assertFalse(sidecar.hasCall(method), method::getFullMethodName));
    }

    @Test
    void theOwnerOfAPreviousSegmentIsLookedUpOnce() throws Exception {
        var first = index(IndexType.OFFSET);
        answer(Status.NOT_FOUND);
        assertEquals("OFFSET", first.result());
        assertEquals("TRANSACTION", index(IndexType.TRANSACTION).result());
        assertEquals(
                "log from 5", text(() -> plugin.fetchLogSegment(segment, 5)).result());
        assertEquals(
                "log from 5 to 9",
                text(() -> plugin.fetchLogSegment(segment, 5, 9)).result());
        delete().result();
        plugin.close();
        assertEquals(List.of("delete", "close"), previousPluginCalls.subList(4, 6));
    }

    @Test
    void customMetadataNeedsNoSidecar() throws Exception {
        segment = segment(RemoteLogSegmentState.DELETE_SEGMENT_STARTED, new CustomMetadata(new byte[1]));
        index(IndexType.OFFSET).result();
        delete().result();
        assertEquals(List.of("OFFSET", "delete"), previousPluginCalls);
    }

    @Test
    void aColdlogSegmentNeverReachesThePreviousPlugin() throws Exception {
        assertColdlogIndexIsRead();
        var absent = index(IndexType.TRANSACTION);
        sidecar.accept(SegmentsGrpc.getReadIndexMethod())
                .reply(ReadIndexResponse.getDefaultInstance())
                .end(Status.OK);
        absent.assertFails(RemoteResourceNotFoundException.class, "has no TRANSACTION index");
        assertDeleteWorks(delete());
        assertEquals(List.of(), previousPluginCalls);
    }

    @ParameterizedTest
    @EnumSource(names = {"UNAVAILABLE", "DATA_LOSS", "FAILED_PRECONDITION", "PERMISSION_DENIED"})
    void aFailedLookupDoesNotDecideTheOwner(Status.Code code) throws Exception {
        var read = index(IndexType.TRANSACTION);
        answer(code.toStatus());
        read.assertFails(RemoteStorageException.class, code.name());
        assertColdlogIndexIsRead();
        assertEquals(List.of(), previousPluginCalls);
    }

    @Test
    void theOwnerOfAnUnfinishedCopyIsNotCached() throws Exception {
        segment = SEGMENT;
        var early = index(IndexType.TIMESTAMP);
        answer(Status.NOT_FOUND);
        early.result();
        segment = segment(COPY_SEGMENT_FINISHED, null);
        assertColdlogIndexIsRead();
    }

    @Test
    void aPreviousSegmentMayHaveNoTransactionIndex() throws Exception {
        failures.put("TRANSACTION", ABSENT);
        var read = index(IndexType.TRANSACTION);
        answer(Status.NOT_FOUND);
        read.assertFails(RemoteResourceNotFoundException.class, "no such object");
        assertEquals("OFFSET", index(IndexType.OFFSET).result());
    }

    @Test
    void aSegmentMissingFromBothPluginsFailsAndIsLookedUpAgain() throws Exception {
        failures.putAll(Map.of("TRANSACTION", ABSENT, "OFFSET", ABSENT));
        var read = index(IndexType.TRANSACTION);
        answer(Status.NOT_FOUND);
        read.assertFails(RemoteStorageException.class, "cannot read the TRANSACTION index");
        assertColdlogIndexIsRead();
    }

    @Test
    void deletingAPreviousSegmentLeavesNoTombstone() throws Exception {
        failures.put("delete", new RemoteStorageException("the old bucket is down"));
        var delete = delete();
        answer(Status.NOT_FOUND);
        delete.assertFails(RemoteStorageException.class, "the old bucket is down");
    }

    @ParameterizedTest
    @EnumSource(names = {"COPY_SEGMENT_STARTED", "DELETE_SEGMENT_STARTED"})
    void anUnfinishedCopyOrDeleteIsDeletedOnBothSides(RemoteLogSegmentState state) throws Exception {
        segment = segment(state, null);
        failures.put("delete", ABSENT);
        var delete = delete();
        answer(Status.NOT_FOUND);
        assertDeleteWorks(delete);
        assertEquals(List.of("delete"), previousPluginCalls);
    }

    @Test
    void aDamagedSegmentCanStillBeDeleted() throws Exception {
        var delete = delete();
        answer(Status.DATA_LOSS);
        assertDeleteWorks(delete);
    }

    @Test
    void inAnOutageADeleteReachesThePreviousPluginAndStillFails() throws Exception {
        var delete = delete();
        answer(Status.UNAVAILABLE);
        sidecar.accept(SegmentsGrpc.getDeleteMethod()).end(Status.UNAVAILABLE);
        delete.assertFails(RemoteStorageException.class, "UNAVAILABLE");
        assertEquals(List.of("delete"), previousPluginCalls);
    }

    @Test
    void aDeletedTopicsPreviousSegmentsAreDeletedInTheBackground() throws Exception {
        segment = segment(COPY_SEGMENT_FINISHED, new CustomMetadata(new byte[] {1}));
        caller = Caller.TOPIC_DELETION;
        delete().result();
        assertEquals(List.of(), previousPluginCalls);

        sidecar.accept(SegmentsGrpc.getDeleteAllMethod())
                .reply(DeleteAllResponse.getDefaultInstance())
                .end(Status.OK);
        await("the previous plugin's delete", () -> previousPluginCalls.equals(List.of("delete")));
    }

    /**
     * Asserts that an index is read from the sidecar. The first call finds the segment's owner, and the second reads.
     */
    private void assertColdlogIndexIsRead() throws Exception {
        var read = index(IndexType.OFFSET);
        var ours = ReadIndexResponse.newBuilder().setSize(4).setData(ByteString.copyFromUtf8("ours"));
        for (int i = 0; i < 2; i++) {
            sidecar.accept(SegmentsGrpc.getReadIndexMethod())
                    .reply(ours.build())
                    .end(Status.OK);
        }
        assertEquals("ours", read.result());
    }

    private void answer(Status status) throws InterruptedException {
        sidecar.accept(SegmentsGrpc.getReadIndexMethod()).end(status);
    }

    @Override
    BrokerThread<Void> delete() {
        return delete(segment);
    }

    private BrokerThread<String> index(IndexType type) {
        return text(() -> plugin.fetchIndex(segment, type));
    }

    private static BrokerThread<String> text(Callable<InputStream> read) {
        return new BrokerThread<>(() -> new String(read.call().readAllBytes(), UTF_8));
    }

    private static RemoteLogSegmentMetadata segment(RemoteLogSegmentState state, CustomMetadata custom) {
        return SEGMENT.createWithUpdates(new RemoteLogSegmentMetadataUpdate(
                SEGMENT.remoteLogSegmentId(), 0, Optional.ofNullable(custom), state, 7));
    }
}
