package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/**
 * The answer to a lookup. Kafka asks for each fetch, and a scan gets the same a hundred times.
 *
 * @param until where the sidecar's answer changes: at an overlap, that is before the segment ends
 */
record Found(RemoteLogSegmentMetadata segment, int epoch, long from, long until, long askedNs) {
    /** How long a segment that is deleted or replaced can still be the answer. */
    static final long GOOD_FOR_NS = SECONDS.toNanos(1);

    boolean answers(int askedEpoch, long offset, long nowNs) {
        return nowNs - askedNs < GOOD_FOR_NS && askedEpoch == epoch && offset >= from && offset < until;
    }
}
