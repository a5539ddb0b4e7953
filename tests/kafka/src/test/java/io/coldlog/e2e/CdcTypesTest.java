package io.coldlog.e2e;

import static java.util.stream.Collectors.joining;
import static org.junit.jupiter.api.Assertions.assertAll;
import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Await;
import io.coldlog.harness.Row;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** Tests that PostgreSQL's types keep their meaning in each of Debezium's encodings. */
class CdcTypesTest extends CdcTest {
    private static final String UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";

    /** A column type with a sample value. {@code read} is the expected value, formatted as in {@link Row}. */
    private record Column(String type, String written, String icebergType, String read) {
        Column(String type, String written, String icebergType) {
            this(type, written, icebergType, written);
        }
    }

    /** The types that can be recovered from JSON without schemas, if they are declared in the configuration. */
    private static final List<Column> COMMON = List.of(
            new Column("boolean", "true", "boolean"),
            new Column("smallint", "-2", "int"),
            new Column("int", "2147483647", "int"),
            new Column("bigint", "9007199254740993", "long"),
            new Column("real", "1.5", "float"),
            new Column("double precision", "0.1", "double"),
            new Column("numeric(12, 2)", "-1234.50", "decimal(12, 2)"),
            new Column("numeric(38, 10)", "1234567890123456789012345678.0123456789", "decimal(38, 10)"),
            new Column("numeric", "-3.14159", "string"),
            new Column("date", "2024-02-29", "date"),
            new Column("date", "1500-01-01", "date"),
            new Column("time", "12:34:56.789012", "time"),
            new Column("timestamp", "1969-02-28T12:34:56.789012", "timestamp"),
            new Column("timestamptz", "2024-02-29 12:34:56.789012+02", "timestamptz", "2024-02-29T10:34:56.789012Z"),
            new Column("uuid", UUID, "uuid"),
            new Column("text", "año 倉庫", "string"),
            new Column("jsonb", "{\"a\": [1, 2]}", "string"),
            new Column("mood", "glad", "string"),
            new Column("bytea", "\\x00ff10", "binary"),
            new Column("int[]", "{1,NULL,3}", "list<int>", "[1, null, 3]"));

    private static final List<Column> OTHERS = List.of(
            new Column("real", "NaN", "float"),
            new Column("double precision", "-Infinity", "double"),
            new Column("numeric(50, 2)", "1" + "0".repeat(45) + ".25", "string"),
            new Column("time(3)", "12:34:56.789", "time", "12:34:56.789000"),
            new Column("timestamp(3)", "2024-02-29 12:34:56.789", "timestamp", "2024-02-29T12:34:56.789000"),
            new Column("interval", "1 day 00:00:01.5", "long", "86401500000"),
            new Column("money", "12.34", "decimal(38, 2)"),
            new Column("char(3)", "a", "string", "a  "),
            new Column("json", "{\"a\":1}", "string"),
            new Column("hstore", "a=>1", "string", "{\"a\":\"1\"}"),
            new Column("inet", "10.0.0.1", "string"),
            new Column("bit(1)", "1", "boolean", "true"),
            new Column("bit(10)", "1000000001", "binary", "\\x0102"),
            new Column("text[]", "{a,b}", "list<string>", "[a, b]"),
            new Column("numeric(5, 2)[]", "{1.25}", "list<decimal(5, 2)>", "[1.25]"),
            new Column("date[]", "{2024-02-29}", "list<date>", "[2024-02-29]"),
            new Column("uuid[]", "{" + UUID + "}", "list<uuid>", "[" + UUID + "]"));

    @Test
    void typesSurviveJsonWithSchemas() throws Exception {
        List<Column> columns = all();
        // The Avro test omits this column, since Apicurio always sends a column's default in place of null.
        columns.add(new Column("int DEFAULT 7", "8", "int"));
        check(columns);
        checkExtremeDates();
    }

    @Test
    void typesSurviveAvro() throws Exception {
        try (var registry = new FakeSchemaRegistry(dir.resolve("schemas"))) {
            debezium.setForConverters("", "io.coldlog.debezium.AvroConverter");
            debezium.setForConverters(".folder", registry.folder().toString());
            debezium.set("schema.name.adjustment.mode", "avro");
            check(all(), "--registry", registry.url());
            checkExtremeDates("--registry", registry.url());
        }
    }

