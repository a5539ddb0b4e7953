package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.HOURS;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;

import org.junit.jupiter.api.Test;

/** Tests the token bucket that limits a shared thread's waiting time. */
class WaitBudgetTest {
    private final WaitBudget budget = new WaitBudget(0);

    @Test
    void anExhaustedBudgetAllowsNoWaitUntilItRefills() {
        assertEquals(SECONDS.toNanos(1), budget.allowanceNs(0));
        budget.spend(SECONDS.toNanos(1));
        assertEquals(0, budget.allowanceNs(0));
        assertEquals(MILLISECONDS.toNanos(100), budget.allowanceNs(SECONDS.toNanos(1)));
    }

    @Test
    void manyShortWaitsAddUpHoweverLongTheThreadWasIdle() {
        int calls = 0;
        for (; budget.allowanceNs(HOURS.toNanos(1)) > 0; calls++) {
            budget.spend(MILLISECONDS.toNanos(20));
        }
        assertEquals(50, calls);
    }
}
