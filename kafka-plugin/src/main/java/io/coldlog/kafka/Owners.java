package io.coldlog.kafka;

import java.util.LinkedHashMap;
import java.util.Map;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;

/** Who holds each of the segments that were used last. Forgetting one only costs a call to the sidecar. */
final class Owners {
    /** A few MiB of the broker's heap. */
    static final int CAPACITY = 50_000;

    enum Owner {
        UNKNOWN,
        /** The sidecar has it, or was asked to copy it and may have. */
        COLDLOG,
        PREVIOUS,
        /** Its copy failed, and was certainly never indexed. */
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
