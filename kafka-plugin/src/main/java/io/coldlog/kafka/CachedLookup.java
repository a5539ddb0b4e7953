package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/**
 * The cached result of a segment lookup. Kafka looks up the segment for each fetch, so a sequential read repeats the
 * same lookup about a hundred times.
 */
final class CachedLookup {
    final RemoteLogSegmentMetadata segment;
    final int epoch;
    /** The first offset that the result applies to. */
    final long from;
    /** The offset at which the result stops applying; where segments overlap, it is before the segment's end. */
    final long until;
    /** When the lookup was sent. */
    final long requestedAtNs;

    CachedLookup(RemoteLogSegmentMetadata segment, int epoch, long from, long until, long requestedAtNs) {
        this.segment = segment;
        this.epoch = epoch;
        this.from = from;
        this.until = until;
        this.requestedAtNs = requestedAtNs;
    }

    /** How long a result is reused. This bounds how long a deleted or replaced segment can still be returned. */
    static final long TTL_NS = SECONDS.toNanos(1);

    /** Returns true if this result has not expired and applies to the given epoch and offset. */
    boolean covers(int requestedEpoch, long offset, long nowNs) {
        return nowNs - requestedAtNs < TTL_NS && requestedEpoch == epoch && offset >= from && offset < until;
    }
}
