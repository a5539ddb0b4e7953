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
 * The copies and deletes of one partition that this broker has started and not finished.
 *
 * <p>They are kept only in memory. If they are lost, the index decides whether a copy exists, and Kafka's retention
 * finds a partly deleted segment again.
 */
final class InFlightSegments {
    /**
     * How many copies are remembered. Kafka copies one segment at a time, so the others have failed. They are kept so
     * that Kafka can delete any that were stored after all.
     */
    private static final int MAX_COPIES = 16;

    private final Map<RemoteLogSegmentId, RemoteLogSegmentMetadata> copies = new LinkedHashMap<>();
    private final Set<RemoteLogSegmentId> deletes = new HashSet<>();

    synchronized void beginCopy(RemoteLogSegmentMetadata segment) {
        copies.put(segment.remoteLogSegmentId(), segment);
        if (copies.size() > MAX_COPIES) {
            end(copies.keySet().iterator().next());
        }
    }

    /** Returns the unfinished copy with this id, if there is one. */
    synchronized Optional<RemoteLogSegmentMetadata> copy(RemoteLogSegmentId id) {
        return Optional.ofNullable(copies.get(id));
    }

    synchronized void endCopy(RemoteLogSegmentId id) {
        copies.remove(id);
    }

    synchronized void beginDelete(RemoteLogSegmentId id) {
        deletes.add(id);
    }

    /** Forgets both the copy and the delete of a segment. */
    synchronized void end(RemoteLogSegmentId id) {
        copies.remove(id);
        deletes.remove(id);
    }

    synchronized List<RemoteLogSegmentMetadata> copies() {
        return List.copyOf(copies.values());
    }

    /** Merges unfinished copies with the indexed segments, marks those being deleted, and sorts by start offset. */
    synchronized List<RemoteLogSegmentMetadata> merge(
            List<RemoteLogSegmentMetadata> inProgress, List<RemoteLogSegmentMetadata> indexed) {
        Map<RemoteLogSegmentId, RemoteLogSegmentMetadata> all = new LinkedHashMap<>();
        indexed.forEach(segment -> all.put(segment.remoteLogSegmentId(), segment));
        // Once a copy is indexed, the index is authoritative, including when another broker later deletes it.
        copies.keySet().removeIf(all::containsKey);
        inProgress.forEach(segment -> all.putIfAbsent(segment.remoteLogSegmentId(), segment));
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
