package io.coldlog.e2e;

import static java.util.stream.Collectors.toMap;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive.Outcome;
import io.coldlog.harness.Await;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.TopicPartition;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Tests that the mirror stops at anything that would make a table wrong, and that the remedy it prints works. */
@Tag("long")
class CdcChecksTest extends CdcTest {
    private static final String UNCHECKED = "--unchecked-source";

    private static final String DEFERRABLE = """
            CREATE TABLE shifted (id int PRIMARY KEY DEFERRABLE, v text);
            ALTER TABLE shifted REPLICA IDENTITY FULL;
            INSERT INTO shifted VALUES (1, 'a'), (2, 'b'), (3, 'c')""";
    private static final String NOT_DEFERRABLE =
            "ALTER TABLE shifted DROP CONSTRAINT shifted_pkey, ADD PRIMARY KEY (id)";
    private static final String DEFAULTS =
            "CREATE TABLE defaults (id int PRIMARY KEY, n int DEFAULT 5); INSERT INTO defaults VALUES (1, NULL)";

    @Test
    void settingsThatLoseChangesStopTheMirrorUntilFixedAndSnapshotted() throws Exception {
        enableSignals();
        database.execute(DEFERRABLE, DEFAULTS, """
                CREATE EXTENSION vector;
                CREATE TABLE embedded (id int PRIMARY KEY, title text, v vector(1536));
                INSERT INTO embedded SELECT 1, 'a', array_agg(random())::vector FROM generate_series(1, 1536);
                CREATE TABLE derived (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED, note text);
                INSERT INTO derived VALUES (1, 1), (2, 2);
                CREATE TYPE pair AS (a int, b int);
                CREATE TABLE paired (id int PRIMARY KEY, p pair, amount numeric, owner name);
                INSERT INTO paired VALUES (1, (1, 2), 1.5, 'a');
                CREATE TABLE emptied (id int PRIMARY KEY);
                INSERT INTO emptied VALUES (1), (2)""");
        List.of(
                        "skipped.operations",
                        "value.converter.replace.null.with.default",
                        "event.converting.failure.handling.mode")
                .forEach(debezium::unset);
        debezium.start();
        String changes = """
                UPDATE embedded SET title = title || 'b'; UPDATE derived SET n = n + 5 WHERE id = 1;
                UPDATE defaults SET n = NULL; UPDATE paired SET p.a = (p).a + 1; TRUNCATE emptied""";
        database.execute(changes, "UPDATE shifted SET id = id + 1");

        String errors = awaitStop(List.of(
                "skips truncations",
                "column v of public.embedded",
                "column twice of public.derived is generated",
                "public.shifted has a deferrable key",
                "column n of public.defaults has a default",
                "column p of public.paired has a type that Debezium leaves out",
                "column owner of public.paired",
                "column amount of public.paired is a numeric"));
        String[] tables = {"embedded", "derived", "shifted", "defaults", "paired", "emptied"};
        for (String table : tables) {
            assertEquals(0, table(table + "_changes").count(), table);
        }
        database.execute(NOT_DEFERRABLE);
        applySuggestedFixes(errors);

        applySuggestedFixes(awaitStop(List.of("may differ from the source", "INSERT INTO", "coldlog.drop")));
        recover();
        assertEqualToSource(tables);
        database.execute("INSERT INTO emptied VALUES (3)", changes, "INSERT INTO emptied VALUES (4)");
        catchUp();
        assertEqualToSource(tables);
        assertMirrored(List.of("derived", "shifted", "defaults", "emptied"));
    }

