package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Topic;
import java.time.Instant;
import java.time.format.DateTimeFormatter;
import java.time.format.DateTimeFormatterBuilder;
import java.util.Base64;
import java.util.Comparator;
import java.util.List;
import java.util.Locale;

/** The mirror's table formats. Each builds the rows expected for given records, as Spark prints them, without nulls. */
enum RowFormat {
    RAW,
    JSON;

    private static final DateTimeFormatter TIME =
            new DateTimeFormatterBuilder().appendInstant(3).toFormatter();
    private static final Comparator<JsonObject> IN_LOG_ORDER = Comparator.<JsonObject>comparingInt(
                    row -> row.get("kafka_partition").getAsInt())
            .thenComparingLong(row -> row.get("kafka_offset").getAsLong());

    /** Returns the name that {@code --format} takes. */
    @Override
    public String toString() {
        return name().toLowerCase(Locale.ROOT);
    }

    List<JsonObject> of(ExpectedTopic expected) {
        return expected.partitions().stream()
                .flatMap(partition -> of(partition.topic(), partition.records()).stream())
                .toList();
    }

    List<JsonObject> of(Topic topic, List<Entry> records) {
        return records.stream().map(entry -> row(topic, entry)).toList();
    }

    private JsonObject row(Topic topic, Entry entry) {
        JsonObject row = new JsonObject();
        if (this == RAW) {
            addBytes(row, "kafka_value", entry.valueBytes());
        } else if (entry.value() != null) {
            row = JsonParser.parseString(new String(entry.valueBytes(), UTF_8)).getAsJsonObject();
        }
        if (this != RAW) {
            row.addProperty("kafka_tombstone", entry.value() == null);
        }
        row.addProperty("kafka_topic", topic.name());
        row.addProperty("kafka_partition", topic.number());
        row.addProperty("kafka_offset", entry.offset());
        row.addProperty("kafka_timestamp", TIME.format(Instant.ofEpochMilli(entry.timestamp())));
        addBytes(row, "kafka_key", entry.keyBytes());
        JsonArray headers = new JsonArray();
        for (var header : entry.headers()) {
            JsonObject pair = new JsonObject();
            pair.addProperty("key", header.key());
            addBytes(pair, "value", header.value());
            headers.add(pair);
        }
        row.add("kafka_headers", headers);
        return row;
    }

    private static void addBytes(JsonObject object, String name, byte[] bytes) {
        if (bytes != null) {
            object.addProperty(name, Base64.getEncoder().encodeToString(bytes));
        }
    }

    /** Asserts that the rows are equal in any order. Reports the first difference instead of two huge lists. */
    static void assertSame(List<JsonObject> expected, List<JsonObject> actual) {
        assertFalse(expected.isEmpty(), "no rows to compare");
        List<JsonObject> wanted = expected.stream().sorted(IN_LOG_ORDER).toList();
        List<JsonObject> got = actual.stream().sorted(IN_LOG_ORDER).toList();
        for (int i = 0; i < Math.min(wanted.size(), got.size()); i++) {
            assertEquals(wanted.get(i), got.get(i));
        }
        assertEquals(wanted.size(), got.size(), "rows");
    }
}
