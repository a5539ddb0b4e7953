package io.coldlog.e2e;

import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.NavigableSet;
import java.util.Optional;
import java.util.Random;
import java.util.TreeSet;
import java.util.stream.LongStream;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.compress.Compression;
import org.apache.kafka.common.record.internal.ControlRecordType;
import org.apache.kafka.common.record.internal.EndTransactionMarker;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.apache.kafka.common.record.internal.SimpleRecord;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/** A model of a partition's log as its current leader has it, through random appends, segment rolls and elections. */
final class PartitionHistory {
    private record Batch(int epoch, boolean aborts) {}

    final TopicIdPartition partition = new TopicIdPartition(Uuid.randomUuid(), 0, "compared");
    private final Random random;
    private final List<Batch> log = new ArrayList<>();
    private final NavigableSet<Long> rolls = new TreeSet<>();
    private int epoch;
    long start;

    PartitionHistory(Random random) {
        this.random = random;
        rolls.add(0L);
    }

    long end() {
        return log.size();
    }

    int epoch() {
        return epoch;
    }

    int epochAt(long offset) {
        return log.get((int) offset).epoch();
    }

    void append() {
        for (int i = random.nextInt(12); i >= 0; i--) {
            log.add(new Batch(epoch, random.nextInt(10) == 0));
            if (random.nextInt(5) == 0) {
                rolls.add(end());
            }
        }
    }

    /** Elects a leader, whose segments roll at different offsets. After an unclean election it lacks the log's tail. */
    void elect(boolean isClean) {
        epoch += 1 + random.nextInt(2);
        if (!isClean) {
            log.subList((int) Math.max(start, end() - random.nextInt(15)), log.size())
                    .clear();
        }
        rolls.clear();
        rolls.add(start);
        LongStream.range(start, end()).filter(offset -> random.nextInt(5) == 0).forEach(rolls::add);
    }

    /** Returns the closed segment that holds an offset, with a new segment id. */
    Optional<RemoteLogSegmentMetadata> segmentWith(long offset) {
        Long next = rolls.higher(offset);
        if (next == null) {
            return Optional.empty();
        }
        long base = rolls.floor(offset);
        Map<Integer, Long> epochs = new HashMap<>();
        LongStream.range(base, next).forEach(at -> epochs.putIfAbsent(epochAt(at), at));
        boolean hasAborts = log.subList((int) base, next.intValue()).stream().anyMatch(Batch::aborts);
        return Optional.of(new RemoteLogSegmentMetadata(
                RemoteLogSegmentId.generateNew(partition),
                base,
                next - 1,
                next - 1,
                1,
                0,
                bytes(base, next).length,
                epochs,
                !hasAborts));
    }

    /** Returns the log's bytes between two offsets. Each record's timestamp equals its offset. */
    byte[] bytes(long from, long to) {
        var bytes = new ByteArrayOutputStream();
        for (long at = from; at < to; at++) {
            MemoryRecords batch = log.get((int) at).aborts()
                    ? MemoryRecords.withEndTransactionMarker(
                            at, at, epochAt(at), 7, (short) 0, new EndTransactionMarker(ControlRecordType.ABORT, 0))
                    : MemoryRecords.withRecords(at, Compression.NONE, epochAt(at), new SimpleRecord(at, new byte[1]));
            bytes.writeBytes(Utils.toArray(batch.buffer()));
        }
        return bytes.toByteArray();
    }

    /** Returns true if this log contains the whole segment, which means that none of it was replaced. */
    boolean holds(RemoteLogSegmentMetadata segment) {
        return segment.endOffset() < end()
                && epochAt(segment.endOffset()) == segment.segmentLeaderEpochs().lastKey();
    }
}
