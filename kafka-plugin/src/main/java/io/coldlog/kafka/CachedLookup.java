package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/**
 * The cached result of a segment lookup. Kafka looks up the segment for each fetch, so a sequential read repeats the
 * same lookup about a hundred times.
 *
 * @param from the first offset that the result applies to
 * @param until the offset at which the result stops applying; where segments overlap, it is before the segment's
 *     end
 * @param requestedAtNs when the lookup was sent
 */
record CachedLookup(RemoteLogSegmentMetadata segment, int epoch, long from, long until, long requestedAtNs) {
    /** How long a result is reused. This bounds how long a deleted or replaced segment can still be returned. */
    static final long TTL_NS = SECONDS.toNanos(1);

    /** Returns true if this result has not expired and applies to the given epoch and offset. */
    boolean covers(int requestedEpoch, long offset, long nowNs) {
        return nowNs - requestedAtNs < TTL_NS && requestedEpoch == epoch && offset >= from && offset < until;
    }
}