    @Test
    void aPartitionedTableIsFollowedUnderItsOwnName() throws Exception {
        enableSignals();
        database.execute("""
                CREATE TABLE orders (id int PRIMARY KEY, amount int) PARTITION BY RANGE (id);
                CREATE TABLE orders_a PARTITION OF orders FOR VALUES FROM (0) TO (10);
                INSERT INTO orders VALUES (1, 10), (2, 20)""");
        debezium.start();
        database.execute("INSERT INTO orders VALUES (3, 30); DELETE FROM orders WHERE id = 2");
        applySuggestedFixes(awaitStop(List.of("public.orders is partitioned")));
        assertEquals(0, table("orders_changes").count());
        applySuggestedFixes(awaitStop(List.of("public.orders_a is a partition", "public.orders may differ")));
        recover();

        database.execute(
                "CREATE TABLE orders_b PARTITION OF orders FOR VALUES FROM (10) TO (20)",
                "UPDATE orders SET amount = 11 WHERE id = 1; INSERT INTO orders VALUES (12, 0)");
        catchUp();
        assertMirrored(List.of("orders"));
        assertEquals(0, table("orders_a").count());

        database.execute("DROP TABLE orders_b", "TRUNCATE orders_a; INSERT INTO orders VALUES (4, 40)");
        applySuggestedFixes(
                awaitStop(List.of("a partition was detached or dropped", "attached, truncated or rewritten")));
        recover();
        assertMirrored(List.of("orders"));
    }

    @Test
    void statementsThatChangeRowsWithNoEventStopTheMirrorUntilASnapshot() throws Exception {
        enableSignals();
        database.execute("CREATE TYPE mood AS ENUM ('sad')");
        List<String> tables = List.of("filled", "scaled", "reused", "unkeyed", "replaced", "harmless");
        for (String table :
                Stream.concat(tables.stream(), Stream.of("dropped", "renamed")).toList()) {
            database.execute("CREATE TABLE %1$s (id int PRIMARY KEY, n int); INSERT INTO %1$s VALUES (1, 1), (2, 2)"
                    .formatted(table));
        }
        database.execute("CREATE TABLE labelled (id int PRIMARY KEY, m mood); INSERT INTO labelled VALUES (1, 'sad')");
        debezium.start();
        catchUp();
        database.execute("VACUUM FULL harmless");
        catchUp();

        database.execute(
                "ALTER TABLE filled ADD status text DEFAULT 'new'",
                "ALTER TABLE scaled ALTER n TYPE int USING n * 100",
                "ALTER TABLE scaled ALTER n SET NOT NULL",
                "ALTER TABLE reused DROP n, ADD n int",
                "ALTER TABLE unkeyed DROP CONSTRAINT unkeyed_pkey; INSERT INTO unkeyed VALUES (1, 7)",
                "DROP TABLE replaced; CREATE TABLE replaced (id int PRIMARY KEY); INSERT INTO replaced VALUES (9)",
                "ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'",
                "DROP TABLE dropped",
                "ALTER TABLE renamed RENAME TO newly_named; INSERT INTO newly_named VALUES (3, 3)",
                "ALTER TABLE harmless ADD note varchar(5); INSERT INTO harmless VALUES (3, 3, 'x')");
        String errors = awaitStop(List.of(
                "public.filled may differ from the source, since column status was added with a default",
                "public.scaled may differ",
                "public.reused may differ",
                "public.unkeyed may differ",
                "public.replaced may differ",
                "public.labelled may differ",
                "public.dropped has been dropped or renamed",
                "public.renamed has been dropped or renamed"));
        assertFalse(errors.contains("harmless"), errors);
        assertEquals(2, table("harmless_changes").count());
        applySuggestedFixes(errors);
        applySuggestedFixes(awaitStop(List.of("public.newly_named may differ", "rows that Debezium has not sent")));
        recover();
        assertMirrored(tables);
        assertMirrored(List.of("labelled", "newly_named"));
        assertEquals(0, table("dropped").count() + table("renamed").count());

        // A snapshot that is taken while the statement's transaction is open does not count.
        try (var migration = database.connect();
                var statement = migration.createStatement()) {
            statement.execute("BEGIN; SELECT pg_current_xact_id()");
            awaitEvents("harmless", () -> requestSnapshot("blocking", "harmless"));
            statement.execute("ALTER TABLE harmless ADD size int DEFAULT 2; COMMIT");
        }
        applySuggestedFixes(awaitStop(List.of("column size was added with a default")));
        recover();
        assertMirrored(List.of("harmless"));
    }

