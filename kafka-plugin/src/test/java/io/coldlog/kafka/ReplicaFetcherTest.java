package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.FindSegmentResponse;
import io.coldlog.internal.v1.LoadResponse;
import io.coldlog.internal.v1.ReadIndexResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.internal.v1.StoredSegment;
import io.grpc.Status;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Supplier;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Tests that a replica fetcher's call times out while the sidecar is slow, and that its retry gets the late result. */
class ReplicaFetcherTest extends PluginFixture {
    private static final TopicIdPartition PARTITION = SEGMENT.topicIdPartition();
    private static final String NOT_YET = "has not yet returned";

    private final ColdlogMetadataManager manager = new ColdlogMetadataManager(() -> caller);

    @BeforeEach
    void startManager() {
        caller = Caller.REPLICA_FETCHER;
        manager.configure(Map.of("address", "unix:" + socket()));
    }

    @AfterEach
    void stopManager() {
        manager.close();
    }

    @Test
    void indexesThatComeLateAreKeptForTheRetry() throws Exception {
        fetch(IndexType.LEADER_EPOCH).assertFails(RemoteStorageException.class, NOT_YET);
        fetch(IndexType.LEADER_EPOCH).assertFails(RemoteStorageException.class, NOT_YET);
        answerIndex();
        answerIndex();

        assertEquals(
                "INDEX_KIND_LEADER_EPOCHS",
                retry(() -> fetch(IndexType.LEADER_EPOCH)).result());
        assertEquals(
                "INDEX_KIND_PRODUCER_SNAPSHOT",
                fetch(IndexType.PRODUCER_SNAPSHOT).result());
        assertFalse(sidecar.hasCall(SegmentsGrpc.getReadIndexMethod()));
    }

    @Test
    void aFailureIsReportedOnceAndThenTheLoadIsRepeated() throws Exception {
        fetch(IndexType.LEADER_EPOCH).assertFails(RemoteStorageException.class, NOT_YET);
        sidecar.accept(SegmentsGrpc.getReadIndexMethod()).end(Status.UNAVAILABLE.withDescription("the store is down"));
        retry(() -> fetch(IndexType.LEADER_EPOCH)).assertFails(RemoteStorageException.class, "the store is down");

        fetch(IndexType.LEADER_EPOCH).assertFails(RemoteStorageException.class, NOT_YET);
        answerIndex();
        answerIndex();
        assertEquals(
                "INDEX_KIND_LEADER_EPOCHS",
                retry(() -> fetch(IndexType.LEADER_EPOCH)).result());
    }

    @Test
    void aPartitionIsNotReadyUntilItsListingComes() throws Exception {
        manager.onPartitionLeadershipChanges(Set.of(), Set.of(PARTITION));
        assertFalse(new BrokerThread<>(() -> manager.isReady(PARTITION)).result());
        sidecar.accept(SegmentsGrpc.getLoadMethod())
                .reply(LoadResponse.getDefaultInstance())
                .end(Status.OK);
        await("the partition to be ready", () -> manager.isReady(PARTITION));
    }

    @Test
    void aLookupIsAnsweredOnlyOnceTheSegmentsSnapshotHasBeenRead() throws Exception {
        manager.onPartitionLeadershipChanges(Set.of(), Set.of(PARTITION));
        lookUp().assertFails(RemoteStorageException.class, NOT_YET);
        var stored =
                StoredSegment.newBuilder().setSegment(Segments.toProto(SEGMENT)).setSize(LOG.length);
        sidecar.accept(SegmentsGrpc.getFindSegmentMethod())
                .reply(FindSegmentResponse.newBuilder().setFound(stored).build())
                .end(Status.OK);
        lookUp().assertFails(RemoteStorageException.class, NOT_YET);

        answerIndex();
        assertEquals(
                Optional.of(SEGMENT.remoteLogSegmentId()), retry(this::lookUp).result());
    }

    /** Repeats the call, as Kafka does, until the load has ended. */
    private static <T> BrokerThread<T> retry(Supplier<BrokerThread<T>> call) throws Exception {
        var last = new AtomicReference<BrokerThread<T>>();
        await("the load to end", () -> {
            last.set(call.get());
            try {
                last.get().result();
                return true;
            } catch (ExecutionException e) {
                return !e.getCause().getMessage().contains(NOT_YET);
            }
        });
        return last.get();
    }

    private BrokerThread<Optional<RemoteLogSegmentId>> lookUp() {
        return new BrokerThread<>(() ->
                manager.remoteLogSegmentMetadata(PARTITION, 5, 199).map(RemoteLogSegmentMetadata::remoteLogSegmentId));
    }

    private BrokerThread<String> fetch(IndexType type) {
        return new BrokerThread<>(
                () -> ByteString.readFrom(plugin.fetchIndex(SEGMENT, type)).toStringUtf8());
    }

    /** Answers an index request with the name of the requested kind as its content. */
    private void answerIndex() throws Exception {
        var call = sidecar.accept(SegmentsGrpc.getReadIndexMethod());
        ByteString index = ByteString.copyFromUtf8(call.request().getKind().name());
        call.reply(ReadIndexResponse.newBuilder()
                        .setSize(index.size())
                        .setData(index)
                        .build())
                .end(Status.OK);
    }
}
