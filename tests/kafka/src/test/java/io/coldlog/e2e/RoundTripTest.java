package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Replay;
import io.coldlog.harness.SampleGenerator;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests that produced records can be read back after the broker has deleted its local segments. */
class RoundTripTest extends BrokerTest {
    @ParameterizedTest
    @ValueSource(strings = {"none", "gzip", "snappy", "lz4", "zstd"})
    void theConsumerAndCatGetEveryRecord(String codec) throws Exception {
        Topic topic = topic("codec-" + codec);
        List<Entry> records;
        try (var workload = new Workload(topic, Map.of("compression.type", codec))) {
            records = workload.send(RECORDS);
        }
        byte[] log = localLog(topic);
        assertEquals(
                codec,
                MemoryRecords.readableRecords(ByteBuffer.wrap(log)).firstBatch().compressionType().name);
        topic.offload();

        assertTrue(archive.segments(topic.name()).size() >= 3);
        Replay.assertAllRecords(topic, records);
        archive.assertCat(records, topic.name());
        assertArrayEquals(log, archive.run("cat", topic.name(), "--format", "raw"));
    }

    @Test
    void largeBatchesInLargeSegmentsSuitAnyFetchSize() throws Exception {
        String limit = String.valueOf(4 << 20);
        Topic topic = Topic.create(
                broker, "large", Map.of("segment.bytes", String.valueOf(20 << 20), "max.message.bytes", limit));
        List<Entry> records;
        try (var workload =
                new Workload(topic, new SampleGenerator("large", 3 << 20), Map.of("max.request.size", limit))) {
            records = workload.send(8);
        }
        topic.offload();

        for (int fetchBytes : new int[] {1 << 10, 16 << 20}) {
            Replay.assertFrom(topic, 0, records, Map.of("max.partition.fetch.bytes", String.valueOf(fetchBytes)));
        }
    }

    @Test
    void aSeekByTimeFindsTheFirstRecordAtOrAfterIt() throws Exception {
        Topic topic = topic("by-time");
        List<Entry> records = Workload.produce(topic, RECORDS);
        topic.offload();

        for (Segment segment : archive.segments(topic.name())) {
            long start = segment.startOffset();
            long last = segment.endOffset() - 1;
            for (long offset : new long[] {start, (start + last) / 2, last}) {
                long time = records.get((int) offset).timestamp();
                assertEquals(offset, topic.offset(OffsetSpec.forTimestamp(time)));
                assertEquals(offset, topic.offset(OffsetSpec.forTimestamp(time - SampleGenerator.STEP_MS + 1)));
            }
        }
        long afterAll = records.get(RECORDS - 1).timestamp() + 1;
        assertEquals(-1, topic.offset(OffsetSpec.forTimestamp(afterAll)));

        List<Entry> tail = records.subList(RECORDS / 2, RECORDS);
        Replay.assertFrom(
                topic, topic.offset(OffsetSpec.forTimestamp(tail.get(0).timestamp())), tail, Map.of());
    }

    private static byte[] localLog(Topic topic) throws IOException {
        var log = new ByteArrayOutputStream();
        for (Path file : Dirs.files(topic.dir())) {
            if (file.toString().endsWith(".log")) {
                Files.copy(file, log);
            }
        }
        return log.toByteArray();
    }
}