    /** Runs the action, and waits until the table's topic has grown. The mirror does not run meanwhile. */
    private void awaitEvents(String table, Action action) throws Exception {
        String topic = qualified("public." + table);
        Await.until(topic, () -> broker.admin().listTopics().names().get().contains(topic));
        Callable<Long> end = () -> {
            var partitions = broker.admin()
                    .describeTopics(List.of(topic))
                    .allTopicNames()
                    .get();
            var specs = partitions.get(topic).partitions().stream()
                    .collect(toMap(it -> new TopicPartition(topic, it.partition()), it -> OffsetSpec.latest()));
            return broker.admin().listOffsets(specs).all().get().values().stream()
                    .mapToLong(it -> it.offset())
                    .sum();
        };
        long before = end.call();
        action.run();
        Await.until("an event of " + table, () -> end.call() > before);
    }

    private interface Action {
        void run() throws Exception;
    }

    @Test
    void changesUndoneBetweenTwoChecksStillStopTheMirror() throws Exception {
        database.execute("""
                CREATE TABLE signals (id text PRIMARY KEY, type text, data text);
                CREATE TABLE orders (id int PRIMARY KEY) PARTITION BY RANGE (id);
                CREATE TABLE orders_a PARTITION OF orders FOR VALUES FROM (0) TO (10);
                CREATE TABLE parts (id int PRIMARY KEY);
                INSERT INTO orders VALUES (1), (2); INSERT INTO parts VALUES (1), (2);
                CREATE PUBLICATION dbz_publication FOR TABLE marks, orders, parts WITH (publish_via_partition_root)""");
        debezium.set("signal.data.collection", "public.signals");
        debezium.set("table.include.list", "public.marks,public.orders,public.parts");
        debezium.start();
        catchUp();

        database.execute(
                "ALTER TABLE orders DETACH PARTITION orders_a",
                "DELETE FROM orders_a WHERE id = 1",
                "ALTER TABLE orders ATTACH PARTITION orders_a FOR VALUES FROM (0) TO (10)",
                "ALTER PUBLICATION dbz_publication DROP TABLE parts",
                "DELETE FROM parts WHERE id = 1",
                "ALTER PUBLICATION dbz_publication ADD TABLE parts");
        // The signals table is in neither the publication nor the connector's include list.
        applySuggestedFixes(
                awaitStop(List.of("a partition was attached", "taken out of the publication", "ADD TABLE")));
        recover();
        assertMirrored(List.of("orders", "parts"));
    }

    @Test
    void tableSettingsThatAreChangedBackStopTheMirrorButHarmlessStatementsDoNot() throws Exception {
        enableSignals();
        database.execute("CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE size AS ENUM ('small')");
        String[] tables = {"renamed", "unlogged", "indexed", "labelled", "harmless", "reloaded"};
        for (String table : tables) {
            database.execute("""
                    CREATE TABLE %1$s (id int PRIMARY KEY, n int NOT NULL UNIQUE, s size);
                    INSERT INTO %1$s VALUES (1, 1), (2, 2)""".formatted(table));
        }
        database.execute("ALTER TABLE labelled ADD m mood");
        debezium.set("table.exclude.list", "public.away");
        debezium.start();
        catchUp();

        database.execute(
                "ALTER TABLE renamed RENAME TO away; DELETE FROM away WHERE id = 1; ALTER TABLE away RENAME TO renamed",
                "ALTER TABLE unlogged SET UNLOGGED",
                "DELETE FROM unlogged WHERE id = 1",
                "ALTER TABLE unlogged SET LOGGED",
                "GRANT SELECT ON unlogged, harmless TO PUBLIC",
                "ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_n_key",
                "UPDATE indexed SET id = 7 WHERE id = 1",
                "ALTER TABLE indexed REPLICA IDENTITY DEFAULT",
                "ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'",
                "UPDATE labelled SET m = 'glad'",
                "ALTER TYPE mood RENAME VALUE 'glad' TO 'sad'",
                "GRANT SELECT ON harmless TO PUBLIC; ALTER TABLE harmless OWNER TO pg_database_owner",
                "ALTER TYPE size ADD VALUE 'large'",
                "ALTER TABLE harmless REPLICA IDENTITY FULL; ALTER TABLE harmless REPLICA IDENTITY DEFAULT",
                "CLUSTER harmless USING harmless_n_key",
                "VACUUM FULL harmless",
                "TRUNCATE reloaded; INSERT INTO reloaded VALUES (3, 3); CREATE INDEX ON reloaded (s)");
        String errors = awaitStop(List.of(
                "public.renamed may differ from the source, since it had another name",
                "public.unlogged may differ from the source, since ALTER TABLE rewrote it",
                "public.indexed may differ from the source, since it had another replica identity",
                "public.labelled may differ from the source, since an enum label"));
        assertFalse(errors.contains("harmless") || errors.contains("reloaded"), errors);
        applySuggestedFixes(errors);
        recover();
        assertEqualToSource(tables);
    }

