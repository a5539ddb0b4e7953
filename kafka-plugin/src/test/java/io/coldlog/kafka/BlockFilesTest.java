package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.BlockFile;
import io.coldlog.internal.v1.ReadRequest;
import io.coldlog.internal.v1.ReadResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.Status;
import java.io.IOException;
import java.io.InputStream;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.zip.CRC32C;
import org.junit.jupiter.api.Test;

/** Tests reads from the cache files that the sidecar shares by path, and the fallback to streaming. */
class BlockFilesTest extends PluginFixture {
    @Test
    void sharedFilesServeLaterStreamsWithoutACallUntilTheyExpire() throws Exception {
        var first = read(10, MIB + 10);
        answer(10, true, files(0, 9));
        assertRead(first);
        assertRead(read(MIB, 3 * MIB + 1));
        assertRead(read(5, LOG.length));
        assertFalse(sidecar.hasCall(SegmentsGrpc.getReadMethod()));

        nowNs += BlockLeases.LEASE_NS + 1;
        var late = read(LOG.length - 1, LOG.length);
        sidecar.accept(SegmentsGrpc.getReadMethod()).end(Status.NOT_FOUND);
        late.thread.assertFails(IOException.class, "NOT_FOUND");
    }

    @Test
    void aSequentialReaderHasItsNextLeaseRequestedInTheBackgroundAndASeekDoesNot() throws Exception {
        var seek = read(0, 3 * MIB);
        answer(0, true, files(0, 4));
        assertRead(seek);
        assertFalse(sidecar.hasCall(SegmentsGrpc.getReadMethod()));

        assertRead(read(3 * MIB, 4 * MIB));
        answer(4 * MIB, true, files(4, 9));
    }

    @Test
    void aLeaseIsRenewedBeforeItEnds() throws Exception {
        var first = read(0, 3 * MIB);
        answer(0, true, files(0, 9));
        assertRead(first);

        nowNs += BlockLeases.LEASE_NS - 1;
        assertRead(read(3 * MIB, 4 * MIB));
        answer(4 * MIB, true, files(4, 9));
    }

    @Test
    void aFailedOrStalledPrefetchDoesNotAffectAFetch() throws Exception {
        var first = read(0, 4 * MIB);
        answer(0, true, files(0, 4));
        assertRead(first);
        var prefetch = sidecar.accept(SegmentsGrpc.getReadMethod());

        var next = read(4 * MIB, 4 * MIB + 10);
        answer(4 * MIB, true, data(4 * MIB, 4 * MIB + 10));
        assertRead(next);
        prefetch.end(Status.DATA_LOSS);
        assertRead(read(3 * MIB, 4 * MIB));
    }

    @Test
    void oneStreamCanMixStreamedBytesAndSharedFiles() throws Exception {
        var read = read(MIB - 5, 3 * MIB + 5);
        answer(MIB - 5, true, data(MIB - 5, MIB), files(1, 2));
        answer(2 * MIB, true, files(2, 3));
        answer(3 * MIB, true, data(3 * MIB, 3 * MIB + 5));
        assertRead(read);
    }

    @Test
    void anInvalidSharedFileFallsBackToStreaming() throws Exception {
        BlockFile valid = files(0, 1).getFiles(0);
        byte[] flipped = Arrays.copyOf(LOG, MIB);
        flipped[MIB - 1] ^= 1;
        for (BlockFile.Builder invalid : List.of(
                valid.toBuilder()
                        .setPath(Files.write(dir.resolve("flipped"), flipped).toString()),
                valid.toBuilder()
                        .setPath(Files.write(dir.resolve("short"), new byte[7]).toString()),
                valid.toBuilder().setPath(dir.resolve("evicted").toString()),
                valid.toBuilder().setPath(dir.toString()),
                valid.toBuilder().setPath("\0"),
                valid.toBuilder().setLength(-1),
                valid.toBuilder().setPosition(MIB))) {
            var read = read(0, 10);
            answer(0, true, ReadResponse.newBuilder().addFiles(invalid).build());
            answer(0, false, data(0, 10));
            assertRead(read);
        }
    }

    @Test
    void repeatedFailuresPauseRequestsForSharedFiles() throws Exception {
        ReadResponse missing = files(0, 1);
        Files.delete(Path.of(missing.getFiles(0).getPath()));
        for (int failures = 0; failures <= BlockLoader.MAX_CONSECUTIVE_FAILURES; failures++) {
            var read = read(0, 10);
            if (failures < BlockLoader.MAX_CONSECUTIVE_FAILURES) {
                answer(0, true, missing);
            }
            answer(0, false, data(0, 10));
            assertRead(read);
        }
        nowNs += BlockLoader.FAILURE_BACKOFF_NS + 1;
        var read = read(0, 10);
        answer(0, true, files(0, 1));
        assertRead(read);
    }

    @Test
    void sharedFilesAreRejectedOverTcp() throws Exception {
        sidecar.close();
        sidecar = new ScriptedSidecar(new InetSocketAddress("127.0.0.1", 0));
        plugin.close();
        plugin.configure(Map.of("address", "127.0.0.1:" + sidecar.port()));
        var read = read(0, 10);
        answer(0, false, files(0, 1));
        answer(0, false, files(0, 1));
        read.thread.assertFails(IOException.class, "files that were not asked for");
    }

    @Test
    void concurrentStreamsGetTheirOwnBytes() throws Exception {
        var first = read(0, 1);
        answer(0, true, files(0, 9));
        assertRead(first);
        Random random = new Random(0);
        for (int round = 0; round < 5; round++) {
            List<Read> reads = new ArrayList<>();
            random.ints(40, 0, 6 * MIB).forEach(from -> reads.add(read(from, from + 2 * MIB)));
            for (Read read : reads) {
                assertRead(read);
            }
        }
    }

    private record Read(int from, int to, BrokerThread<byte[]> thread) {}

    private Read read(int from, int to) {
        return new Read(from, to, new BrokerThread<>(() -> {
            try (InputStream stream = plugin.fetchLogSegment(SEGMENT, from, to - 1)) {
                return stream.readAllBytes();
            }
        }));
    }

    private static void assertRead(Read read) throws Exception {
        assertArrayEquals(Arrays.copyOfRange(LOG, read.from, read.to), read.thread.result());
    }

    private void answer(long position, boolean acceptsFiles, ReadResponse... replies) throws Exception {
        var call = sidecar.accept(SegmentsGrpc.getReadMethod());
        ReadRequest request = call.request();
        assertEquals(List.of(position, acceptsFiles), List.of(request.getPosition(), request.getAcceptsFiles()));
        Arrays.stream(replies).forEach(call::reply);
        call.end(Status.OK);
    }

    private static ReadResponse data(int from, int to) {
        return ReadResponse.newBuilder()
                .setData(ByteString.copyFrom(LOG, from, to - from))
                .build();
    }

    private ReadResponse files(int from, int to) throws IOException {
        var reply = ReadResponse.newBuilder();
        for (int block = from; block < to; block++) {
            byte[] bytes = Arrays.copyOfRange(LOG, block * MIB, Math.min(LOG.length, (block + 1) * MIB));
            CRC32C checksum = new CRC32C();
            checksum.update(bytes);
            reply.addFilesBuilder()
                    .setPosition(block * MIB)
                    .setLength(bytes.length)
                    .setCrc32C((int) checksum.getValue())
                    .setPath(Files.write(dir.resolve(block + ".block"), bytes).toString());
        }
        return reply.build();
    }
}
