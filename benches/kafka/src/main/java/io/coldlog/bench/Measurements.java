package io.coldlog.bench;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Locale;

/** The values of one measurement, one from each run. */
final class Measurements {
    private final List<Double> sorted = new ArrayList<>();

    Measurements add(double value) {
        sorted.add(value);
        Collections.sort(sorted);
        return this;
    }

    double min() {
        return sorted.get(0);
    }

    double max() {
        return sorted.get(sorted.size() - 1);
    }

    double median() {
        return (sorted.get((sorted.size() - 1) / 2) + sorted.get(sorted.size() / 2)) / 2;
    }

    static String format(double value) {
        return String.format(Locale.ROOT, value >= 20 ? "%.0f" : value >= 5 ? "%.1f" : "%.2f", value);
    }

    @Override
    public String toString() {
        boolean hasSpread = !format(min()).equals(format(max()));
        return format(median()) + (hasSpread ? " (" + format(min()) + "–" + format(max()) + ")" : "");
    }
}
