package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnknownFieldSet;
import io.coldlog.internal.v1.ReadRequest;
import io.coldlog.internal.v1.ReadResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.coldlog.kafka.ScriptedSidecar.Exchange;
import io.grpc.Status;
import java.io.IOException;
import java.io.InputStream;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.junit.jupiter.api.Test;

/** Tests segment streams: the size of each call, range checks, errors and cancellation. */
class ReadTest extends PluginFixture {
    private static final int KIB = 1 << 10;
    private static final int FIRST_CALL = MIB + 64 * KIB;

    @Test
    void anUnreadStreamMakesNoCall() throws Exception {
        plugin.fetchLogSegment(SEGMENT, 0).close();
        assertDeleteWorks(delete());
        assertFalse(sidecar.hasCall(SegmentsGrpc.getReadMethod()));
    }

    @Test
    void smallReadsMakeCallsThatGrow() throws Exception {
        var read = readAll(plugin.fetchLogSegment(SEGMENT, 123));
        assertEquals(
                List.of(FIRST_CALL, 256 * KIB, 512 * KIB, MIB, 2 * MIB, 3 * MIB + 192 * KIB), serveUntil(LOG.length));
        assertArrayEquals(Arrays.copyOfRange(LOG, 123, LOG.length), read.result());
    }

    @Test
    void aLargeReadGetsACallOfItsOwnSize() throws Exception {
        InputStream stream = plugin.fetchLogSegment(SEGMENT, 0);
        byte[] fetched = new byte[5 * MIB];
        // The broker reads this way: first a batch header, then the rest of its buffer.
        var read = new BrokerThread<>(
                () -> stream.readNBytes(fetched, 0, 17) + stream.readNBytes(fetched, 17, fetched.length - 17));
        assertEquals(List.of(FIRST_CALL, fetched.length - FIRST_CALL), serveUntil(fetched.length));
        assertEquals(fetched.length, read.result());
        assertArrayEquals(Arrays.copyOf(LOG, fetched.length), fetched);
    }

    @Test
    void theEndIsInclusiveAndClamped() throws Exception {
        var middle = readAll(plugin.fetchLogSegment(SEGMENT, 10, 19));
        assertEquals(List.of(10), serveUntil(20));
        assertArrayEquals(Arrays.copyOfRange(LOG, 10, 20), middle.result());

        var tail = readAll(plugin.fetchLogSegment(SEGMENT, LOG.length - 5, LOG.length + 100));
        assertEquals(List.of(5), serveUntil(LOG.length));
        assertEquals(5, tail.result().length);

        assertEquals(-1, plugin.fetchLogSegment(SEGMENT, LOG.length).read());
    }

    @Test
    void aRangeOutsideTheSegmentIsRefused() {
        assertThrows(RemoteStorageException.class, () -> plugin.fetchLogSegment(SEGMENT, -1));
        assertThrows(RemoteStorageException.class, () -> plugin.fetchLogSegment(SEGMENT, LOG.length + 1));
        assertThrows(RemoteStorageException.class, () -> plugin.fetchLogSegment(SEGMENT, 10, 9));
    }

    @Test
    void aStreamThatEndsEarlyFailsEveryLaterRead() throws Exception {
        InputStream stream = plugin.fetchLogSegment(SEGMENT, 0, 999);
        var read = readAll(stream);
        accept().reply(data(0, 900)).end(Status.OK);
        read.assertFails(IOException.class, "ended 100 bytes early");
        assertThrows(IOException.class, stream::read);
    }

    @Test
    void anErrorInMidStreamNamesThePosition() throws Exception {
        var read = readAll(plugin.fetchLogSegment(SEGMENT, 0));
        accept().reply(data(0, 900)).end(Status.DATA_LOSS);
        read.assertFails(IOException.class, "position 900");
    }

    @Test
    void tooManyBytesFailTheStreamAndCancelTheCall() throws Exception {
        InputStream stream = plugin.fetchLogSegment(SEGMENT, 0, 9);
        var read = readAll(stream);
        var call = accept().reply(data(0, 11));
        read.assertFails(IOException.class, "more bytes");
        call.awaitCancel();
        assertThrows(IOException.class, stream::read);
    }

    @Test
    void aFieldFromANewerSidecarIsSkipped() throws Exception {
        var read = readAll(plugin.fetchLogSegment(SEGMENT, 0, 9));
        var newField = UnknownFieldSet.newBuilder()
                .addField(9, UnknownFieldSet.Field.newBuilder().addVarint(1).build())
                .build();
        accept().reply(data(0, 10).toBuilder().setUnknownFields(newField).build());
        assertArrayEquals(Arrays.copyOf(LOG, 10), read.result());
    }

    @Test
    void closingCancelsTheCall() throws Exception {
        InputStream stream = plugin.fetchLogSegment(SEGMENT, 0);
        var read = new BrokerThread<Integer>(stream::read);
        var call = accept().reply(data(0, 10));
        assertEquals(Byte.toUnsignedInt(LOG[0]), read.result());
        stream.close();
        call.awaitCancel();
    }

    @Test
    void aDroppedStreamIsCancelledOnceCollected() throws Exception {
        var read = new BrokerThread<>(() -> plugin.fetchLogSegment(SEGMENT, 0).read());
        var call = accept().reply(data(0, 10));
        read.result();
        for (int i = 0; i < 1000 && !call.isCancelled(); i++) {
            System.gc();
        }
        assertTrue(call.isCancelled());
    }

    @Test
    void anInterruptCancelsTheCall() throws Exception {
        var read = readAll(plugin.fetchLogSegment(SEGMENT, 0));
        var call = accept();
        read.assertInterruptFailsWith(IOException.class);
        call.awaitCancel();
    }

    @Test
    void aStalledReadEndsAtItsDeadline() throws Exception {
        usePlugin(new Timeouts(LONG, BRIEF, LONG, LONG));
        readAll(plugin.fetchLogSegment(SEGMENT, 0)).assertFails(IOException.class, "DEADLINE_EXCEEDED");
    }

    private static BrokerThread<byte[]> readAll(InputStream stream) {
        return new BrokerThread<>(stream::readAllBytes);
    }

    private Exchange<ReadRequest, ReadResponse> accept() throws InterruptedException {
        return sidecar.accept(SegmentsGrpc.getReadMethod());
    }

    /** Answers calls until one reaches a position, and returns their lengths. */
    private List<Integer> serveUntil(int position) throws InterruptedException {
        List<Integer> lengths = new ArrayList<>();
        for (int end = 0; end < position; ) {
            var call = accept();
            ReadRequest request = call.request();
            lengths.add((int) request.getLength());
            end = (int) (request.getPosition() + request.getLength());
            for (int at = (int) request.getPosition(); at < end; at += MIB) {
                call.reply(data(at, Math.min(MIB, end - at)));
            }
            call.end(Status.OK);
        }
        return lengths;
    }

    private static ReadResponse data(int position, int length) {
        return ReadResponse.newBuilder()
                .setData(ByteString.copyFrom(LOG, position, length))
                .build();
    }
}
