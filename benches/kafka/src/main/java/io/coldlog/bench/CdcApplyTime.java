package io.coldlog.bench;

import io.coldlog.harness.Catalog;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.Row;
import io.coldlog.harness.SingleBrokerStack;
import java.io.IOException;
import java.nio.file.Files;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.regex.MatchResult;
import java.util.regex.Pattern;

/** Measures how long the mirror takes, according to its own log, to apply a batch of updates spread over a table. */
record CdcApplyTime(SingleBrokerStack stack, PyIceberg python, Results results) {
    static final String SECONDS = "Median time to apply 10,000 updates, seconds";
    static final int UPDATES = 10_000;

    private static final int BATCHES = 7;
    private static final Duration LONGEST_LOAD = Duration.ofMinutes(30);
    private static final Pattern APPLIED = Pattern.compile("applied .*changes=(\\d+) .*seconds=([\\d.e-]+)");

    /** Adds the median and slowest batch to the results. {@code suffix} is appended to each measurement's name. */
    void run(String name, int rows, String suffix) throws Exception {
        Catalog catalog = Catalog.sqliteOverMinio(Files.createTempDirectory(stack.dir(), name));
        var command = catalog.command(
                "mirror",
                name + ".*",
                "--format=debezium",
                "--unchecked-source",
                "--interval=1s",
                "--apply-interval=1s",
                "--brokers",
                stack.broker().bootstrap());
        Map<Integer, Integer> balances = new HashMap<>();
        try (var events = new ChangeEvents(stack.broker(), name);
                var mirror = new Mirror(
                        stack.archive(), command, stack.dir(), stack.logs().resolve(name + ".log"))) {
            events.snapshot(rows);
            mirror.await("the snapshot", LONGEST_LOAD, () -> appliedChanges(mirror) >= rows);
            Timing.sync();
            Random random = new Random(0);
            Measurements seconds = new Measurements();
            for (int batch = 1; batch <= BATCHES; batch++) {
                int[] ids = random.ints(0, rows).distinct().limit(UPDATES).toArray();
                int before = applyLogLines(mirror).size();
                events.update(ids, batch);
                for (int id : ids) {
                    balances.put(id, batch);
                }
                long goal = rows + (long) batch * UPDATES;
                mirror.await("batch " + batch, () -> appliedChanges(mirror) >= goal);
                seconds.add(applyLogLines(mirror).stream()
                        .skip(before)
                        .mapToDouble(line -> Double.parseDouble(line.group(2)))
                        .sum());
            }
            results.add(SECONDS + suffix, ColdlogBackend.NAME, seconds.median());
            results.add("Longest time to apply 10,000 updates, seconds" + suffix, ColdlogBackend.NAME, seconds.max());
            results.add(
                    CdcPart.MEMORY + "loading and applying" + suffix,
                    ColdlogBackend.NAME,
                    ProcessMemory.of(mirror.process(), "VmHWM"));
        }
        check(
                catalog,
                name,
                rows,
                balances.values().stream().mapToLong(each -> each).sum());
        stack.broker()
                .admin()
                .deleteTopics(List.of(name + ".public.accounts"))
                .all()
                .get();
    }

    private void check(Catalog catalog, String name, int rows, long total) throws Exception {
        String sql = "SELECT count(*) AS found, sum(balance) AS total FROM " + name + ".accounts";
        Row table = python.query(catalog, name, sql).get(0);
        if (table.number("found") != rows || table.number("total") != total) {
            throw new AssertionError(
                    "expected %d rows with a total balance of %d, but the table has %s".formatted(rows, total, table));
        }
    }

    private static List<MatchResult> applyLogLines(Mirror mirror) throws IOException {
        return APPLIED.matcher(mirror.log()).results().toList();
    }

    private static long appliedChanges(Mirror mirror) throws IOException {
        return applyLogLines(mirror).stream()
                .mapToLong(line -> Long.parseLong(line.group(1)))
                .sum();
    }
}