    @Test
    void aPublicationThatIsChangedBackStopsTheMirrorEvenBeforeItsFirstCheck() throws Exception {
        enableSignals();
        database.execute("""
                CREATE TABLE parts (id int PRIMARY KEY); INSERT INTO parts VALUES (1), (2), (3), (4);
                CREATE PUBLICATION dbz_publication FOR TABLES IN SCHEMA public""");
        debezium.start();
        String[] options = {"SET (publish = 'insert')", "SET (publish = 'insert, update, delete, truncate')"};
        String[] schemas = {"DROP TABLES IN SCHEMA public", "ADD TABLES IN SCHEMA public"};
        for (String[] change : List.of(options, options, schemas)) {
            database.execute(
                    "ALTER PUBLICATION dbz_publication " + change[0],
                    "DELETE FROM parts WHERE id = (SELECT min(id) FROM parts)",
                    "ALTER PUBLICATION dbz_publication " + change[1]);
            String cause = change == options ? "the publication was altered" : "taken out of the publication";
            applySuggestedFixes(awaitStop(List.of("public.parts", cause)));
            recover();
            assertMirrored(List.of("parts"));
        }
    }

    @Test
    void aSnapshotThatComesBeforeTheSettingIsFixedDoesNotCount() throws Exception {
        enableSignals();
        database.execute("CREATE TABLE parts (id int PRIMARY KEY); INSERT INTO parts VALUES (1), (2)");
        debezium.set("skipped.operations", "d");
        debezium.start();
        mark();
        awaitEvents("marks", this::mark);
        String errors = awaitStop(List.of("skips truncations or other operations"));
        awaitEvents("parts", () -> requestSnapshot("blocking", "parts"));
        database.execute("DELETE FROM parts WHERE id = 1");
        awaitEvents("marks", this::mark);
        applySuggestedFixes(errors);
        applySuggestedFixes(awaitStop(List.of("public.parts may differ")));
        recover();
        assertMirrored(List.of("parts"));
    }

    @Test
    void aTableDoesNotBeginWithAnIncrementalSnapshotWhichMayBeFiltered() throws Exception {
        enableSignals();
        database.execute("CREATE TABLE parts (id int PRIMARY KEY); INSERT INTO parts VALUES (1), (2), (3)");
        debezium.set("table.exclude.list", "public.parts");
        debezium.start();
        catchUp();
        debezium.stop();
        debezium.unset("table.exclude.list");
        debezium.start();
        database.execute("""
                INSERT INTO signals VALUES ('some', 'execute-snapshot', '{"type": "incremental",
                  "data-collections": ["public.parts"], "additional-conditions": [
                    {"data-collection": "public.parts", "filter": "id = 1"}]}')""");
        applySuggestedFixes(awaitStop(List.of("public.parts may differ", "rows that Debezium has not sent")));
        recover();
        assertMirrored(List.of("parts"));
    }

