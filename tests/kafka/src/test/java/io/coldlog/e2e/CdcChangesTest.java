package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Await;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.Row;
import java.time.Instant;
import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests how the mirror applies each kind of change to rows, columns and tables. */
class CdcChangesTest extends CdcTest {
    private static final String ANNOUNCE_DROPS = """
            CREATE FUNCTION announce_drops() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
              PERFORM pg_logical_emit_message(true, 'coldlog.drop', schema_name || '.' || object_name)
              FROM pg_event_trigger_dropped_objects() WHERE object_type = 'table' AND NOT is_temporary;
            END $$;
            CREATE EVENT TRIGGER announce_drops ON sql_drop EXECUTE FUNCTION announce_drops()
            """;

    @Test
    void theLogHasEachChangeInTheOrderOfCommits() throws Exception {
        database.execute(
                "CREATE TABLE stock (shelf int, item text, amount int NOT NULL DEFAULT 7, PRIMARY KEY (item, shelf))",
                "INSERT INTO stock VALUES (1, 'nail', 10)");
        debezium.start();
        Instant start = Instant.now().minusSeconds(1);
        try (var slow = database.connect();
                var statement = slow.createStatement()) {
            statement.execute("BEGIN; INSERT INTO stock VALUES (2, 'nail', 20)");
            database.execute("INSERT INTO stock VALUES (1, 'screw', 30)");
            statement.execute("SAVEPOINT s; DELETE FROM stock; ROLLBACK TO s; COMMIT");
        }
        database.execute(
                "UPDATE stock SET amount = 11 WHERE amount = 10",
                "UPDATE stock SET shelf = 3 WHERE item = 'screw'",
                "DELETE FROM stock WHERE shelf = 2");
        catchUp();
        assertMirrored(List.of("stock"));

        // The rows of one COPY share a position in the log.
        database.execute(
                "INSERT INTO stock VALUES (4, 'bolt', 1); TRUNCATE stock; INSERT INTO stock VALUES (1, 'nail', 2)",
                "COPY stock FROM PROGRAM 'echo 5,nut,3; echo 6,nut,4' (FORMAT csv)");
        Mirror mirror = mirror("--interval=200ms", NEVER_APPLY);
        awaitLogged(mirror);
        assertLive(List.of("stock"));
        assertEquals(2, table("stock").count(), "nothing is left to apply");
        archive.run("flush", qualified("public.stock"), "--mirror");
        mirror.await("the flush to apply", () -> table("stock").count() == 3);
        assertMirrored(List.of("stock"));

        List<Row> changes = changes("stock");
        assertEquals(
                List.of(
                        "r {amount=10, item=nail, shelf=1}",
                        "c {amount=30, item=screw, shelf=1}",
                        "c {amount=20, item=nail, shelf=2}",
                        "u {amount=11, item=nail, shelf=1}",
                        "d {item=screw, shelf=1}",
                        "c {amount=30, item=screw, shelf=3}",
                        "d {item=nail, shelf=2}",
                        "c {amount=1, item=bolt, shelf=4}",
                        "t {}",
                        "c {amount=2, item=nail, shelf=1}",
                        "c {amount=3, item=nut, shelf=5}",
                        "c {amount=4, item=nut, shelf=6}"),
                changes.stream()
                        .map(row -> row.get("cdc_op") + " " + row.sourceColumns())
                        .toList());
        Row last = changes.get(changes.size() - 1);
        Row inSource = database.query("SELECT xmin, pg_current_wal_lsn() - '0/0' AS lsn FROM stock WHERE shelf = 6")
                .get(0);
        assertEquals(inSource.get("xmin"), last.get("cdc_txid"));
        assertTrue(changes.get(0).number("cdc_lsn") < last.number("cdc_lsn"), last::toString);
        assertTrue(last.number("cdc_lsn") < inSource.number("lsn"), last::toString);
        assertTrue(Instant.parse(last.get("cdc_time")).isAfter(start), last::toString);
    }

