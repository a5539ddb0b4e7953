package io.coldlog.e2e;

import io.coldlog.harness.Entry;
import io.coldlog.harness.SampleGenerator;
import java.io.ByteArrayOutputStream;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import org.apache.kafka.common.compress.Compression;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.apache.kafka.common.record.internal.MemoryRecordsBuilder;
import org.apache.kafka.common.record.internal.RecordBatch;
import org.apache.kafka.common.utils.Utils;

/** Writes and reads segment bytes with Kafka's own classes, including formats that current brokers no longer write. */
record RecordBatchFormat(int magic, String codec, TimestampType timestamps) {
    private static final int RECORDS_PER_BATCH = 50;
    private static final long APPEND_TIME = 1_500_000_000_000L;

    /** Returns a segment of {@code count} records. The count must be a multiple of 50. */
    byte[] write(long baseOffset, int count) {
        SampleGenerator samples = new SampleGenerator(toString(), 1024);
        var log = new ByteArrayOutputStream();
        for (long base = baseOffset; base < baseOffset + count; base += RECORDS_PER_BATCH) {
            MemoryRecordsBuilder batch = MemoryRecords.builder(
                    ByteBuffer.allocate(1024),
                    (byte) magic,
                    Compression.of(codec).build(),
                    timestamps,
                    base,
                    timestamps == TimestampType.LOG_APPEND_TIME ? APPEND_TIME + base : RecordBatch.NO_TIMESTAMP,
                    magic == 2 ? 0 : RecordBatch.NO_PARTITION_LEADER_EPOCH);
            for (long offset = base; offset < base + RECORDS_PER_BATCH; offset++) {
                Entry entry = samples.get(offset, offset);
                Header[] headers = magic == 2 ? entry.headers().toArray(Header[]::new) : new Header[0];
                batch.append(entry.timestamp(), entry.keyBytes(), entry.valueBytes(), headers);
            }
            log.writeBytes(Utils.toArray(batch.build().buffer()));
        }
        return log.toByteArray();
    }

    /** Decodes a segment's records as the Java consumer would. */
    static List<Entry> read(byte[] log) {
        List<Entry> entries = new ArrayList<>();
        MemoryRecords.readableRecords(ByteBuffer.wrap(log))
                .records()
                .forEach(record -> entries.add(Entry.of(
                        record.offset(),
                        record.timestamp(),
                        Utils.toNullableArray(record.key()),
                        Utils.toNullableArray(record.value()),
                        List.of(record.headers()))));
        return entries;
    }
}
