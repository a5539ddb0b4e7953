package io.coldlog.bench;

import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** The samples of each measure and contestant. */
final class Results {
    static final String LOCAL = "local disk";
    static final String RCLONE = "rclone";

    private final Map<String, Map<String, Samples>> rows = new LinkedHashMap<>();

    void add(String measure, String contestant, double value) {
        System.err.printf("%s: %s %s%n", measure, contestant, Samples.format(value));
        rows.computeIfAbsent(measure, key -> new LinkedHashMap<>())
                .computeIfAbsent(contestant, key -> new Samples())
                .add(value);
    }

    /** The measures that begin so, in the order in which they were first taken. */
    List<String> measures(String prefix) {
        return rows.keySet().stream().filter(name -> name.startsWith(prefix)).toList();
    }

    Map<String, Samples> row(String measure) {
        return rows.getOrDefault(measure, Map.of());
    }

    /** As Markdown, with a column for each of {@code contestants} and one for whatever else a row has. */
    String table(List<String> contestants) {
        StringBuilder table = new StringBuilder("| Measure | " + String.join(" | ", contestants) + " | Limit |\n");
        table.append("|---|").append("--:|".repeat(contestants.size() + 1)).append('\n');
        for (String measure : rows.keySet().stream().sorted().toList()) {
            Map<String, Samples> row = row(measure);
            table.append("| ").append(measure).append(" |");
            contestants.forEach(name -> table.append(row.containsKey(name) ? " " + row.get(name) + " |" : " |"));
            Set<String> others = new LinkedHashSet<>(row.keySet());
            contestants.forEach(others::remove);
            others.forEach(name -> table.append(' ').append(name).append(' ').append(row.get(name)));
            table.append(" |\n");
        }
        return table.toString();
    }
}
