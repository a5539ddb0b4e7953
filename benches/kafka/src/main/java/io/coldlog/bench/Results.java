package io.coldlog.bench;

import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Collects the measurements of each backend, and formats them as a table. */
final class Results {
    static final String LOCAL = "local-disk";
    static final String RCLONE = "rclone";

    private final Map<String, Map<String, Measurements>> rows = new LinkedHashMap<>();

    void add(String measurement, String backend, double value) {
        System.err.printf("%s: %s %s%n", measurement, backend, Measurements.format(value));
        rows.computeIfAbsent(measurement, key -> new LinkedHashMap<>())
                .computeIfAbsent(backend, key -> new Measurements())
                .add(value);
    }

    /** Returns the names of the measurements that start with {@code prefix}, in the order they were first taken. */
    List<String> measurements(String prefix) {
        return rows.keySet().stream().filter(name -> name.startsWith(prefix)).toList();
    }

    Map<String, Measurements> row(String measurement) {
        return rows.getOrDefault(measurement, Map.of());
    }

    /** Returns a Markdown table with a column for each of {@code backends}, and one for any other baseline. */
    String table(List<String> backends) {
        StringBuilder table = new StringBuilder("| Measurement | " + String.join(" | ", backends) + " | Baseline |\n");
        table.append("|---|").append("--:|".repeat(backends.size() + 1)).append('\n');
        for (String measurement : rows.keySet().stream().sorted().toList()) {
            Map<String, Measurements> row = row(measurement);
            table.append("| ").append(measurement).append(" |");
            backends.forEach(name -> table.append(row.containsKey(name) ? " " + row.get(name) + " |" : " |"));
            Set<String> others = new LinkedHashSet<>(row.keySet());
            backends.forEach(others::remove);
            others.forEach(name -> table.append(' ').append(name).append(": ").append(row.get(name)));
            table.append(" |\n");
        }
        return table.toString();
    }
}
