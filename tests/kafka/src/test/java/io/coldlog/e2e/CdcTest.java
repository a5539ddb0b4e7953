package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assertions.fail;

import com.google.gson.Gson;
import io.coldlog.harness.Archive.Outcome;
import io.coldlog.harness.Await;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Database;
import io.coldlog.harness.Debezium;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.Row;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicReference;
import java.util.regex.Pattern;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;

/**
 * A base class that gives each test a PostgreSQL database, its Debezium connector, and a namespace of the same name.
 */
abstract class CdcTest extends MirrorTest {
    static final String NEVER_APPLY = "--apply-interval=1h";

    private static final Pattern ADVICE = Pattern.compile("(\\S+) `([^`]+)`");
    private static final AtomicInteger DATABASES = new AtomicInteger();

    Database database;
    Debezium debezium;
    /** The Iceberg catalog, which is SQLite unless the test chooses another. */
    Catalog catalog;

    private BankWorkload bankWorkload;
    private int marks;

    @BeforeEach
    void createDatabase() throws Exception {
        database = Database.create("bank" + ProcessHandle.current().pid() + "_" + DATABASES.incrementAndGet());
        database.execute("CREATE TABLE marks (id int PRIMARY KEY)");
        debezium = new Debezium(shared.connect(), database);
        catalog = catalog(CatalogKind.SQLITE);
        configure("");
    }

    /** Rewrites the configuration file with the store and the source, followed by {@code tables}. */
    void configure(String tables) throws Exception {
        archive.configure(debezium.sourceConfig(dir) + tables);
    }

    @AfterEach
    void stopSource() throws Exception {
        debezium.dropSlot();
        if (bankWorkload != null) {
            bankWorkload.stop();
        }
    }

    BankWorkload startBankWorkload() {
        bankWorkload = new BankWorkload(database);
        return bankWorkload;
    }

    /** Creates Debezium's signal table. Call this before Debezium starts. */
    void enableSignals() throws Exception {
        database.execute("CREATE TABLE signals (id text PRIMARY KEY, type text NOT NULL, data text)");
        debezium.set("signal.data.collection", "public.signals");
    }

    /** Signals Debezium to snapshot the tables. {@code type} is "blocking" or "incremental". */
    void requestSnapshot(String type, String... tables) throws Exception {
        var names = Stream.of(tables).map(table -> "public." + table).toList();
        String data = new Gson().toJson(Map.of("type", type, "data-collections", names));
        database.execute("INSERT INTO signals VALUES (gen_random_uuid(), 'execute-snapshot', '%s')".formatted(data));
    }

    String qualified(String table) {
        return database.name() + "." + table;
    }

    Table table(String name) {
        return shared.python().table(catalog, qualified(name));
    }

    Mirror mirror(String... flags) throws IOException {
        return start(catalog, mirrorArgs(flags));
    }

    private String[] mirrorArgs(String... flags) {
        Stream<String> always = Stream.of(qualified("*"), "--format=debezium", "--brokers", broker.bootstrap());
        return Stream.concat(always, Stream.of(flags)).toArray(String[]::new);
    }

    Outcome runOnce(String... flags) throws Exception {
        List<String> command = catalog.command("mirror", mirrorArgs(flags));
        command.add("--once");
        return archive.attempt(command);
    }

    /** Runs {@code --once} until it fails with each of the texts, and returns its errors. */
    String awaitStop(List<String> texts, String... flags) throws Exception {
        return awaitOutcome(
                        "the mirror to stop with " + texts,
                        outcome -> outcome.exitCode() == 1 && texts.stream().allMatch(outcome.errors()::contains),
                        flags)
                .errors();
    }

    /** Works like {@link #catchUp}, but tolerates a mirror that keeps failing until Debezium has sent the remedy. */
    void recover(String... flags) throws Exception {
        int mark = mark();
        awaitOutcome(
                "the mirror to go on",
                outcome -> outcome.exitCode() == 0 && table("marks").count() >= mark,
                flags);
    }

    interface Condition {
        boolean holdsFor(Outcome outcome) throws Exception;
    }

    /** Runs {@code --once} until the condition holds for its outcome. */
    Outcome awaitOutcome(String what, Condition condition, String... flags) throws Exception {
        var last = new AtomicReference<Outcome>();
        try {
            Await.until(what, () -> {
                last.set(runOnce(flags));
                return condition.holdsFor(last.get());
            });
        } catch (AssertionError e) {
            throw new AssertionError(e.getMessage() + "; the last run gave " + last.get(), e);
        }
        return last.get();
    }

    /** Applies the fixes that the errors quote in backticks: first Debezium's settings, and then the SQL. */
    void applySuggestedFixes(String errors) throws Exception {
        List<String> statements = new ArrayList<>();
        boolean hasSettings = false;
        for (var advice : ADVICE.matcher(errors).results().toList()) {
            String text = advice.group(2);
            String[] setting = text.split("=", 2);
            if (Character.isUpperCase(text.charAt(0))) {
                statements.add(text);
                continue;
            }
            switch (advice.group(1)) {
                case "set", "and" -> debezium.set(setting[0], setting[1]);
                case "remove" -> debezium.unset(text);
                case "add" -> debezium.set("table.exclude.list", text);
                default -> {
                    continue;
                }
            }
            hasSettings = true;
        }
        if (hasSettings) {
            debezium.stop();
            debezium.start();
        }
        database.execute(statements.stream().distinct().toArray(String[]::new));
    }

