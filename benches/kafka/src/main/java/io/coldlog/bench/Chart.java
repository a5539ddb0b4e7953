package io.coldlog.bench;

import java.util.List;
import java.util.Locale;

/** Draws throughput results as an SVG bar chart. Each bar is a median, with a line for the range of the runs. */
final class Chart {
    private static final List<String> COLOURS =
            List.of("#1f6feb", "#9aa4b1", "#57606a", "#c9a227", "#8250df", "#2da44e");
    private static final int WIDTH = 760;
    private static final int LEFT = 170;
    private static final int RIGHT = 110;
    private static final int LINE = 18;

    private Chart() {}

    static String of(Results results, List<String> measurements, List<String> backends) {
        double largest = measurements.stream()
                .flatMap(measurement -> backends.stream().map(results.row(measurement)::get))
                .mapToDouble(samples -> samples == null ? 0 : samples.max())
                .max()
                .orElse(1);
        double scale = (WIDTH - LEFT - RIGHT) / largest;
        StringBuilder body = new StringBuilder();
        int y = 4;
        for (String measurement : measurements) {
            y += LINE + 6;
            body.append(element("<text x='12' y='%d' font-weight='bold'>%s</text>", y - 5, escape(measurement)));
            for (String name : backends) {
                Measurements samples = results.row(measurement).get(name);
                if (samples == null) {
                    continue;
                }
                String colour = COLOURS.get(backends.indexOf(name) % COLOURS.size());
                double low = LEFT + samples.min() * scale;
                double high = LEFT + samples.max() * scale;
                body.append(element("<text x='%d' y='%d' text-anchor='end'>%s</text>", LEFT - 8, y + 12, escape(name)))
                        .append(element(
                                "<rect x='%d' y='%d' width='%.0f' height='14' fill='%s'/>",
                                LEFT, y + 1, samples.median() * scale, colour))
                        .append(element("<path d='M%.0f %dH%.0f' stroke='#000'/>", low, y + 8, high))
                        .append(element("<text x='%.0f' y='%d'>%.0f</text>", high + 6, y + 12, samples.median()));
                y += LINE;
            }
        }
        return element(
                "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-family='sans-serif' font-size='12'>"
                        + "%n<rect width='100%%' height='100%%' fill='#fff'/>%n%s</svg>",
                WIDTH, y + 10, body);
    }

    private static String element(String template, Object... values) {
        return String.format(Locale.ROOT, template + "%n", values);
    }

    private static String escape(String plain) {
        return plain.replace("&", "&amp;").replace("<", "&lt;");
    }
}
