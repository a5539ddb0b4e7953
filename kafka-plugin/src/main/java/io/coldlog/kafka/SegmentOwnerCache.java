package io.coldlog.kafka;

import java.util.LinkedHashMap;
import java.util.Map;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/** An LRU cache of which plugin holds each segment. An evicted entry costs only one more call to the sidecar. */
final class SegmentOwnerCache {
    /** The maximum number of entries, which take a few MiB of the broker's heap. */
    static final int CAPACITY = 50_000;

    /** The plugin that holds a segment. */
    enum Owner {
        /** The segment is not in the cache. */
        UNKNOWN,
        /** The archive has the segment, or may have it because a copy was requested. */
        COLDLOG,
        /** The previous plugin has the segment. */
        PREVIOUS,
        /** The segment's copy failed, and it was certainly never indexed. */
        NOBODY
    }

    private final Map<RemoteLogSegmentId, Owner> byLastUse = new LinkedHashMap<>(16, 0.75f, true);

    synchronized Owner of(RemoteLogSegmentMetadata segment) {
        return byLastUse.getOrDefault(segment.remoteLogSegmentId(), Owner.UNKNOWN);
    }

    synchronized void remember(RemoteLogSegmentMetadata segment, Owner owner) {
        byLastUse.put(segment.remoteLogSegmentId(), owner);
        if (byLastUse.size() > CAPACITY) {
            byLastUse.remove(byLastUse.keySet().iterator().next());
        }
    }

    synchronized void forget(RemoteLogSegmentMetadata segment) {
        byLastUse.remove(segment.remoteLogSegmentId());
    }
}
