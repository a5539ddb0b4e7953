package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.IndexKind;
import io.coldlog.internal.v1.ReadIndexRequest;
import io.coldlog.internal.v1.ReadIndexResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.kafka.ScriptedSidecar.Exchange;
import io.grpc.Status;
import java.io.InputStream;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/**
 * Tests index fetches. A wrong result would persist, because Kafka caches an index indefinitely, and caches "not found"
 * for a transaction index as "no aborts".
 */
class IndexTest extends PluginFixture {
    private static final byte[] INDEX = randomBytes(100);
    private static final ReadIndexResponse ABSENT = ReadIndexResponse.getDefaultInstance();

    @ParameterizedTest
    @CsvSource({
        "OFFSET, INDEX_KIND_OFFSET",
        "TIMESTAMP, INDEX_KIND_TIME",
        "TRANSACTION, INDEX_KIND_TRANSACTION",
        "PRODUCER_SNAPSHOT, INDEX_KIND_PRODUCER_SNAPSHOT",
        "LEADER_EPOCH, INDEX_KIND_LEADER_EPOCHS"
    })
    void joinsAnIndexThatArrivesInParts(IndexType type, IndexKind kind) throws Exception {
        var fetch = fetch(type);
        var call = accept();
        assertEquals(kind, call.request().getKind());
        call.reply(part(0, 60)).reply(part(60, 100)).end(Status.OK);
        assertArrayEquals(INDEX, fetch.result().readAllBytes());
    }

    @Test
    void anEmptyFileIsAnEmptyStream() throws Exception {
        var fetch = fetch(IndexType.TRANSACTION);
        accept().reply(ReadIndexResponse.newBuilder().setSize(0).build()).end(Status.OK);
        assertEquals(-1, fetch.result().read());
    }

    @Test
    void anAbsentFileIsNotFound() throws Exception {
        var fetch = fetch(IndexType.TRANSACTION);
        accept().reply(ABSENT).end(Status.OK);
        fetch.assertFails(RemoteResourceNotFoundException.class, "has no TRANSACTION index");
    }

    @Test
    void aMissingSegmentIsNeverAMissingTransactionIndex() throws Exception {
        var offsets = fetch(IndexType.OFFSET);
        accept().end(Status.NOT_FOUND);
        offsets.assertFails(RemoteResourceNotFoundException.class, "NOT_FOUND");

        var transactions = fetch(IndexType.TRANSACTION);
        accept().end(Status.NOT_FOUND);
        transactions.assertFails(RemoteStorageException.class, "NOT_FOUND");
    }

    @Test
    void aCallWithNoReplyIsAnError() throws Exception {
        var fetch = fetch(IndexType.TRANSACTION);
        accept().end(Status.OK);
        fetch.assertFails(RemoteStorageException.class, "no reply");
    }

    @Test
    void anIndexIsAbsentOnlyIfTheCallSucceeds() throws Exception {
        var fetch = fetch(IndexType.TRANSACTION);
        accept().reply(ABSENT).end(Status.UNAVAILABLE);
        fetch.assertFails(RemoteStorageException.class, "UNAVAILABLE");
    }

    @Test
    void theWrongNumberOfBytesIsAnError() throws Exception {
        var tooFew = fetch(IndexType.TRANSACTION);
        accept().reply(part(0, 60)).end(Status.OK);
        tooFew.assertFails(RemoteStorageException.class, "got 60 bytes of 100");

        var tooMany = fetch(IndexType.TRANSACTION);
        accept().reply(part(0, 60)).reply(part(0, 60));
        tooMany.assertFails(RemoteStorageException.class, "got 120 bytes of 100");
    }

    @Test
    void anInterruptInMidIndexFailsTheCall() throws Exception {
        var fetch = fetch(IndexType.TRANSACTION);
        var call = accept().reply(part(0, 60));
        fetch.assertInterruptFailsWith(RemoteStorageException.class);
        call.awaitCancel();
    }

    private BrokerThread<InputStream> fetch(IndexType type) {
        return new BrokerThread<>(() -> plugin.fetchIndex(SEGMENT, type));
    }

    private Exchange<ReadIndexRequest, ReadIndexResponse> accept() throws InterruptedException {
        return sidecar.accept(SegmentsGrpc.getReadIndexMethod());
    }

    private static ReadIndexResponse part(int from, int to) {
        return ReadIndexResponse.newBuilder()
                .setSize(INDEX.length)
                .setData(ByteString.copyFrom(INDEX, from, to - from))
                .build();
    }
}
