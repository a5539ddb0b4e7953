package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.CopyHeader;
import io.coldlog.internal.v1.CopyRequest;
import io.coldlog.internal.v1.CopyResponse;
import io.coldlog.internal.v1.IndexFiles;
import io.coldlog.internal.v1.LogSource;
import io.coldlog.internal.v1.Segment;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.kafka.ScriptedSidecar.Exchange;
import io.grpc.Status;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import java.util.List;
import java.util.Optional;
import java.util.zip.CRC32C;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/**
 * Tests segment uploads and the exception that each failure throws.
 *
 * <p>Kafka deletes the remote segment after a {@link RemoteStorageException}, but not after an
 * {@link UnconfirmedCopyException}. These tests use the oldest supported Kafka, which has no retriable exception. The
 * end-to-end tests cover that one.
 */
class CopyTest extends PluginFixture {
    private Path log;
    private Optional<Path> transactionIndex = Optional.empty();

    @BeforeEach
    void writeSegment() throws IOException {
        log = Files.write(dir.resolve("100.log"), LOG);
        Files.writeString(dir.resolve("100.index"), "");
        Files.writeString(dir.resolve("100.timeindex"), "times");
        Files.writeString(dir.resolve("200.snapshot"), "producers");
    }

    @Test
    void sendsThePathAndTheIndexes() throws Exception {
        var copy = copy();
        var call = accept();
        CopyHeader header = call.request().getHeader();
        succeed(call);
        assertEquals(Optional.empty(), copy.result());

        Segment segment = header.getSegment();
        assertEquals("orders", segment.getPartition().getTopic());
        assertEquals(3, segment.getPartition().getPartition());
        assertEquals(
                "00000000000000010000000000000002", hex(segment.getPartition().getTopicId()));
        assertEquals("00000000000000040000000000000005", hex(segment.getId()));
        assertEquals(List.of(100L, 199L), List.of(segment.getStartOffset(), segment.getEndOffset()));
        assertEquals(
                List.of("2@100", "5@150"),
                segment.getEpochsList().stream()
                        .map(epoch -> epoch.getEpoch() + "@" + epoch.getStartOffset())
                        .toList());
        assertEquals(1234, header.getMaxTimestampMs());
        assertEquals(7, header.getBrokerId());
        assertEquals(LOG.length, header.getLog().getSize());
        assertEquals(log.toString(), header.getLog().getFile().getPath());
        assertEquals(
                Files.getAttribute(log, "unix:ino"), header.getLog().getFile().getInode());
        assertEquals(
                IndexFiles.newBuilder()
                        .setOffset(ByteString.EMPTY)
                        .setTime(ByteString.copyFromUtf8("times"))
                        .setProducerSnapshot(ByteString.copyFromUtf8("producers"))
                        .setLeaderEpochs(ByteString.copyFromUtf8("epochs"))
                        .build(),
                header.getIndexes());
    }

    @Test
    void anEmptyTransactionIndexIsNotAnAbsentOne() throws Exception {
        transactionIndex = Optional.of(Files.createFile(dir.resolve("100.txnindex")));
        copy();
        assertTrue(accept().request().getHeader().getIndexes().hasTransaction());
    }

    @Test
    void aTransactionIndexThatVanishedFailsTheCopy() {
        transactionIndex = Optional.of(dir.resolve("100.txnindex"));
        copy().assertFails(RemoteStorageException.class, "100.txnindex");
        assertFalse(sidecar.hasCall(SegmentsGrpc.getCopyMethod()));
    }

    @ParameterizedTest
    @EnumSource(names = {"PERMISSION_DENIED", "NOT_FOUND"})
    void streamsARefusedFileEvenAfterItsRename(Status.Code refusal) throws Exception {
        var copy = copy();
        var byPath = accept();
        Files.move(log, dir.resolve("100.log.deleted"));
        byPath.refuse(refusal.toStatus());

        var streamed = accept();
        LogSource source = streamed.request().getHeader().getLog();
        ByteString received = ByteString.EMPTY;
        while (received.size() < source.getSize()) {
            received = received.concat(streamed.request().getChunk());
        }
        succeed(streamed);
        copy.result();

        CRC32C crc = new CRC32C();
        crc.update(LOG);
        assertEquals((int) crc.getValue(), source.getStreamed().getCrc32C());
        assertArrayEquals(LOG, received.toByteArray());
    }

    /** The file is truncated after the header arrives. Only a sender that obeys flow control has yet to read it all. */
    @Test
    void aStreamIsReadNoFasterThanTheSidecarTakesIt() throws Exception {
        var copy = copy();
        var streamed = forceStreaming();
        streamed.request();
        streamed.request();
        Files.write(log, new byte[0]);
        streamed.acceptAllRequests();
        copy.assertFails(UnconfirmedCopyException.class, "100.log has 0 bytes");
        streamed.awaitCancel();
    }

