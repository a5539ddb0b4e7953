package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

/**
 * A token bucket that limits how long one of the broker's shared threads may wait for the sidecar.
 *
 * <p>A timeout on each call is not enough, since one fetcher makes the calls for all its partitions in sequence.
 */
final class WaitBudget {
    private static final long CAPACITY_NS = SECONDS.toNanos(1);
    /** Over time, a thread spends at most 1/{@code REFILL_DIVISOR} of its time waiting. */
    private static final int REFILL_DIVISOR = 10;

    private long balanceNs = CAPACITY_NS;
    private long refilledAtNs;

    WaitBudget(long nowNs) {
        refilledAtNs = nowNs;
    }

    /** Gives each thread a budget of its own. */
    static ThreadLocal<WaitBudget> forEachThread() {
        return ThreadLocal.withInitial(() -> new WaitBudget(System.nanoTime()));
    }

    /** Refills the budget, and returns the longest time that the next call may wait. */
    long allowanceNs(long nowNs) {
        balanceNs = Math.min(CAPACITY_NS, balanceNs + (nowNs - refilledAtNs) / REFILL_DIVISOR);
        refilledAtNs = nowNs;
        return balanceNs;
    }

    /** Subtracts the time that a call waited. */
    void spend(long waitedNs) {
        balanceNs = Math.max(0, balanceNs - waitedNs);
    }
}