    @Test
    void largeValuesThatAnUpdateLeavesOutAreKept() throws Exception {
        String insert = """
                INSERT INTO papers SELECT %1$s, 0, repeat('t%1$s', 2000), to_jsonb(repeat('j%1$s', 2000)),
                  repeat('b%1$s', 2000)::bytea, array_agg(n + %1$s), array_agg(n::bigint), array_agg(n::text),
                  array_agg(md5(n::text)::uuid)
                FROM generate_series(1, 600) n;
                """;
        database.execute("CREATE TABLE papers (id int PRIMARY KEY, version int, body text, tree jsonb, scan bytea,"
                + " ints int[], longs bigint[], words text[], ids uuid[])");
        for (String column : List.of("body", "tree", "scan", "ints", "longs", "words", "ids")) {
            // Disable compression, so that PostgreSQL stores even these small values out of line.
            database.execute("ALTER TABLE papers ALTER " + column + " SET STORAGE EXTERNAL");
        }
        String touch = "UPDATE papers SET version = version + 1;";
        String rekey = "UPDATE papers SET id = id + 100;";
        String asMirrored = "SELECT id, version, body, tree::text, scan, ints, longs, words, ids FROM papers";
        database.execute(insert.formatted(1), insert.formatted(2));
        debezium.start();
        catchUp();

        // The omitted value is in the state table, only in the change log, or in the same transaction.
        Mirror mirror = mirror("--interval=200ms", NEVER_APPLY);
        database.execute(insert.formatted(3), "UPDATE papers SET body = repeat('new', 2000) WHERE id = 2");
        awaitLogged(mirror);
        database.execute(insert.formatted(4) + touch, rekey);
        awaitLogged(mirror);
        assertSameRows("the live view", database.query(asMirrored), liveRows("papers"));
        mirror.kill();

        database.execute(rekey + touch + rekey, "UPDATE papers SET body = NULL WHERE id = 301", touch);
        catchUp();
        assertSameRows("papers", database.query(asMirrored), table("papers").exactRows());
    }

    @Test
    void addedAndDroppedColumnsAndTablesAreAppliedInOrder() throws Exception {
        database.execute(
                ANNOUNCE_DROPS,
                "CREATE TABLE parts (id int PRIMARY KEY, note text, amount int, price numeric(5, 2), size int)",
                "CREATE TABLE doomed (id int PRIMARY KEY); CREATE TABLE reborn (id int PRIMARY KEY)",
                "INSERT INTO parts VALUES (1, 'old', 1, 1.5, 10), (2, 'old', 2, 2.5, 20)",
                "INSERT INTO doomed VALUES (1); INSERT INTO reborn VALUES (1), (2)");
        debezium.start();
        // PostgreSQL's catalog does not show whether widening a type kept the values, so a checked mirror would stop.
        Mirror mirror = mirror("--interval=200ms", "--apply-interval=200ms", "--unchecked-source");
        awaitApplied(mirror);
        assertMirrored(List.of("parts", "doomed", "reborn"));

        database.execute(
                """
                INSERT INTO parts VALUES (3, 'new', 3, 3.5, 30);
                ALTER TABLE parts ADD colour text, ALTER amount TYPE bigint, ALTER price TYPE numeric(9, 2), DROP note;
                UPDATE parts SET colour = 'red', amount = 5000000000, price = 1234567.89 WHERE id = 2""",
                "ALTER TABLE parts RENAME size TO length; UPDATE parts SET length = 31 WHERE id = 3",
                "CREATE SCHEMA sales; CREATE TABLE sales.orders (id int PRIMARY KEY, part int)",
                "INSERT INTO sales.orders VALUES (1, 4); INSERT INTO parts VALUES (4)",
                "DROP TABLE doomed",
                "DROP TABLE reborn; CREATE TABLE reborn (id int PRIMARY KEY, age int); INSERT INTO reborn VALUES (2, 0)",
                "SELECT pg_logical_emit_message(true, 'other', 'public.parts')",
                "SELECT pg_logical_emit_message(false, 'other', 'public.parts')");
        awaitApplied(mirror);
        assertMirrored(List.of("parts", "reborn"));
        assertLive(List.of("parts", "reborn"));
        assertSameRows("orders", source("sales.orders"), table("sales_orders").exactRows());
        assertEquals(List.of(), table("doomed").exactRows());
        assertEquals("long", table("parts").types().get("amount"));
        assertEquals("decimal(9, 2)", table("parts").types().get("price"));
    }

