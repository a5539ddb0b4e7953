package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.BlockFile;
import io.coldlog.internal.v1.ReadRequest;
import io.coldlog.kafka.BlockBuffers.Block;
import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.SynchronousQueue;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.function.LongSupplier;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Reads the blocks that a sidecar on the same machine shares, from its disk cache or its shared memory.
 *
 * <p>This saves both processes a copy, and saves most fetches a call. For a sequential reader, background threads load
 * the next blocks and renew their leases, so that a fetch only copies bytes that are already verified.
 */
final class SharedBlocks implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(SharedBlocks.class);
    /** The number of consecutive blocks that shows a sequential reader. A single seek can touch three. */
    private static final int SEQUENTIAL_BLOCKS = 4;

    private static final int PREFETCHED_BLOCKS = 2;
    private static final int MAX_PREFETCH_THREADS = 16;
    private static final long RENEW_BEFORE_NS = BlockLeases.LEASE_NS / 4;

    private final Connection connection;
    private final Duration timeout;
    private final BlockLeases leases;
    private final BlockLoader loader;
    private final BlockBuffers buffers = new BlockBuffers();
    private final Set<BlockKey> prefetching = ConcurrentHashMap.newKeySet();
    private final ExecutorService prefetchThreads = new ThreadPoolExecutor(
            0, MAX_PREFETCH_THREADS, 60, SECONDS, new SynchronousQueue<>(), Daemons.named("coldlog-prefetch"));

    SharedBlocks(Connection connection, Duration timeout, LongSupplier clockNs) {
        this.connection = connection;
        this.timeout = timeout;
        leases = new BlockLeases(clockNs);
        loader = new BlockLoader(connection.memory(), clockNs);
    }

    /** Returns true if the sidecar should be asked to share blocks. */
    boolean areUsable() {
        return connection.isLocal() && loader.isUsable();
    }

    /** Starts a {@code Read} call. If {@code acceptsShared} is true, the sidecar may answer with shared blocks. */
    RangeRead startRead(RemoteLogSegmentMetadata segment, long position, long length, boolean acceptsShared)
            throws StatusException {
        var request = ReadRequest.newBuilder()
                .setSegment(Segments.toProto(segment))
                .setPosition(position)
                .setLength(length)
                .setAcceptsFiles(acceptsShared)
                .setAcceptsMemory(acceptsShared && connection.memory().isAvailable())
                .build();
        return new RangeRead(connection.startWithRequest(ReadReplyMarshaller.METHOD, timeout, request), length);
    }

    /** Records the blocks that the sidecar has shared. */
    void add(RemoteLogSegmentMetadata segment, List<BlockFile> files) {
        leases.add(segment.remoteLogSegmentId().id(), files);
    }

    /** Stops using the blocks of a segment, because the segment is being deleted. */
    void forget(RemoteLogSegmentMetadata segment) {
        leases.removeAll(segment.remoteLogSegmentId().id());
    }

    /** Copies bytes from the block that holds {@code position}. Returns their number, or 0 if it has no lease. */
    int read(RemoteLogSegmentMetadata segment, long position, byte[] into, int offset, int length) throws IOException {
        BlockKey key = BlockKey.holding(segment.remoteLogSegmentId().id(), position);
        BlockFile file = leases.find(key, 0);
        if (file == null) {
            return 0;
        }
        Block block = acquireLoaded(key, file);
        try {
            int count = block.copy((int) (position - key.position), into, offset, length);
            if (buffers.recordRead(key, block) >= SEQUENTIAL_BLOCKS) {
                prefetchAfter(segment, key);
            }
            return count;
        } finally {
            buffers.release(block);
        }
    }

    private Block acquireLoaded(BlockKey key, BlockFile file) throws IOException {
        Block block = buffers.acquire(key);
        try {
            block.ensureLoaded(loader, file);
            return block;
        } catch (IOException e) {
            buffers.release(block);
            leases.remove(key);
            throw e;
        }
    }

    private void prefetchAfter(RemoteLogSegmentMetadata segment, BlockKey current) {
        for (int ahead = 1; ahead <= PREFETCHED_BLOCKS; ahead++) {
            BlockKey key = current.plus(ahead);
            boolean needsLease = leases.find(key, RENEW_BEFORE_NS) == null;
            boolean isNeeded =
                    key.position < segment.segmentSizeInBytes() && (needsLease || buffers.hasSpareBufferFor(key));
            if (isNeeded && prefetching.add(key)) {
                try {
                    prefetchThreads.execute(() -> prefetch(segment, key, needsLease));
                } catch (RejectedExecutionException e) {
                    // All threads are busy, so the fetch that needs the block will load it.
                    prefetching.remove(key);
                }
            }
            // The call for this block's lease usually brings the following leases too.
            if (needsLease) {
                return;
            }
        }
    }

    private void prefetch(RemoteLogSegmentMetadata segment, BlockKey key, boolean needsLease) {
        try {
            if (needsLease) {
                // The call asks for one byte, in case the sidecar cannot share the block and sends bytes instead.
                try (RangeRead call = startRead(segment, key.position, 1, true)) {
                    call.read(new byte[1], 0, 1);
                    add(segment, call.files());
                }
            }
            BlockFile file = leases.find(key, 0);
            if (file != null && buffers.hasSpareBufferFor(key)) {
                buffers.release(acquireLoaded(key, file));
            }
        } catch (IOException | StatusException e) {
            LOG.debug("Cannot prefetch {}; the fetch that needs it will try again", key, e);
        } finally {
            prefetching.remove(key);
        }
    }

    @Override
    public void close() {
        prefetchThreads.shutdownNow();
    }
}
