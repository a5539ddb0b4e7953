package io.coldlog.kafka;

import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_FINISHED;

import io.coldlog.kafka.SegmentOwnerCache.Owner;
import io.grpc.StatusException;
import java.io.Closeable;
import java.io.IOException;
import java.io.InputStream;
import java.time.Duration;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;

/**
 * Routes reads and deletes between coldlog and the storage plugin that the broker used before.
 *
 * <p>A segment belongs to the previous plugin only if it has custom metadata, which coldlog never writes, or if the
 * sidecar reports that it is not in the archive. A failed call decides nothing.
 */
final class MigrationRouter implements Closeable {
    /**
     * The system property that is set while a previous plugin is configured. The metadata manager has its own class
     * loader and does not receive the storage manager's settings.
     */
    static final String HAS_PREVIOUS_PLUGIN_PROPERTY = "io.coldlog.kafka.hasPreviousPlugin";

    /** Deletes a segment from coldlog's archive. */
    interface Deletion {
        void run() throws RemoteStorageException;
    }

    private final PreviousPlugin previous;
    private final Connection connection;
    private final Duration timeout;
    private final SegmentOwnerCache owners;

    MigrationRouter(PreviousPlugin previous, Connection connection, Duration timeout, SegmentOwnerCache owners) {
        this.previous = previous;
        this.connection = connection;
        this.timeout = timeout;
        this.owners = owners;
    }

    /** Returns true if the previous plugin holds the segment. Calls the sidecar unless the owner is already known. */
    boolean belongsToPreviousPlugin(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        try {
            return owner(segment) == Owner.PREVIOUS;
        } catch (StatusException e) {
            throw new RemoteStorageException(Segments.failure("read", segment, e), e);
        }
    }

    private Owner owner(RemoteLogSegmentMetadata segment) throws StatusException {
        if (segment.customMetadata().isPresent()) {
            return Owner.PREVIOUS;
        }
        Owner owner = owners.of(segment);
        if (owner == Owner.UNKNOWN) {
            owner = Indexes.isArchived(connection, timeout, segment) ? Owner.COLDLOG : Owner.PREVIOUS;
            // An unfinished copy may still reach the archive, so its owner is not cached.
            if (segment.state() == COPY_SEGMENT_FINISHED) {
                owners.remember(segment, owner);
            }
        }
        return owner;
    }

    /** Reads from a segment that belongs to the previous plugin. */
    InputStream read(RemoteLogSegmentMetadata segment, PreviousPlugin.Action<InputStream, RemoteStorageException> read)
            throws RemoteStorageException {
        try {
            return previous.call(read);
        } catch (RemoteResourceNotFoundException e) {
            // Neither plugin has the segment. The sidecar may have been using another archive, so check again next
            // time.
            owners.forget(segment);
            throw e;
        }
    }

    /** Reads an index from the previous plugin. Never reports a missing segment as a missing transaction index. */
    InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        if (type != IndexType.TRANSACTION) {
            return read(segment, plugin -> plugin.fetchIndex(segment, type));
        }
        try {
            return previous.call(plugin -> plugin.fetchIndex(segment, type));
        } catch (RemoteResourceNotFoundException noAborts) {
            // Plugins throw the same exception for a missing segment. Every segment has an offset index, so check that.
            try (InputStream offsets = fetchIndex(segment, IndexType.OFFSET)) {
                offsets.read();
            } catch (RemoteStorageException | IOException e) {
                throw new RemoteStorageException(Segments.failure("read the TRANSACTION index of", segment, e), e);
            }
            throw noAborts;
        }
    }

    /**
     * Deletes a segment from the plugin that holds it. If the owner is uncertain, deletes it from both, which at worst
     * leaves a tombstone in the archive.
     */
    void delete(RemoteLogSegmentMetadata segment, Deletion fromColdlog) throws RemoteStorageException {
        Owner owner;
        try {
            owner = owner(segment);
        } catch (StatusException e) {
            owner = Owner.UNKNOWN;
        }
        // The sidecar also reports no segment while the segment is being copied or is partly deleted.
        boolean isOwnerCertain = segment.state() == COPY_SEGMENT_FINISHED
                || segment.customMetadata().isPresent();
        if (owner == Owner.COLDLOG) {
            fromColdlog.run();
        } else if (owner == Owner.PREVIOUS && isOwnerCertain) {
            deleteFromPrevious(segment);
        } else {
            // A long outage of one plugin must not prevent the delete in the other.
            try {
                fromColdlog.run();
            } finally {
                deleteFromPrevious(segment);
            }
        }
    }

    private void deleteFromPrevious(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
        previous.call(plugin -> {
            try {
                plugin.deleteLogSegmentData(segment);
            } catch (RemoteResourceNotFoundException absent) {
                // Kafka's contract treats deleting a missing segment as a success.
            }
            return null;
        });
    }

    @Override
    public void close() throws IOException {
        previous.close();
    }
}
