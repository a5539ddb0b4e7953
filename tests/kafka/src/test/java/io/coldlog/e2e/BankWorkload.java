package io.coldlog.e2e;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.harness.Await;
import io.coldlog.harness.Bank;
import io.coldlog.harness.Database;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicInteger;

/** Runs concurrent transactions on a {@link Bank}: transfers, opening and closing accounts, and rollbacks. */
final class BankWorkload {
    private static final int WORKERS = 3;
    /** The pause between a worker's transactions and within each, so that transactions interleave in the log. */
    private static final int PAUSE_MS = 50;
    /** The workers pause after this many extra commits, so that a slow machine does not get more work. */
    private static final int COMMITS_AHEAD = 100;

    private static final AtomicInteger LAST_ACCOUNT = new AtomicInteger(Bank.ACCOUNTS);

    private final AtomicInteger commits = new AtomicInteger();
    private final List<FutureTask<Void>> workers = new ArrayList<>();
    private volatile int commitLimit;
    private volatile boolean isStopped;
    private volatile String alsoOnOpening = "";

    /** Starts the workers, which stay idle until {@link #awaitCommits} is called. */
    BankWorkload(Database database) {
        for (int seed = 0; seed < WORKERS; seed++) {
            Random random = new Random(seed);
            workers.add(new FutureTask<>(() -> work(database, random)));
            new Thread(workers.get(seed)).start();
        }
    }

    /** Adds a statement to each transaction that opens an account. It is a format string that takes the account id. */
    void onOpening(String statement) {
        alsoOnOpening = statement;
    }

    /** Waits for this many more commits. The workers continue for a few seconds afterwards. */
    void awaitCommits(int more) throws Exception {
        int goal = commits.get() + more;
        commitLimit = goal + COMMITS_AHEAD;
        Await.until(more + " transactions", () -> {
            for (var worker : workers) {
                if (worker.isDone()) {
                    worker.get();
                }
            }
            return commits.get() >= goal;
        });
    }

    void stop() throws Exception {
        isStopped = true;
        for (var worker : workers) {
            worker.get(Await.TIMEOUT.toSeconds(), SECONDS);
        }
    }

    private Void work(Database database, Random random) throws SQLException, InterruptedException {
        try (var connection = database.connect();
                var statement = connection.createStatement()) {
            while (!isStopped) {
                if (commits.get() >= commitLimit) {
                    Thread.sleep(PAUSE_MS);
                    continue;
                }
                int old = random.nextInt(1, Bank.ACCOUNTS);
                int other = random.nextInt(old + 1, Bank.ACCOUNTS + 1);
                int opened = LAST_ACCOUNT.incrementAndGet();
                int cents = random.nextInt(1, 10_000);
                commit(statement, Bank.transfer(old, other, cents));
                commit(statement, open(opened) + Bank.transfer(other, opened, cents));
                statement.execute("BEGIN; UPDATE accounts SET balance = 0 WHERE id = " + opened + "; ROLLBACK");
                commit(statement, Bank.transfer(opened, old, cents));
                if (random.nextBoolean()) {
                    commit(statement, close(opened));
                }
            }
        }
        return null;
    }

    private String open(int id) {
        return ("INSERT INTO customers VALUES (%1$s, 'customer %1$s'); INSERT INTO accounts VALUES (%1$s, %1$s, 0);"
                        + alsoOnOpening)
                .formatted(id);
    }

    private static String close(int id) {
        return """
                DELETE FROM transfers WHERE %1$s IN (payer, payee);
                DELETE FROM accounts WHERE id = %1$s;
                DELETE FROM customers WHERE id = %1$s""".formatted(id);
    }

    private void commit(Statement statement, String changes) throws SQLException, InterruptedException {
        statement.execute("BEGIN;" + changes);
        Thread.sleep(PAUSE_MS);
        statement.execute("COMMIT");
        commits.incrementAndGet();
        Thread.sleep(PAUSE_MS);
    }
}
