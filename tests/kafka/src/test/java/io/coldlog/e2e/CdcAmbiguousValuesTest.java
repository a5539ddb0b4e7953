package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests the mirror on values that Debezium sends in an ambiguous form. */
class CdcAmbiguousValuesTest extends CdcTest {
    private static final String NESTED = " has an array of arrays";

    @Test
    void nestedArraysStopTheMirrorButSimilarFlatArraysDoNot() throws Exception {
        enableSignals();
        database.execute("""
                CREATE TABLE grids (id int PRIMARY KEY, words text[], counts int[], ids uuid[], days date[], note text);
                ALTER TABLE grids REPLICA IDENTITY FULL;
                INSERT INTO grids VALUES (1, '{{a,b},{c,d}}'), (2, '{[Ljava.lang.String;@37c3a16f}');
                INSERT INTO grids (id, counts) VALUES (3, '{NULL,NULL}');
                CREATE TABLE sums (day date PRIMARY KEY, amounts numeric(5, 2)[]);
                ALTER TABLE sums REPLICA IDENTITY FULL;
                INSERT INTO sums VALUES ('2026-01-01', '{NULL}')""");
        debezium.start();
        awaitStop(List.of("column words" + NESTED));
        assertEquals(0, table("grids_changes").count());
        database.execute("UPDATE grids SET words = '{a,b,c,d}' WHERE id = 1");
        requestSnapshot("blocking", "grids");
        recover();
        assertEqualToSource("grids", "sums");

        database.execute("INSERT INTO grids (id, counts) VALUES (4, '{{1,2},{3,4}}')");
        awaitStop(List.of("column counts" + NESTED, "jsonb"));
        database.execute("ALTER TABLE grids ALTER counts TYPE jsonb USING to_jsonb(counts)");
        applySuggestedFixes(awaitStop(List.of("column counts was added or altered")));
        recover();

        database.execute("INSERT INTO grids (id, ids) VALUES (5, ARRAY[[gen_random_uuid()]])");
        awaitStop(List.of("column ids" + NESTED, "drop = [\"ids\"]"));
        configure("[[tables]]\ntopics = ['%s']\ndrop = ['ids']".formatted(qualified("public.grids")));
        // The mirror cannot look up a single row by this table's key.
        database.execute("INSERT INTO sums VALUES ('2026-01-02', '{{1.5}}')");
        awaitStop(List.of("column amounts" + NESTED));
        database.execute("UPDATE sums SET amounts = '{1.5}'");
        requestSnapshot("blocking", "sums");
        recover();
        assertEqualToSource("grids", "sums");

        database.execute("INSERT INTO grids (id, days) VALUES (6, '{{2026-01-01}}')");
        awaitStop(List.of("has failed", "add public.grids.days to column.exclude.list"));
        debezium.stop();
        debezium.set("column.exclude.list", "public.grids.days");
        debezium.start();
        recover();
        assertEqualToSource("grids");
    }

    @Test
    void aTimeInMillisecondsWithNoSchemaStopsTheMirror() throws Exception {
        enableSignals();
        database.execute("""
                CREATE TABLE hours (id int PRIMARY KEY, opens time(3), day date, at timestamp, zoned timestamptz);
                INSERT INTO hours VALUES (1, '10:00:00.123'), (2, '23:59');
                INSERT INTO hours VALUES (3, NULL, '12000-01-01', '12000-01-01', '12000-01-01'),
                  (4, NULL, '0044-03-15 BC', '0044-03-15 BC', '0044-03-15 BC'),
                  (5, NULL, 'infinity', 'infinity', 'infinity'), (6, NULL, '-infinity', '-infinity', '-infinity')""");
        debezium.setForConverters(".schemas.enable", "false");
        configure("""
                [[tables]]
                topics = ['%s']
                schema = { opens = 'time', day = 'date', at = 'timestamp(us)', zoned = 'timestamptz' }
                """.formatted(qualified("public.hours")));
        debezium.start();
        applySuggestedFixes(awaitStop(List.of("column opens of public.hours comes as a count of milliseconds")));
        applySuggestedFixes(awaitStop(List.of("public.hours may differ")));
        database.execute("INSERT INTO hours SELECT id + 10, opens, day, at, zoned FROM hours");
        recover();
        // Python cannot hold the extreme dates, so only compare reads those.
        String sql = "SELECT DISTINCT opens::text AS opens FROM %s WHERE opens IS NOT NULL ORDER BY 1";
        var rows = shared.python().query(catalog, database.name(), sql.formatted(qualified("hours")));
        assertEquals(
                List.of("10:00:00.123", "23:59:00"),
                rows.stream().map(row -> row.get("opens")).toList());
        assertEqualToSource("hours");
    }

    @Test
    void timestampsInNanosecondsStopTheMirror() throws Exception {
        enableSignals();
        database.execute("CREATE TABLE terms (ends timestamp PRIMARY KEY); INSERT INTO terms VALUES ('2026-01-01')");
        debezium.set("time.precision.mode", "nanoseconds");
        debezium.start();
        applySuggestedFixes(awaitStop(List.of("column ends of public.terms is sent in nanoseconds")));
        database.execute("INSERT INTO terms VALUES ('3000-01-01')");
        applySuggestedFixes(awaitStop(List.of("public.terms may differ")));
        recover();
        assertEqualToSource("terms");
    }
}