    @Test
    void aRefusalEndsAStreamThatIsBlockedByFlowControl() throws Exception {
        var copy = copy();
        forceStreaming().refuse(Status.INVALID_ARGUMENT.withDescription("bad checksum"));
        copy.assertFails(RemoteStorageException.class, "bad checksum");
    }

    @Test
    void aShortFileIsNotStreamed() throws Exception {
        Files.write(log, new byte[10]);
        var copy = copy();
        accept().refuse(Status.PERMISSION_DENIED);
        copy.assertFails(RemoteStorageException.class, "has 10 bytes, not " + LOG.length);
    }

    @Test
    void kafkaMayCleanUpWhenTheSidecarIndexedNothing() throws Exception {
        var copy = copy();
        accept().refuse(Status.UNAVAILABLE.withDescription("the store is down"));
        copy.assertFails(RemoteStorageException.class, "the store is down");
    }

    @Test
    void kafkaMayCleanUpWhenThereWasNoConnection() {
        sidecar.close();
        usePlugin(new Timeouts(BRIEF, LONG, LONG, LONG));
        copy().assertFails(RemoteStorageException.class, "no connection");
    }

    @Test
    void deletingARefusedCopyMakesNoCall() throws Exception {
        refusedCopy();
        delete().result();
        assertFalse(sidecar.hasCall(SegmentsGrpc.getDeleteMethod()));
    }

    @Test
    void aSegmentThatMayBeIndexedIsDeletedEvenIfItsOtherCopiesWereRefused() throws Exception {
        refusedCopy();
        var copy = copy();
        accept().end(Status.UNAVAILABLE);
        copy.assertFails(UnconfirmedCopyException.class, "UNAVAILABLE");
        refusedCopy();
        assertDeleteWorks(delete());
    }

    private void refusedCopy() throws InterruptedException {
        var copy = copy();
        accept().refuse(Status.FAILED_PRECONDITION.withDescription("enabled = false"));
        copy.assertFails(RemoteStorageException.class, "enabled = false");
    }

    @Test
    void anErrorWithoutTheTrailerIsUnconfirmed() throws Exception {
        var copy = copy();
        accept().end(Status.UNAVAILABLE);
        copy.assertFails(UnconfirmedCopyException.class, "UNAVAILABLE");
    }

    @Test
    void theFirstCallsTrailerDoesNotApplyToTheSecond() throws Exception {
        var copy = copy();
        forceStreaming().end(Status.UNAVAILABLE);
        copy.assertFails(UnconfirmedCopyException.class, "UNAVAILABLE");
    }

    @Test
    void aLostReplyIsUnconfirmed() throws Exception {
        var copy = copy();
        accept().request();
        sidecar.close();
        copy.assertFails(UnconfirmedCopyException.class, "cannot copy");
    }

    @Test
    void aReplyFollowedByAnErrorIsUnconfirmed() throws Exception {
        var copy = copy();
        accept().reply(CopyResponse.getDefaultInstance()).end(Status.INTERNAL);
        copy.assertFails(UnconfirmedCopyException.class, "INTERNAL");
    }

    @Test
    void aCopyPastItsDeadlineIsUnconfirmed() {
        usePlugin(new Timeouts(LONG, LONG, BRIEF, LONG));
        copy().assertFails(UnconfirmedCopyException.class, "DEADLINE_EXCEEDED");
    }

    @Test
    void anInterruptedCopyIsCancelledAndUnconfirmed() throws Exception {
        var copy = copy();
        var call = accept();
        call.request();
        copy.assertInterruptFailsWith(UnconfirmedCopyException.class);
        call.awaitCancel();
    }

    private BrokerThread<Optional<?>> copy() {
        var data = new LogSegmentData(
                log,
                dir.resolve("100.index"),
                dir.resolve("100.timeindex"),
                transactionIndex,
                dir.resolve("200.snapshot"),
                ByteBuffer.wrap("epochs".getBytes(UTF_8)));
        return new BrokerThread<>(() -> plugin.copyLogSegmentData(SEGMENT, data));
    }

    private Exchange<CopyRequest, CopyResponse> accept() throws InterruptedException {
        return sidecar.accept(SegmentsGrpc.getCopyMethod());
    }

    private Exchange<CopyRequest, CopyResponse> forceStreaming() throws InterruptedException {
        accept().refuse(Status.PERMISSION_DENIED);
        return accept();
    }

    private static void succeed(Exchange<CopyRequest, CopyResponse> call) {
        call.reply(CopyResponse.getDefaultInstance()).end(Status.OK);
    }

    private static String hex(ByteString bytes) {
        return HexFormat.of().formatHex(bytes.toByteArray());
    }
}