    Outcome compare(String table, String... flags) throws Exception {
        List<String> command = catalog.command("compare", qualified(table));
        command.addAll(List.of(flags));
        return archive.attempt(command);
    }

    /** Asserts that {@code coldlog compare} finds no difference in these tables. */
    void assertEqualToSource(String... tables) throws Exception {
        for (String table : tables) {
            Outcome outcome = compare(table, "--wait=0s");
            assertEquals(0, outcome.exitCode(), outcome::toString);
        }
    }

    /**
     * Commits a marker row to {@code marks}, and returns the row count. Earlier commits are mirrored no later than it.
     */
    int mark() throws Exception {
        database.execute("INSERT INTO marks VALUES (" + ++marks + ")");
        return marks;
    }

    /** Runs {@code --once} until Debezium has sent all that is committed now. */
    void catchUp(String... flags) throws Exception {
        int mark = mark();
        String topic = qualified("public.marks");
        Await.until(topic, () -> broker.admin().listTopics().names().get().contains(topic));
        Condition hasMark = outcome -> {
            // Debezium may be in the middle of a snapshot.
            assertTrue(outcome.exitCode() == 0 || outcome.errors().contains("the mirror waits for"), outcome::toString);
            return outcome.exitCode() == 0 && table("marks").count() >= mark;
        };
        awaitOutcome("a mirror to apply mark " + mark, hasMark, flags);
    }

    /** Waits until the state tables have everything that is committed now. */
    void awaitApplied(Mirror mirror) throws Exception {
        awaitMark(mirror, "marks");
    }

    /** Waits until the change logs have everything that is committed now. */
    void awaitLogged(Mirror mirror) throws Exception {
        awaitMark(mirror, "marks_changes");
    }

    /**
     * Waits for a marker row through the meta log, since Iceberg's REST server exposes a commit's tables one by one.
     */
    private void awaitMark(Mirror mirror, String table) throws Exception {
        int mark = mark();
        String sql = "FROM %s WHERE id = %s".formatted(qualified(table), mark);
        for (List<Batch> batches = List.of(); ; ) {
            int known = batches.size();
            mirror.await(
                    "mark " + mark + " in " + table, () -> table("meta_log").count() > known);
            batches = batches();
            Map<String, Long> last = batches.get(batches.size() - 1).snapshots();
            if (last.containsKey(table) && !query(sql, last).isEmpty()) {
                return;
            }
        }
    }

    /** A row of the meta log. */
    record Batch(Row row, Map<String, Long> snapshots) {
        boolean isApply() {
            return row.get("kind").equals("apply");
        }
    }

    List<Batch> batches() throws Exception {
        List<Batch> batches = new ArrayList<>();
        for (Row row : table("meta_log").exactRows()) {
            Map<String, Long> snapshots = new HashMap<>();
            Pattern.compile("(\\w+), (-?\\d+)")
                    .matcher(row.get("snapshots"))
                    .results()
                    .forEach(pair -> snapshots.put(pair.group(1), Long.valueOf(pair.group(2))));
            batches.add(new Batch(row, snapshots));
        }
        batches.sort(Comparator.comparing(batch -> batch.row.number("batch")));
        return batches;
    }

    List<Row> query(String sql, Map<String, Long> snapshots) throws Exception {
        return shared.python().query(catalog, database.name(), sql, snapshots);
    }

    /** Returns the SQL that {@code coldlog view} prints. */
    String liveView(String table, String dialect) throws Exception {
        var command = catalog.command("view", qualified(table), "--dialect", dialect);
        return archive.text(command.toArray(String[]::new)).strip();
    }

    List<Row> liveRows(String table) throws Exception {
        return shared.python().query(catalog, database.name(), liveView(table, "duckdb"));
    }

    /** Returns a table's change log in order, and checks that its sequence numbers have no gaps. */
    List<Row> changes(String table) throws Exception {
        List<Row> changes = new ArrayList<>(table(table + "_changes").exactRows());
        changes.sort(Comparator.comparing(row -> row.number("cdc_sequence")));
        assertEquals(
                LongStream.rangeClosed(1, changes.size()).boxed().toList(),
                changes.stream().map(row -> row.number("cdc_sequence")).toList());
        return changes;
    }

    List<String> operations(String table) throws Exception {
        return changes(table).stream().map(row -> row.get("cdc_op")).toList();
    }

    List<Row> source(String table) throws Exception {
        return database.query("TABLE " + table);
    }

    void assertMirrored(List<String> tables) throws Exception {
        for (String name : tables) {
            assertSameRows(name, source(name), table(name).exactRows());
        }
    }

    void assertLive(List<String> tables) throws Exception {
        for (String name : tables) {
            assertSameRows("the live view of " + name, source(name), liveRows(name));
        }
    }

    /** Asserts that the rows are equal, ignoring their order and the columns that the mirror adds. */
    static void assertSameRows(String what, List<Row> expected, List<Row> found) {
        Map<Row, Integer> surplus = new HashMap<>();
        found.forEach(row -> surplus.merge(row.sourceColumns(), 1, Integer::sum));
        expected.forEach(row -> surplus.merge(row, -1, Integer::sum));
        surplus.values().removeIf(count -> count == 0);
        if (!surplus.isEmpty()) {
            List<String> some = surplus.entrySet().stream()
                    .map(row -> "%.600s: %+d".formatted(row.getKey(), row.getValue()))
                    .sorted()
                    .limit(10)
                    .toList();
            fail("%s has too many or too few of %d rows:%n%s".formatted(what, surplus.size(), String.join("\n", some)));
        }
    }
}
