package io.coldlog.e2e;

import static org.apache.kafka.common.record.TimestampType.CREATE_TIME;
import static org.apache.kafka.common.record.TimestampType.LOG_APPEND_TIME;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Store;
import java.io.ByteArrayOutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** Tests that {@code coldlog tier} and {@code cat} agree with Kafka's decoder on every record format Kafka has used. */
class RecordFormatsTest {
    private static final String TOPIC = "old";
    private static final int FIRST_OFFSET = 1_000;
    private static final int SEGMENT_RECORDS = 150;

    static List<RecordBatchFormat> formats() {
        List<RecordBatchFormat> formats = new ArrayList<>();
        for (String codec : List.of("none", "gzip", "snappy", "lz4", "zstd")) {
            formats.add(new RecordBatchFormat(2, codec, LOG_APPEND_TIME));
            // zstd requires magic 2.
            if (!codec.equals("zstd")) {
                formats.add(new RecordBatchFormat(1, codec, LOG_APPEND_TIME));
                formats.add(new RecordBatchFormat(1, codec, CREATE_TIME));
                formats.add(new RecordBatchFormat(0, codec, CREATE_TIME));
            }
        }
        return formats;
    }

    @ParameterizedTest
    @MethodSource("formats")
    void catReturnsTheRecordsThatTierStored(RecordBatchFormat format, @TempDir Path dir) throws Exception {
        Path partition = Files.createDirectories(dir.resolve("log/" + TOPIC + "-0"));
        var log = new ByteArrayOutputStream();
        for (int base : new int[] {FIRST_OFFSET, FIRST_OFFSET + SEGMENT_RECORDS}) {
            byte[] segment = format.write(base, SEGMENT_RECORDS);
            Files.write(partition.resolve("%020d.log".formatted(base)), segment);
            log.writeBytes(segment);
        }
        List<Entry> records = RecordBatchFormat.read(log.toByteArray());
        assertEquals(2 * SEGMENT_RECORDS, records.size());

        Archive archive = new Archive(Store.of(SharedStack.STORE_KIND, dir), dir);
        archive.run("tier", partition.toString(), "--include-active");

        archive.assertCat(records, TOPIC);
        assertArrayEquals(log.toByteArray(), archive.run("cat", TOPIC, "--format", "raw"));
        // Both ends fall inside a batch.
        archive.assertCat(
                records.subList(75, 210), TOPIC, "--from", "" + (FIRST_OFFSET + 75), "--to", "" + (FIRST_OFFSET + 210));
        if (format.magic() > 0) {
            long time = records.get(210).timestamp();
            List<Entry> since =
                    records.stream().filter(entry -> entry.timestamp() >= time).toList();
            archive.assertCat(since, TOPIC, "--from", Instant.ofEpochMilli(time).toString());
        }
    }
}
