package io.coldlog.kafka;

import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.DELETE_SEGMENT_STARTED;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadataUpdate;

/**
 * The copies and deletes of one partition that this broker has begun and not finished.
 *
 * <p>They are in memory only. If they are forgotten, a copy is whatever the index says, and a segment that was being
 * deleted is found by Kafka's retention again.
 */
final class Underway {
    /** Kafka copies one at a time. The rest have failed, and are kept so that Kafka can delete any that land. */
    private static final int MOST_COPIES = 16;

    private final Map<RemoteLogSegmentId, RemoteLogSegmentMetadata> copies = new LinkedHashMap<>();
    private final Set<RemoteLogSegmentId> deletes = new HashSet<>();

    synchronized void beginCopy(RemoteLogSegmentMetadata segment) {
        copies.put(segment.remoteLogSegmentId(), segment);
        if (copies.size() > MOST_COPIES) {
            end(copies.keySet().iterator().next());
        }
    }

    synchronized Optional<RemoteLogSegmentMetadata> copy(RemoteLogSegmentId id) {
        return Optional.ofNullable(copies.get(id));
    }

    synchronized void endCopy(RemoteLogSegmentId id) {
        copies.remove(id);
    }

    synchronized void beginDelete(RemoteLogSegmentId id) {
        deletes.add(id);
    }

    synchronized void end(RemoteLogSegmentId id) {
        copies.remove(id);
        deletes.remove(id);
    }

    synchronized List<RemoteLogSegmentMetadata> copies() {
        return List.copyOf(copies.values());
    }

    /** Ascending by start offset. */
    synchronized List<RemoteLogSegmentMetadata> merge(
            List<RemoteLogSegmentMetadata> begun, List<RemoteLogSegmentMetadata> indexed) {
        Map<RemoteLogSegmentId, RemoteLogSegmentMetadata> all = new LinkedHashMap<>();
        indexed.forEach(segment -> all.put(segment.remoteLogSegmentId(), segment));
        // From here on the index speaks for them, also once another broker has deleted them.
        copies.keySet().removeIf(all::containsKey);
        begun.forEach(segment -> all.putIfAbsent(segment.remoteLogSegmentId(), segment));
        for (RemoteLogSegmentId id : deletes) {
            all.computeIfPresent(
                    id,
                    (same, segment) -> segment.createWithUpdates(new RemoteLogSegmentMetadataUpdate(
                            id,
                            segment.eventTimestampMs(),
                            Optional.empty(),
                            DELETE_SEGMENT_STARTED,
                            segment.brokerId())));
        }
        List<RemoteLogSegmentMetadata> merged = new ArrayList<>(all.values());
        merged.sort(Comparator.comparingLong(RemoteLogSegmentMetadata::startOffset));
        return merged;
    }
}
