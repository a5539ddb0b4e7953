package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import java.time.Duration;
import java.util.Map;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;

/**
 * Runs a replica fetcher's requests on other threads, so that the fetcher waits no longer than its {@link WaitBudget}
 * allows.
 *
 * <p>A load that takes longer keeps running, and its result is kept for Kafka's retry. A slow store therefore delays a
 * new replica but does not stop it. A failure is reported once, and the next call loads again. After a call has failed,
 * calls do not wait at all until a load has succeeded.
 */
final class BackgroundLoads<K, V> implements AutoCloseable {
    private static final int THREADS = 8;
    private static final int MAX_LOADS = 10_000;
    /** How long a result is kept. Kafka retries after {@code replica.fetch.backoff.ms}, one second by default. */
    private static final Duration RESULT_TTL = Duration.ofMinutes(1);

    private final Map<K, Future<V>> loads = new ConcurrentHashMap<>();
    private final ThreadPoolExecutor pool = new ThreadPoolExecutor(
            THREADS,
            THREADS,
            10,
            SECONDS,
            new ArrayBlockingQueue<>(MAX_LOADS),
            Daemons.named("coldlog-replica-loader"));

    private final ThreadLocal<WaitBudget> budgets;
    private volatile boolean isFailing;

    BackgroundLoads(ThreadLocal<WaitBudget> budgets) {
        this.budgets = budgets;
        pool.allowCoreThreadTimeOut(true);
    }

    /**
     * Returns the result for {@code key}, and starts {@code load} unless it is already running or finished.
     *
     * @param subject describes what is being loaded, for error messages
     */
    V get(K key, String subject, Callable<V> load) throws RemoteStorageException {
        WaitBudget budget = budgets.get();
        long startNs = System.nanoTime();
        long allowanceNs = budget.allowanceNs(startNs);
        try {
            return loads.computeIfAbsent(key, absent -> start(key, load)).get(isFailing ? 0 : allowanceNs, NANOSECONDS);
        } catch (TimeoutException | RejectedExecutionException e) {
            isFailing = true;
            throw RetriableFailure.orPlain(
                    "the coldlog sidecar has not yet returned " + subject + ". Kafka will try again. If this continues,"
                            + " check the sidecar and its store with `coldlog doctor`.",
                    e);
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            throw new RemoteStorageException("interrupted while waiting for " + subject, e);
        } catch (ExecutionException e) {
            isFailing = true;
            forget(key);
            if (e.getCause() instanceof RemoteStorageException) {
                throw (RemoteStorageException) e.getCause();
            }
            throw new RemoteStorageException(
                    "cannot load " + subject + ": " + e.getCause().getMessage(), e.getCause());
        } finally {
            budget.spend(System.nanoTime() - startNs);
        }
    }

    /** Discards the result for {@code key}, so that the next call loads it again. */
    void forget(K key) {
        loads.remove(key);
    }

    private Future<V> start(K key, Callable<V> load) {
        if (loads.size() >= MAX_LOADS) {
            throw new RejectedExecutionException(MAX_LOADS + " loads are already waiting");
        }
        FutureTask<V> task = new FutureTask<>(() -> {
            V loaded = load.call();
            isFailing = false;
            return loaded;
        });
        pool.execute(() -> {
            task.run();
            Daemons.after(RESULT_TTL, () -> loads.remove(key, task));
        });
        return task;
    }

    @Override
    public void close() {
        pool.shutdownNow();
    }
}
