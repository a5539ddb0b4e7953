package org.apache.kafka.server.log.remote.metadata.storage;

import java.util.Iterator;
import java.util.Optional;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadataUpdate;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;

/** Exposes the cache behind Kafka's built-in metadata manager, whose methods are package-private. */
public final class KafkaMetadataCache {
    private final RemoteLogMetadataCache cache = new RemoteLogMetadataCache();

    public KafkaMetadataCache() {
        cache.markInitialized();
    }

    public void add(RemoteLogSegmentMetadata segment) {
        cache.addCopyInProgressSegment(segment);
    }

    public void update(RemoteLogSegmentMetadataUpdate update) throws RemoteStorageException {
        cache.updateRemoteLogSegmentMetadata(update);
    }

    public Optional<RemoteLogSegmentMetadata> find(int epoch, long offset) {
        return cache.remoteLogSegmentMetadata(epoch, offset);
    }

    public Optional<RemoteLogSegmentMetadata> findWithAborts(int epoch, long offset) {
        return cache.nextSegmentWithTxnIndex(epoch, offset);
    }

    public Optional<Long> highest(int epoch) {
        return cache.highestOffsetForEpoch(epoch);
    }

    public Iterator<RemoteLogSegmentMetadata> list() {
        return cache.listAllRemoteLogSegments();
    }

    public Iterator<RemoteLogSegmentMetadata> list(int epoch) throws RemoteStorageException {
        return cache.listRemoteLogSegments(epoch);
    }
}
