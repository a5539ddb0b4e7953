package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import java.util.Map;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/** The answer to a partition's last lookup. Kafka asks for each fetch, and a scan gets the same a hundred times. */
record LastFound(RemoteLogSegmentMetadata segment, long askedNs) {
    /** How long a segment that another broker deletes or replaces can still be the answer. */
    static final long GOOD_FOR_NS = SECONDS.toNanos(1);

    boolean answers(int epoch, long offset, long nowNs) {
        Long start = segment.segmentLeaderEpochs().get(epoch);
        Map.Entry<Integer, Long> next = segment.segmentLeaderEpochs().higherEntry(epoch);
        long last = next == null ? segment.endOffset() : next.getValue() - 1;
        return nowNs - askedNs < GOOD_FOR_NS && start != null && offset >= start && offset <= last;
    }
}