    @Test
    void declaredTypesSurviveJsonWithoutSchemas() throws Exception {
        debezium.setForConverters(".schemas.enable", "false");
        debezium.set("decimal.handling.mode", "string");
        String declared = IntStream.range(0, COMMON.size())
                .mapToObj(
                        i -> "c%s = '%s'".formatted(i, COMMON.get(i).icebergType.replace(" ", "")))
                .map(entry -> entry.replace("'timestamp'", "'timestamp(us)'"))
                .collect(joining(", "));
        configure("[[tables]]\ntopics = ['%s']\nschema = { %s }".formatted(qualified("public.typed"), declared));
        check(COMMON);
    }

    /** Checks that dates outside the years 1 to 9999 stay distinct as keys, in the stream and in a snapshot. */
    private void checkExtremeDates(String... flags) throws Exception {
        database.execute("""
                CREATE TABLE dates (day date, at timestamp, ms timestamp(3), zoned timestamptz, PRIMARY KEY (day, at));
                INSERT INTO dates SELECT t::date, t::timestamp, t::timestamp, t::timestamptz FROM unnest(ARRAY[
                  '-infinity', '4000-01-01 BC', '0044-03-15 12:00 BC', '0001-02-29 BC', '0001-01-01', '9999-12-31',
                  '12000-02-29 01:02:03.456', '12001-01-01', '290000-01-01', 'infinity']) t;
                DELETE FROM dates WHERE day = '12001-01-01'""");
        catchUp(flags);
        assertEqualToSource("dates");
        var sql =
                "SELECT day::text AS d, \"at\"::text AS t FROM %s WHERE isinf(zoned) OR year(day) = 12000 ORDER BY day";
        assertEquals(
                List.of("-infinity -infinity", "12000-02-29 12000-02-29 01:02:03.456", "infinity infinity"),
                shared.python().query(catalog, database.name(), sql.formatted(qualified("dates"))).stream()
                        .map(row -> row.get("d") + " " + row.get("t"))
                        .toList());

        requestSnapshot("blocking", "dates");
        Await.until("the snapshot", () -> {
            catchUp(flags);
            return table("dates_changes").count() > 20;
        });
        database.execute("DELETE FROM dates WHERE day = 'infinity'");
        catchUp(flags);
        assertEqualToSource("dates");
    }

    private static List<Column> all() {
        List<Column> all = new ArrayList<>(COMMON);
        all.addAll(OTHERS);
        return all;
    }

    /** Row 1 comes from the snapshot and 2 from the stream. Row 3 has only nulls, and 4 is deleted. */
    private void check(List<Column> columns, String... flags) throws Exception {
        String definitions = IntStream.range(0, columns.size())
                .mapToObj(i -> ", c" + i + " " + columns.get(i).type)
                .collect(joining());
        String values = columns.stream().map(each -> ", '" + each.written + "'").collect(joining());
        database.execute(
                "CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('sad', 'glad')",
                "CREATE TABLE typed (id int PRIMARY KEY" + definitions + ")",
                // This is needed for arrays whose unchanged values Debezium cannot mark.
                "ALTER TABLE typed REPLICA IDENTITY FULL",
                "INSERT INTO typed VALUES (1" + values + "), (4" + values + ")");
        enableSignals();
        debezium.start();
        database.execute(
                "INSERT INTO typed VALUES (2" + values + "), (3" + ", NULL".repeat(columns.size()) + ")",
                "DELETE FROM typed WHERE id = 4");
        catchUp(flags);

        List<Row> rows = table("typed").exactRows().stream()
                .map(Row::sourceColumns)
                .sorted(Comparator.comparing(row -> row.get("id")))
                .toList();
        assertEquals(
                List.of("1", "2", "3"), rows.stream().map(row -> row.get("id")).toList());
        Row types = table("typed").types();
        List<Executable> checks = new ArrayList<>();
        for (int i = 0; i < columns.size(); i++) {
            Column column = columns.get(i);
            String name = "c" + i;
            checks.add(() -> assertEquals(column.icebergType, types.get(name), column::toString));
            checks.add(() -> assertEquals(column.read, rows.get(0).get(name), column::toString));
            checks.add(() -> assertEquals(column.read, rows.get(1).get(name), column::toString));
        }
        checks.add(() -> assertEquals(Map.of("id", "3"), rows.get(2).columns()));
        assertAll(checks);
        assertEqualToSource("typed");
        assertEquals(types.sourceColumns(), table("typed_changes").types().sourceColumns());
    }
}
