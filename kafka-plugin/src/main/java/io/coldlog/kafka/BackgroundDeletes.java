package io.coldlog.kafka;

import io.coldlog.kafka.PendingDelete.OfPartition;
import io.grpc.StatusException;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Runs the deletes that Kafka will not repeat, one at a time, and retries each with backoff until it succeeds.
 *
 * <p>A delete is written to the journal before {@link #add} returns, and is removed only after it has succeeded. After
 * a crash in between, the delete runs again, which is harmless.
 */
final class BackgroundDeletes implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(BackgroundDeletes.class);
    private static final long MIN_BACKOFF_MS = 500;
    private static final long MAX_BACKOFF_MS = 30_000;
    private static final long CLOSE_WAIT_MS = 1_000;

    /** Performs one delete. If it throws, the delete is retried later. */
    interface Action {
        void run(PendingDelete delete) throws RemoteStorageException, StatusException;
    }

    private final DeleteJournal journal;
    private final Action action;
    private final Thread worker = Daemons.named("coldlog-deletes").newThread(this::work);
    private final Map<Object, PendingDelete> pending = new LinkedHashMap<>();

    /** The key of the delete that the sidecar is working on, if any. */
    private Object runningKey;

    private int finishedSinceRewrite;
    private volatile boolean isClosed;

    BackgroundDeletes(DeleteJournal journal, Action action) {
        this.journal = journal;
        this.action = action;
    }

    /** Loads the deletes that an earlier run of the broker left in the journal, and starts the worker thread. */
    synchronized void start() {
        journal.read().forEach(delete -> pending.put(delete.key(), delete));
        if (!pending.isEmpty()) {
            LOG.info("Resuming {} deletes from before the restart", pending.size());
        }
        worker.start();
    }

    /** Journals and queues a delete, unless an equivalent one is already pending. */
    synchronized void add(PendingDelete delete) {
        // If tiering is disabled a second time, the new delete must also cover the segments stored since the first.
        boolean supersedes = delete instanceof OfPartition && !((OfPartition) delete).topicDeleted;
        if (supersedes || !pending.containsKey(delete.key())) {
            pending.put(delete.key(), delete);
            journal.append(delete);
            notifyAll();
        }
    }

    /**
     * Marks a delete as running. An action calls this before it performs a delete that can be cancelled. Returns false
     * if the delete was cancelled.
     */
    synchronized boolean begin(PendingDelete delete) {
        if (pending.get(delete.key()) != delete) {
            return false;
        }
        runningKey = delete.key();
        return true;
    }

    /**
     * Cancels the deletes that were queued when tiering was disabled for these partitions. Such a delete removes the
     * newest segment first, so the remaining segments have no gap, and Kafka resumes copying after the last one.
     */
    synchronized void cancelForReenabledPartitions(Set<TopicIdPartition> partitions) {
        int before = pending.size();
        for (TopicIdPartition partition : partitions) {
            if (pending.remove(OfPartition.keyOf(partition, false)) != null) {
                LOG.info("{} is tiered again, so its earlier segments are left to Kafka's retention", partition);
            }
        }
        if (pending.size() < before) {
            rewriteJournal();
        }
    }

    /** Returns true while the segments from before tiering was disabled are still being deleted. */
    synchronized boolean isDeletingOldSegments(TopicIdPartition partition) {
        Object key = OfPartition.keyOf(partition, false);
        return pending.containsKey(key) || key.equals(runningKey);
    }

    private void work() {
        long backoffMs = MIN_BACKOFF_MS;
        try {
            while (!isClosed) {
                PendingDelete delete = awaitNext();
                try {
                    action.run(delete);
                    finish(delete);
                    backoffMs = MIN_BACKOFF_MS;
                } catch (RemoteStorageException | StatusException | RuntimeException e) {
                    if (isClosed) {
                        return;
                    }
                    LOG.warn("Cannot delete {} yet, and will try again in {} ms: {}", delete, backoffMs, e.toString());
                    moveToBack(delete);
                    Thread.sleep(backoffMs);
                    backoffMs = Math.min(2 * backoffMs, MAX_BACKOFF_MS);
                }
            }
        } catch (InterruptedException closed) {
            Thread.currentThread().interrupt();
        }
    }

    private synchronized PendingDelete awaitNext() throws InterruptedException {
        while (pending.isEmpty()) {
            wait();
        }
        return pending.values().iterator().next();
    }

    /** Moves a delete to the back of the queue, so that one that keeps failing does not block the others. */
    private synchronized void moveToBack(PendingDelete delete) {
        runningKey = null;
        if (pending.remove(delete.key(), delete)) {
            pending.put(delete.key(), delete);
        }
    }

    private synchronized void finish(PendingDelete delete) {
        runningKey = null;
        if (!pending.remove(delete.key(), delete)) {
            return;
        }
        if (delete instanceof OfPartition) {
            LOG.info("Finished deleting {}", delete);
        }
        // Rewriting when half of the lines are done keeps the total cost linear.
        if (++finishedSinceRewrite >= pending.size()) {
            rewriteJournal();
        }
    }

    private void rewriteJournal() {
        journal.replace(pending.values());
        finishedSinceRewrite = 0;
    }

    @Override
    public void close() {
        synchronized (this) { // The lock prevents an interrupt in the middle of a journal rewrite.
            isClosed = true;
            worker.interrupt();
        }
        try {
            worker.join(CLOSE_WAIT_MS);
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }
}
