package io.coldlog.e2e;

import static io.coldlog.harness.PyIceberg.ALL_ROWS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.Topic;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.EnumSource;

/** Tests that Spark can read and change the mirror's tables. {@code make test-spark} runs it. */
class MirrorInSpark extends MirrorTest {
    private static final String SELECT = "SELECT * FROM %s";
    /** The number of small files at which the mirror compacts them. */
    private static final int FILES_TO_COMPACT = 5;

    @ParameterizedTest
    @CsvSource({"SQLITE, RAW", "SQLITE, JSON", "REST, RAW", "REST, JSON"})
    void aTableHasExactlyTheCommittedRecords(CatalogKind kind, RowFormat format) throws Exception {
        RowFormat.assertSame(format.of(shared.orders()), spark(mirrorOrders(kind, format), SELECT));
    }

    @ParameterizedTest
    @EnumSource
    void sparksCompactionAndExpiryChangeNothing(CatalogKind kind) throws Exception {
        Topic topic = newTopic();
        Table table = table(kind, topic);
        append(table, topic, 2);
        for (int round = 0; round < 3; round++) {
            List<JsonObject> rows = spark(
                    table,
                    "CALL system.rewrite_data_files(table => '%s', options => map('rewrite-all', 'true'))",
                    "CALL system.expire_snapshots(table => '%s', older_than => TIMESTAMP '2999-01-01', retain_last => 1)",
                    SELECT);
            RowFormat.assertSame(expected, rows);
            assertEquals(List.of("replace"), table.operations());
            append(table, topic, 2);
        }
        RowFormat.assertSame(expected, spark(table, SELECT));
    }

    @Test
    void rowsDeletedBySparkStayDeletedThroughCompactionAndOrphanRemoval() throws Exception {
        Topic topic = newTopic();
        Table table = table(CatalogKind.SQLITE, topic);
        append(table, topic, 2);
        List<JsonObject> deleteFiles = spark(
                table,
                "ALTER TABLE %s SET TBLPROPERTIES ('write.delete.mode' = 'merge-on-read')",
                "DELETE FROM %s WHERE kafka_offset %% 3 = 0",
                "SELECT file_path FROM %s.delete_files");
        assertFalse(deleteFiles.isEmpty());
        expected.removeIf(row -> row.get("kafka_offset").getAsLong() % 3 == 0);

        append(table, topic, FILES_TO_COMPACT);
        assertTrue(table.operations().contains("replace"), "the mirror has merged nothing");
        RowFormat.assertSame(expected, table.rows());

        Path someFile = path(table.files(ALL_ROWS).get(0));
        Path orphan = Files.copy(someFile, someFile.resolveSibling("orphan.parquet"));
        for (Path file : Dirs.files(warehouse())) {
            Files.setLastModifiedTime(file, FileTime.from(Instant.now().minus(Duration.ofDays(2))));
        }
        archive.run(table.catalog().command("orphans", table.name(), "--apply").toArray(String[]::new));
        assertFalse(Files.exists(orphan));
        deleteFiles.forEach(
                row -> assertTrue(Files.exists(path(row.get("file_path").getAsString())), row::toString));
        RowFormat.assertSame(expected, spark(table, SELECT));
    }

    private void append(Table table, Topic topic, int times) throws Exception {
        for (int i = 0; i < times; i++) {
            produce(topic, 200);
            catchUp(table.catalog(), topic);
        }
    }

    /** Converts an Iceberg location to a path. Locations are not URL-escaped. */
    private static Path path(String location) {
        return Path.of(location.replaceFirst("^file:", ""));
    }

    /** Runs statements in Spark. Each is a format string that takes the table's name. */
    private List<JsonObject> spark(Table table, String... statements) throws Exception {
        String name = "`" + table.name().replace(".", "`.`") + "`";
        String[] named = Stream.of(statements).map(each -> each.formatted(name)).toArray(String[]::new);
        return new ExternalClients(dir).spark(table.catalog().inSpark(named));
    }
}