    @Test
    void aFilteredSnapshotIsRejected() throws Exception {
        enableSignals();
        database.execute("CREATE TABLE parts (id int PRIMARY KEY); INSERT INTO parts VALUES (1), (2), (3)");
        debezium.set("snapshot.select.statement.overrides", "public.parts");
        debezium.set("snapshot.select.statement.overrides.public.parts", "SELECT * FROM parts WHERE id > 1");
        debezium.start();
        applySuggestedFixes(awaitStop(List.of("queries that may leave out rows")));
        applySuggestedFixes(awaitStop(List.of("public.parts may differ")));
        recover();
        assertMirrored(List.of("parts"));

        // The events of a concurrent transaction must not be counted in place of the rows that the snapshot omits.
        try (var open = database.connect();
                var statement = open.createStatement()) {
            statement.execute("BEGIN;" + "UPDATE parts SET id = 1 WHERE id = 1;".repeat(3));
            awaitEvents("parts", () -> database.execute("""
                    INSERT INTO signals VALUES ('some', 'execute-snapshot', '{"type": "blocking",
                      "data-collections": ["public.parts"], "additional-conditions": [
                        {"data-collection": "public.parts", "filter": "SELECT * FROM parts WHERE id = 1"}]}')"""));
            awaitEvents("parts", () -> statement.execute("COMMIT"));
        }
        String errors = awaitStop(List.of("public.parts may differ", "rows that Debezium has not sent"));
        assertLive(List.of("parts"));
        applySuggestedFixes(errors);
        recover();
        assertMirrored(List.of("parts"));
    }

    @Test
    void perTableModeDoesNotKeepRowsThatASnapshotFoundDeleted() throws Exception {
        database.execute("CREATE TABLE parts (id int PRIMARY KEY); INSERT INTO parts VALUES (1)");
        debezium.start();
        catchUp("--per-table");
        debezium.dropSlot();
        database.execute("DELETE FROM parts");
        debezium.start();
        applySuggestedFixes(awaitStop(List.of("public.parts is empty, and its copy is not"), "--per-table"));
        recover("--per-table");
        assertEquals(0, table("parts").count());
    }

    @Test
    void anExcludedColumnNeedsASnapshotOnlyWhenItIsIncludedAgain() throws Exception {
        enableSignals();
        database.execute(
                "CREATE TABLE parts (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) VIRTUAL, note text)",
                "ALTER TABLE parts ADD grid int[][]",
                "INSERT INTO parts (id, n, note) VALUES (1, 1, 'a')");
        debezium.start();
        awaitStop(List.of("drop = [\"twice\"]", "drop = [\"grid\"]"));
        String rule = "[[tables]]\ntopics = ['" + qualified("public.parts") + "']\ndrop = [%s]";
        configure(rule.formatted("'twice', 'grid', 'note'"));
        catchUp();
        assertEqualToSource("parts");

        configure(rule.formatted("'twice', 'grid'"));
        applySuggestedFixes(awaitStop(List.of("column note is no longer left out")));
        recover();
        assertEqualToSource("parts");
    }

    @Test
    void aNumericThatDebeziumCannotSendIsNeverTakenForNull() throws Exception {
        enableSignals();
        database.execute(
                "CREATE TABLE sums (id int PRIMARY KEY, n int, total numeric)",
                "ALTER TABLE sums ALTER total SET STORAGE EXTERNAL",
                "INSERT INTO sums VALUES (1, 0, repeat('1234567', 1000)::numeric), (2, 0, 2)");
        debezium.start();
        catchUp();
        database.execute("UPDATE sums SET total = 'NaN' WHERE id = 2", "UPDATE sums SET n = 1 WHERE id = 1");
        applySuggestedFixes(awaitStop(List.of("has failed", "decimal.handling.mode=string")));
        recover();
        assertEqualToSource("sums");
        assertEquals(List.of("r", "r", "u", "u"), operations("sums"));
    }

    @Test
    void problemsVisibleInTheStreamStopAnUncheckedMirror() throws Exception {
        enableSignals();
        database.execute(DEFERRABLE, DEFAULTS, """
                CREATE TABLE papers (id int PRIMARY KEY, title text, body text);
                ALTER TABLE papers ALTER body SET STORAGE EXTERNAL;
                INSERT INTO papers VALUES (1, 'a', repeat('b', 4000))""");
        debezium.set("snapshot.include.collection.list", "public.shifted");
        debezium.start();
        debezium.unset("snapshot.include.collection.list");
        catchUp(UNCHECKED);

        database.execute("UPDATE shifted SET id = id + 1");
        awaitStop(List.of("the table already has", "NOT DEFERRABLE"), UNCHECKED);
        assertEquals(3, table("shifted").count());
        database.execute(NOT_DEFERRABLE);
        debezium.stop();
        debezium.unset("value.converter.replace.null.with.default");
        debezium.start();
        requestSnapshot("blocking", "shifted");
        recover(UNCHECKED);

        database.execute("UPDATE papers SET title = 'z'");
        awaitStop(List.of("unchanged value of column body", "blocking snapshot"), UNCHECKED);
        assertEquals(0, table("papers_changes").count());
        requestSnapshot("blocking", "papers");
        recover(UNCHECKED);

        database.execute("UPDATE defaults SET n = NULL");
        awaitStop(List.of("in place of null, in column n", "replace.null.with.default=false"), UNCHECKED);
        debezium.stop();
        debezium.set("value.converter.replace.null.with.default", "false");
        debezium.start();
        requestSnapshot("blocking", "defaults");
        recover(UNCHECKED);
        assertMirrored(List.of("shifted", "papers", "defaults"));
    }