    /** Debezium looks up a table's key when it reads the changes, so a dropped table's changes have no key. */
    @Test
    void aTableDroppedBeforeDebeziumReadsItsChangesIsEmptied() throws Exception {
        database.execute(
                ANNOUNCE_DROPS,
                "CREATE TABLE doomed (id int PRIMARY KEY, amount int)",
                "INSERT INTO doomed VALUES (1, 1), (2, 2)");
        debezium.start();
        catchUp();
        assertMirrored(List.of("doomed"));

        debezium.stop();
        String changes =
                "INSERT INTO %1$s VALUES (3, 3), (4, 4); UPDATE %1$s SET amount = 0; DELETE FROM %1$s WHERE id = 3";
        database.execute(
                "CREATE TABLE brief (id int PRIMARY KEY, amount int)",
                changes.formatted("doomed"),
                changes.formatted("brief"),
                "DROP TABLE doomed, brief");
        debezium.start();
        // Until it sees the drop, the mirror has to treat `brief` as a table that never had a key.
        Mirror mirror = mirror("--interval=200ms", "--apply-interval=200ms");
        awaitApplied(mirror);
        assertEquals(0, table("doomed").count());
        assertEquals(0, table("brief").count());
    }

    @Test
    void aDroppedTableStopsTheMirrorUntilADropMessageArrives() throws Exception {
        debezium.start();
        catchUp();
        debezium.stop();
        database.execute(
                "CREATE TABLE brief (id int PRIMARY KEY, amount int)",
                "INSERT INTO brief VALUES (1, 1); UPDATE brief SET amount = 0",
                "DROP TABLE brief");
        debezium.start();
        Mirror mirror = mirror("--interval=200ms", "--apply-interval=200ms");
        mirror.await("it to name the message", () -> mirror.log().contains("a coldlog.drop message"));

        database.execute("SELECT pg_logical_emit_message(true, 'coldlog.drop', 'public.brief')");
        awaitApplied(mirror);
        assertEquals(0, table("brief").count());
    }

    @Test
    void aTypeThatIcebergCannotChangeToStopsTheMirrorUntilASnapshot() throws Exception {
        enableSignals();
        List<Row> before = mirrorParts();
        database.execute("ALTER TABLE parts ALTER weight TYPE text", "UPDATE parts SET weight = '1 kg' WHERE id = 1");
        assertStopsAt("column weight", "snapshot", before);

        requestSnapshot("blocking", "parts");
        Mirror mirror = mirror("--interval=200ms", "--apply-interval=200ms");
        awaitApplied(mirror);
        assertMirrored(List.of("parts"));
        assertEquals("string", table("parts").types().get("weight"));
    }

    @Test
    void aRenamedLastColumnStopsTheMirrorUntilTheRenameIsConfigured() throws Exception {
        List<Row> before = mirrorParts();
        database.execute("ALTER TABLE parts RENAME weight TO grams", "UPDATE parts SET grams = 1000 WHERE id = 1");
        assertStopsAt("column weight", "rename", before);

        configure("[[tables]]\ntopics = ['%s']\nrename = { weight = 'grams' }".formatted(qualified("public.parts")));
        catchUp();
        assertMirrored(List.of("parts"));
        assertEquals(List.of("r", "r", "u"), operations("parts"));
    }

    private List<Row> mirrorParts() throws Exception {
        database.execute(
                "CREATE TABLE parts (id int PRIMARY KEY, weight int)", "INSERT INTO parts VALUES (1, 1), (2, 2)");
        debezium.start();
        catchUp();
        return source("parts");
    }

    private void assertStopsAt(String column, String remedy, List<Row> before) throws Exception {
        Mirror mirror = mirror("--interval=200ms");
        mirror.await("it to name the column", () -> mirror.log().contains(column));
        mirror.kill();
        assertTrue(mirror.log().contains(remedy), mirror.log());
        mirror("--once").awaitExit(1);
        assertSameRows("parts", before, table("parts").exactRows());
        assertSameRows("the live view", before, liveRows("parts"));
    }

    @Test
    void aCatalogWithoutTransactionsGetsOneTableAtATime() throws Exception {
        database.execute("CREATE TABLE parts (id int PRIMARY KEY, amount int)", "INSERT INTO parts VALUES (1), (2)");
        debezium.start();
        database.execute("UPDATE parts SET amount = 5 WHERE id = 1", "DELETE FROM parts WHERE id = 2");
        try (var proxy = new CatalogProxy()) {
            proxy.hideEndpoint("POST /v1/{prefix}/transactions/commit");
            catalog = proxy.catalog();
            Await.until(
                    "a topic", () -> broker.admin().listTopics().names().get().contains(qualified("transaction")));
            Mirror refused = mirror("--once");
            refused.awaitExit(2);
            assertTrue(refused.log().contains("--per-table"), refused.log());
            assertEquals(0, table("parts_changes").count());

            catchUp("--per-table");
            assertMirrored(List.of("parts"));
        }
    }
}
