package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import org.junit.jupiter.api.Test;

class AttachedSegmentStreamTest {
    /** Returns a batch of the old format, whose CRC must stay, between two batches with this leader epoch. */
    private static byte[] log(int epoch) {
        ByteBuffer log = ByteBuffer.allocate(3 * 70);
        for (int magic : new int[] {2, 1, 2}) {
            byte[] body = new byte[53];
            Arrays.fill(body, (byte) 9);
            log.putLong(5)
                    .putInt(58)
                    .putInt(magic == 2 ? epoch : 77)
                    .put((byte) magic)
                    .put(body);
        }
        return log.array();
    }

    private static byte[] read(byte[] stored, int step) throws IOException {
        var read = new ByteArrayOutputStream();
        try (var stream = new AttachedSegmentStream(new ByteArrayInputStream(stored))) {
            byte[] buffer = new byte[step];
            for (int count = stream.read(buffer); count >= 0; count = stream.read(buffer)) {
                read.write(buffer, 0, count);
            }
        }
        return read.toByteArray();
    }

    @Test
    void onlyTheEpochsChangeWhateverTheSizeOfTheReads() throws IOException {
        for (int step : new int[] {1, 13, 70, 4096}) {
            assertArrayEquals(log(0), read(log(7), step));
            assertArrayEquals(Arrays.copyOf(log(0), 160), read(Arrays.copyOf(log(7), 160), step));
        }
    }

    @Test
    void aReadThatDoesNotBeginAtABatchFails() {
        assertThrows(IOException.class, () -> read(new byte[70], 70));
    }
}
