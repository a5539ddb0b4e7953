package io.coldlog.harness;

import static java.util.stream.Collectors.joining;

import com.google.gson.JsonElement;
import java.time.OffsetDateTime;
import java.util.List;
import java.util.SortedMap;
import java.util.TreeMap;
import java.util.regex.Pattern;

/** A table row's non-null columns, as text that is the same whether PostgreSQL, PyIceberg, DuckDB or Spark read it. */
public record Row(SortedMap<String, String> columns) {
    private static final Pattern INSTANT = Pattern.compile("\\d{4}-\\d\\d-\\d\\dT[\\d:.]+(Z|[+-]\\d\\d:\\d\\d)");

    public static Row of(JsonElement object) {
        SortedMap<String, String> columns = new TreeMap<>();
        object.getAsJsonObject().asMap().forEach((name, value) -> {
            if (!value.isJsonNull()) {
                columns.put(name, text(value));
            }
        });
        return new Row(columns);
    }

    public static List<Row> all(JsonElement array) {
        return array.getAsJsonArray().asList().stream().map(Row::of).toList();
    }

    private static String text(JsonElement value) {
        if (value.isJsonArray()) {
            return value.getAsJsonArray().asList().stream().map(Row::text).collect(joining(", ", "[", "]"));
        }
        if (!value.isJsonPrimitive()) {
            return value.isJsonNull() ? "null" : of(value).toString();
        }
        String text = value.getAsString();
        return INSTANT.matcher(text).matches()
                ? OffsetDateTime.parse(text).toInstant().toString()
                : text;
    }

    public String get(String column) {
        return columns.get(column);
    }

    public long number(String column) {
        return Long.parseLong(get(column));
    }

    /** Returns the row without the {@code cdc_} columns that the mirror adds. */
    public Row sourceColumns() {
        SortedMap<String, String> source = new TreeMap<>(columns);
        source.keySet().removeIf(name -> name.startsWith("cdc_"));
        return new Row(source);
    }

    @Override
    public String toString() {
        return columns.toString();
    }
}