    @Test
    void aTimestampWithNoSchemaNeedsItsUnit() throws Exception {
        database.execute("CREATE TABLE times (id int PRIMARY KEY, at timestamp(3))");
        debezium.setForConverters(".schemas.enable", "false");
        debezium.start();
        database.execute("INSERT INTO times VALUES (1, '2026-05-05 10:00:00.123')");
        String rule = "[[tables]]\ntopics = ['" + qualified("public.times") + "']\nschema = { at = '%s' }";
        configure(rule.formatted("timestamp"));
        awaitStop(List.of("column at", "timestamp(ms)"), UNCHECKED);

        configure(rule.formatted("timestamp(ms)"));
        recover();
        assertEquals(
                "2026-05-05T10:00:00.123000", table("times").exactRows().get(0).get("at"));
    }

    @Test
    void unwrappedEventsAreRefusedAndLeaveNoTable() throws Exception {
        enableSignals();
        database.execute("CREATE TABLE parts (id int PRIMARY KEY); INSERT INTO parts VALUES (1), (2)");
        debezium.set("transforms", "unwrap");
        debezium.set("transforms.unwrap.type", "io.debezium.transforms.ExtractNewRecordState");
        debezium.start();
        awaitStop(List.of("remove the connector's transforms"));
        assertTrue(compare("parts").errors().contains("there is no table"));
        assertTrue(compare("meta_log").errors().contains("there is no table"));

        debezium.stop();
        debezium.unset("transforms");
        debezium.start();
        requestSnapshot("blocking", "parts");
        recover();
        assertMirrored(List.of("parts"));
    }

    @Test
    void aSourceThatCannotBeCheckedIsNotMirrored() throws Exception {
        debezium.start();
        mark();
        Await.until("a topic", () -> broker.admin().listTopics().names().get().contains(qualified("public.marks")));
        archive.configure("");
        Outcome refused = runOnce();
        assertEquals(2, refused.exitCode(), refused::toString);
        assertTrue(refused.errors().contains(UNCHECKED), refused::toString);

        configure("");
        Files.writeString(dir.resolve("database.login"), "reader:hush");
        assertFalse(awaitStop(List.of("password authentication failed", "credentials_file"))
                .contains("hush"));
        Path ca = serveTls();
        configure("tls = true");
        awaitStop(List.of("invalid peer certificate"));
        configure("ca_file = '%s'".formatted(ca));
        debezium.stop();
        awaitStop(List.of("no connector has topic.prefix=" + database.name()));
        assertTrue(compare("marks").errors().contains("there is no table"));

        debezium.start();
        catchUp();
    }

    /** Enables TLS on the PostgreSQL server, and returns the path of its certificate. */
    private Path serveTls() throws Exception {
        TlsIdentity server = TlsIdentity.make(dir, "postgres", "ip:127.0.0.1", "RSA", false);
        String write = "COPY (SELECT regexp_split_to_table('%s', '\\r\\n')) TO PROGRAM 'umask 077; cat >%s'";
        database.execute(
                write.formatted(server.certificate(), "server.crt"),
                write.formatted(server.key(), "server.key"),
                "ALTER SYSTEM SET ssl = on",
                "SELECT pg_reload_conf()");
        return Files.writeString(dir.resolve("postgres.pem"), server.certificate());
    }
}
