package io.coldlog.e2e;

import static io.coldlog.harness.PyIceberg.EVERY_ROW;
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

/** Spark reads and changes the mirror's tables. {@code make test-spark} runs it. */
class MirrorInSpark extends MirrorTest {
    private static final String SELECT = "SELECT * FROM %s";
    /** As many small files as the mirror waits for before it merges them. */
    private static final int RIPE = 5;

    @ParameterizedTest
    @CsvSource({"SQLITE, RAW", "SQLITE, JSON", "REST, RAW", "REST, JSON"})
    void aTableHasExactlyTheCommittedRecords(Kind kind, Rows format) throws Exception {
        Rows.assertSame(format.of(shared.orders()), spark(mirrorOrders(kind, format), SELECT));
    }

    @ParameterizedTest
    @EnumSource
    void itsCompactionAndExpiryChangeNothing(Kind kind) throws Exception {
        Topic topic = newTopic();
        Table table = table(kind, topic);
        append(table, topic, 2);
        for (int round = 0; round < 3; round++) {
            List<JsonObject> rows = spark(
                    table,
                    "CALL system.rewrite_data_files(table => '%s', options => map('rewrite-all', 'true'))",
                    "CALL system.expire_snapshots(table => '%s', older_than => TIMESTAMP '2999-01-01', retain_last => 1)",
                    SELECT);
            Rows.assertSame(expected, rows);
            assertEquals(List.of("replace"), table.operations());
            append(table, topic, 2);
        }
        Rows.assertSame(expected, spark(table, SELECT));
    }

    @Test
    void rowsThatItDeletedStayDeletedThroughCompactionAndOrphanRemoval() throws Exception {
        Topic topic = newTopic();
        Table table = table(Kind.SQLITE, topic);
        append(table, topic, 2);
        List<JsonObject> deleteFiles = spark(
                table,
                "ALTER TABLE %s SET TBLPROPERTIES ('write.delete.mode' = 'merge-on-read')",
                "DELETE FROM %s WHERE kafka_offset %% 3 = 0",
                "SELECT file_path FROM %s.delete_files");
        assertFalse(deleteFiles.isEmpty());
        expected.removeIf(row -> row.get("kafka_offset").getAsLong() % 3 == 0);

        append(table, topic, RIPE);
        assertTrue(table.operations().contains("replace"), "the mirror has merged nothing");
        Rows.assertSame(expected, table.rows());

        Path someFile = path(table.files(EVERY_ROW).get(0));
        Path orphan = Files.copy(someFile, someFile.resolveSibling("orphan.parquet"));
        for (Path file : Dirs.files(warehouse())) {
            Files.setLastModifiedTime(file, FileTime.from(Instant.now().minus(Duration.ofDays(2))));
        }
        archive.run(table.catalog().command("orphans", table.name(), "--apply").toArray(String[]::new));
        assertFalse(Files.exists(orphan));
        deleteFiles.forEach(
                row -> assertTrue(Files.exists(path(row.get("file_path").getAsString())), row::toString));
        Rows.assertSame(expected, spark(table, SELECT));
    }

    private void append(Table table, Topic topic, int times) throws Exception {
        for (int i = 0; i < times; i++) {
            produce(topic, 200);
            catchUp(table.catalog(), topic);
        }
    }

    /** Nothing in Iceberg's locations is escaped. */
    private static Path path(String location) {
        return Path.of(location.replaceFirst("^file:", ""));
    }

    /** Each statement is a format for the table's name. */
    private List<JsonObject> spark(Table table, String... statements) throws Exception {
        String name = "`" + table.name().replace(".", "`.`") + "`";
        String[] named = Stream.of(statements).map(each -> each.formatted(name)).toArray(String[]::new);
        return new Programs(dir).spark(table.catalog().inSpark(named));
    }
}
