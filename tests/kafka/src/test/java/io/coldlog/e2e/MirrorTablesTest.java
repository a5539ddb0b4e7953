package io.coldlog.e2e;

import static io.coldlog.harness.PyIceberg.ALL_ROWS;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Entry;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.ByteArrayOutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.LocalDate;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.Predicate;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.EnumSource;

/** Tests the tables that the mirror builds from tiered topics, by reading them with PyIceberg. */
class MirrorTablesTest extends MirrorTest {
    @ParameterizedTest
    @CsvSource({
        "SQLITE, RAW, /entrepôt 倉庫/",
        "SQLITE, JSON, /entrepôt 倉庫/",
        "REST, RAW, /almacén/",
        "REST, JSON, /almacén/"
    })
    void aTableHasExactlyTheCommittedRecords(CatalogKind kind, RowFormat format, String directory) throws Exception {
        Table table = mirrorOrders(kind, format);
        RowFormat.assertSame(format.of(shared.orders()), table.rows());
        table.files(ALL_ROWS).forEach(file -> assertTrue(file.contains(directory), file));
    }

    @Test
    void aFilterSkipsFilesAndMissesNoRow() throws Exception {
        Table table = mirrorOrders(CatalogKind.SQLITE, RowFormat.JSON);
        List<JsonObject> all = RowFormat.JSON.of(shared.orders());
        // The lowest and highest ids are a file's column bounds, which Iceberg truncates.
        List<String> ids = all.stream()
                .filter(row -> row.has("id"))
                .map(row -> row.get("id").getAsString())
                .sorted()
                .toList();
        for (String id : List.of(ids.get(0), ids.get(ids.size() - 1))) {
            assertPrunes(
                    table,
                    "id = '" + id + "'",
                    row -> row.has("id") && id.equals(row.get("id").getAsString()));
        }
        LocalDate day = dayOf(all.get(all.size() - 1)).minusDays(1);
        String within = "kafka_timestamp >= '%sT00:00:00+00:00' and kafka_timestamp < '%sT00:00:00+00:00'";
        assertPrunes(
                table, within.formatted(day, day.plusDays(1)), row -> dayOf(row).equals(day));

        Predicate<JsonObject> isInTokyo = row -> row.has("address")
                && row.getAsJsonObject("address").get("city").getAsString().equals("東京");
        RowFormat.assertSame(all.stream().filter(isInTokyo).toList(), table.rows("address.city = '東京'", "*"));
    }

    private void assertPrunes(Table table, String where, Predicate<JsonObject> wanted) throws Exception {
        RowFormat.assertSame(
                RowFormat.JSON.of(shared.orders()).stream().filter(wanted).toList(), table.rows(where, "*"));
        assertTrue(table.files(where).size() < table.files(ALL_ROWS).size(), where + " skips no file");
    }

    private static LocalDate dayOf(JsonObject row) {
        return LocalDate.parse(row.get("kafka_timestamp").getAsString().split("T")[0]);
    }

    @Test
    void newFieldsBecomeColumnsWithinARunAndBetweenRuns() throws Exception {
        Topic topic = newTopic();
        OrderGenerator withCoupon = OrderGenerator.ofYesterday().with("\"coupon\":\"SPRING\"");
        produce(topic, 300);
        produce(topic, withCoupon, 300);
        tierAndMirror(topic, RowFormat.JSON, expected);
        produce(topic, withCoupon.with("\"gift\":{\"wrapped\":true,\"tags\":[\"red\",\"large\"]}"), 300);
        produce(topic, 300);
        tierAndMirror(topic, RowFormat.JSON, expected);
    }

    /** Covers the case reported in Aiven's tiered-storage-for-apache-kafka#762. */
    @Test
    void theTableAndTheBrokerBothGiveEveryRecordOfMixedBatches() throws Exception {
        Topic topic = newTopic();
        List<Entry> written = new ArrayList<>();
        var segments = new ByteArrayOutputStream();
        try (var workload = new Workload(topic, Map.of())) {
            for (List<Integer> sizes : List.of(List.of(1, 500, 7, 1, 90, 399, 2), List.of(3, 1, 45, 1))) {
                for (int size : sizes) {
                    written.addAll(workload.send(size));
                }
                for (Path log : Dirs.files(topic.dir())) {
                    segments.writeBytes(log.toString().endsWith(".log") ? Files.readAllBytes(log) : new byte[0]);
                }
                tierAndMirror(topic, RowFormat.RAW, RowFormat.RAW.of(topic, written));
                Replay.assertAllRecords(topic, written);
            }
        }
        assertEquals(1_050, written.size());
        assertArrayEquals(segments.toByteArray(), archive.run("cat", topic.name(), "--format", "raw"));
    }

    private void tierAndMirror(Topic topic, RowFormat format, List<JsonObject> rows) throws Exception {
        Topic.offloadExistingRecords(List.of(topic));
        for (CatalogKind kind : CatalogKind.values()) {
            start(catalog(kind), topic.name(), "--format=" + format, "--once").awaitExit(0);
            RowFormat.assertSame(rows, table(kind, topic).rows());
        }
    }

    /** Covers the case reported in apache/iceberg-rust#2148. */
    @ParameterizedTest
    @EnumSource
    void compactionAndExpiryByAnotherEngineChangeNothing(CatalogKind kind) throws Exception {
        Topic topic = newTopic();
        Table table = table(kind, topic);
        produce(topic, 200);
        catchUp(table.catalog(), topic);
        for (int round = 0; round < 3; round++) {
            assertTrue(table.compact() > 0, "no manifest holds only deletions");
            if (round > 0) {
                table.expire();
                assertEquals(List.of("overwrite"), table.operations(), "a snapshot of the mirror's is left");
            }
            produce(topic, 200);
            catchUp(table.catalog(), topic);
            RowFormat.assertSame(expected, table.rows());
        }
    }
}
