package io.coldlog.bench;

import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.stream.Stream;

/** The entry point that scripts/bench runs. It prints the results, and exits with status 1 if a target is missed. */
public final class Bench {
    private static final Path OUT = Path.of("target/bench");
    private static final String LEGEND = """
            Each result is the median of the runs, with their range in parentheses.
            Low-latency MinIO is on loopback. High-latency MinIO is the same server behind a proxy that delays each
            request and limits each connection. The cheap store has the same delay and limit, and takes almost no CPU.
            A cold read starts with every cache empty. A warm result is the median of the passes after the second.
            """;

    private final Options options;
    private final Results results = new Results();

    private Bench(Options options) {
        this.options = options;
    }

    /** Runs the selected parts of the benchmark. The comment at the top of scripts/bench lists the arguments. */
    public static void main(String[] args) throws Exception {
        Bench bench;
        try {
            bench = new Bench(new Options(args));
        } catch (IllegalArgumentException e) {
            System.err.println("bench: " + e.getMessage() + "; see the usage at the top of scripts/bench");
            System.exit(2);
            return;
        }
        boolean targetsMet;
        try {
            Stopwatch.time("The benchmark", bench::run);
        } finally {
            // Report even after a failure, so that the earlier measurements are not lost.
            targetsMet = bench.report();
        }
        System.exit(targetsMet ? 0 : 1);
    }

    private void run() throws Exception {
        BrokerParts.run(options, results);
        if (options.runs(Part.MIRROR) > 0) {
            MirrorPart.run(options.bytes, options.runs(Part.MIRROR), results);
        }
        if (options.runs(Part.CDC) > 0) {
            CdcPart.run(options.rows, options.runs(Part.CDC), results);
        }
        if (options.runs(Part.DELETION) > 0) {
            DeletionPart.run(options.segments, options.runs(Part.DELETION), results);
        }
        for (int run = 0; run < options.runs(Part.BACKUP); run++) {
            BackupPart.run(results);
        }
        for (int run = 0; run < options.runs(Part.RESTORE); run++) {
            RestorePart.run(options.bytes, results);
        }
        if (options.runs(Part.SCALE) > 0) {
            scale();
        }
    }

    private void scale() throws Exception {
        try (BenchEnvironment environment = new BenchEnvironment()) {
            List<Backlog> large = List.of(new Backlog("large", 1, ReplayPart.SCALE * options.bytes));
            Minio.empty();
            environment.produce(large);
            Contestant coldlog = new Contestant(environment, new ColdlogBackend(environment, ""), Role.COLDLOG);
            new UploadPart(results).run(coldlog, large, large, ReplayPart.SCALED);
            new ReplayPart(results, options.passes).highLatency(coldlog, large, ReplayPart.SCALED);
        }
    }

    /** Prints the results, writes them and the chart to {@link #OUT}, and returns true if no target was missed. */
    private boolean report() throws Exception {
        Targets targets = new Targets(results, options.contestants);
        List<String> names = List.copyOf(options.contestants.keySet());
        String report = LEGEND + "\n" + results.table(names) + "\n" + targets
                + "\nA target is listed only if both coldlog and what it is compared with were measured.\n";
        System.out.writeBytes(report.getBytes(StandardCharsets.UTF_8));
        System.out.flush();
        Files.writeString(Files.createDirectories(OUT).resolve("results.md"), report);
        List<String> charted = Stream.of(
                        ReplayRows.BROKER.warm(),
                        ReplayRows.BROKER.cold(),
                        ReplayPart.COLD_HIGH_LATENCY,
                        UploadPart.RATE)
                .flatMap(prefix -> results.measurements(prefix).stream())
                .filter(measurement -> !measurement.endsWith(ReplayPart.SCALED))
                .toList();
        Files.writeString(OUT.resolve("chart.svg"), Chart.of(results, charted, names));
        return !targets.isAnyMissed();
    }
}
