package io.coldlog.bench;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Bank;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Connect;
import io.coldlog.harness.Database;
import io.coldlog.harness.Debezium;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.SingleBrokerStack;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.FutureTask;
import java.util.concurrent.locks.LockSupport;

/**
 * Measures the time from a transfer's commit in PostgreSQL until the live view returns it in DuckDB, through Debezium
 * and a mirror with default settings.
 */
record LiveViewLag(SingleBrokerStack stack, PyIceberg python, Results results) {
    static final String P99 = "Live view p99 latency from commit to query, seconds";
    static final String RATE = "Live view load, changes per second";
    static final int CHANGES_PER_SECOND = 2_000;

    /** The length of the load, which is long enough to include one apply to the state tables. */
    private static final int SECONDS = 90;

    /** The transfer rate. It is slightly above the target, so that a late last commit does not cause a miss. */
    private static final int TRANSFERS_PER_SECOND = CHANGES_PER_SECOND / Bank.CHANGES_PER_TRANSFER + 10;

    /** How many transactions are sent together. Sending each alone would wait for a core too often to keep the rate. */
    private static final int TRANSFERS_PER_SEND = 30;

    private static final int TRANSFERS = SECONDS * TRANSFERS_PER_SECOND;
    /** The pause between queries, which would otherwise use a whole core. It counts towards the lag. */
    private static final int QUERY_INTERVAL_MS = 1_000;

    void run(String name) throws Exception {
        Database database = Database.create(name);
        Bank.create(database);
        database.execute(Bank.transfer(1, 2, 1));
        Catalog catalog = Catalog.sqliteOverMinio(Files.createTempDirectory(stack.dir(), name));
        var command = catalog.command(
                "mirror",
                name + ".*",
                "--format=debezium",
                "--brokers",
                stack.broker().bootstrap());
        var connect = new Connect(stack);
        Debezium debezium = new Debezium(connect, database);
        Path dir = Files.createTempDirectory(stack.dir(), name);
        Archive archive = stack.archive().onAnotherMachine(dir);
        archive.configure(debezium.sourceConfig(dir));
        try (connect;
                var mirror =
                        new Mirror(archive, command, stack.dir(), stack.logs().resolve(name + ".log"))) {
            debezium.start();
            mirror.await(
                    "the snapshot",
                    () -> python.table(catalog, name + ".transfers").count() > 0);
            var view = catalog.command("view", name + ".transfers", "--dialect=duckdb");
            String count = "SELECT count(*) - 1 AS made FROM (%s)"
                    .formatted(stack.archive().text(view.toArray(String[]::new)));

            var transferring = new FutureTask<>(() -> transfer(database));
            new Thread(transferring).start();
            long[] seenAt = new long[TRANSFERS];
            for (int seen = 0; seen < TRANSFERS; ) {
                int before = seen;
                int[] made = new int[1];
                mirror.await("transfer " + (seen + 1), () -> {
                    Thread.sleep(QUERY_INTERVAL_MS);
                    made[0] = (int) python.query(catalog, name, count).get(0).number("made");
                    return made[0] > before;
                });
                seen = made[0];
                Arrays.fill(seenAt, before, seen, System.nanoTime());
            }
            report(transferring.get(), seenAt);
            results.add(
                    CdcPart.MEMORY + "following Debezium",
                    ColdlogBackend.NAME,
                    ProcessMemory.of(mirror.process(), "VmHWM"));
            debezium.dropSlot();
        }
    }

    /** Runs the transfers on one connection, so they become visible in order. Returns the time that each was sent. */
    private static long[] transfer(Database database) throws Exception {
        long[] sentAt = new long[TRANSFERS];
        Random random = new Random(0);
        try (var connection = database.connect();
                var statement = connection.createStatement()) {
            long start = System.nanoTime();
            for (int i = 0; i < TRANSFERS; i += TRANSFERS_PER_SEND) {
                StringBuilder transactions = new StringBuilder();
                random.ints(TRANSFERS_PER_SEND, 1, Bank.ACCOUNTS)
                        .forEach(payer ->
                                transactions.append("BEGIN;" + Bank.transfer(payer, payer + 1, 1) + "COMMIT;"));
                LockSupport.parkNanos(start + i * 1_000_000_000L / TRANSFERS_PER_SECOND - System.nanoTime());
                Arrays.fill(sentAt, i, i + TRANSFERS_PER_SEND, System.nanoTime());
                statement.execute(transactions.toString());
            }
        }
        return sentAt;
    }

    private void report(long[] sentAt, long[] seenAt) {
        long[] lags = new long[TRANSFERS];
        Arrays.setAll(lags, i -> seenAt[i] - sentAt[i]);
        Arrays.sort(lags);
        results.add(P99, ColdlogBackend.NAME, lags[TRANSFERS * 99 / 100] / 1e9);
        double seconds = (sentAt[TRANSFERS - 1] - sentAt[0]) / 1e9;
        results.add(RATE, ColdlogBackend.NAME, TRANSFERS * Bank.CHANGES_PER_TRANSFER / seconds);
    }
}
