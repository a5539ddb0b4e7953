package io.coldlog.bench;

import io.coldlog.harness.Catalog;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.Row;
import io.coldlog.harness.Stack;
import java.io.IOException;
import java.nio.file.Files;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.regex.MatchResult;
import java.util.regex.Pattern;

/** What the mirror says that it took to apply a batch of updates to rows all over a table. */
record ApplyCost(Stack stack, PyIceberg python, Results results) {
    static final String SECONDS = "Applying 10,000 updates, s";
    static final int UPDATES = 10_000;

    private static final int BATCHES = 7;
    private static final Duration LONGEST_LOAD = Duration.ofMinutes(30);
    private static final Pattern APPLIED = Pattern.compile("applied .*changes=(\\d+) .*seconds=([\\d.e-]+)");

    /** Adds the median batch to the results. {@code size} ends the names of the measures. */
    void run(String name, int rows, String size) throws Exception {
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
            mirror.await("the snapshot", LONGEST_LOAD, () -> applied(mirror) >= rows);
            Timing.sync();
            Random random = new Random(0);
            Samples seconds = new Samples();
            for (int batch = 1; batch <= BATCHES; batch++) {
                int[] ids = random.ints(0, rows).distinct().limit(UPDATES).toArray();
                int before = applies(mirror).size();
                events.update(ids, batch);
                for (int id : ids) {
                    balances.put(id, batch);
                }
                long goal = rows + (long) batch * UPDATES;
                mirror.await("batch " + batch, () -> applied(mirror) >= goal);
                seconds.add(applies(mirror).stream()
                        .skip(before)
                        .mapToDouble(line -> Double.parseDouble(line.group(2)))
                        .sum());
            }
            results.add(SECONDS + size, Coldlog.NAME, seconds.median());
            results.add("Applying 10,000 updates at worst, s" + size, Coldlog.NAME, seconds.max());
            results.add(
                    CdcPart.MEMORY + "loading and applying" + size, Coldlog.NAME, Memory.of(mirror.process(), "VmHWM"));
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
            throw new AssertionError("%d rows with a total of %d became %s".formatted(rows, total, table));
        }
    }

    private static List<MatchResult> applies(Mirror mirror) throws IOException {
        return APPLIED.matcher(mirror.log()).results().toList();
    }

    private static long applied(Mirror mirror) throws IOException {
        return applies(mirror).stream()
                .mapToLong(line -> Long.parseLong(line.group(1)))
                .sum();
    }
}
