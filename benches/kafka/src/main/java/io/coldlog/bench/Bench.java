package io.coldlog.bench;

import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.stream.Stream;

/** The entry point that scripts/bench runs. It prints the results, and exits with status 1 if a target is missed. */
public final class Bench {
    private static final List<String> PARTS =
            List.of("replay", "seeks", "commands", "producer", "endpoint", "mirror", "cdc", "deletion", "scale");
    private static final Path OUT = Path.of("target/bench");
    private static final String LEGEND = """
            Each result is the median of the runs, with their range in parentheses.
            The low-latency store is MinIO on loopback. The high-latency store is the same MinIO behind a proxy
            that delays each request and limits each connection. A cold read starts with every cache empty.
            """;

    private final List<String> parts = new ArrayList<>();
    private final List<List<Path>> peerFiles = new ArrayList<>();
    private final List<String> names = new ArrayList<>(List.of(ColdlogBackend.NAME));
    private final Results results = new Results();
    private long bytes = 2048 * Backlog.MIB;
    private int rows = 1_000_000;
    private int segments = 1000;
    private int runs = 3;

    private Bench(String[] args) {
        for (var rest = new ArrayDeque<>(List.of(args)); !rest.isEmpty(); ) {
            String arg = rest.remove();
            if (arg.equals("--peer") && rest.size() >= 2) {
                peerFiles.add(List.of(Path.of(rest.remove()), Path.of(rest.remove())));
            } else if (arg.equals("--runs") && !rest.isEmpty()) {
                runs = Integer.parseUnsignedInt(rest.remove());
            } else if (arg.equals("--mib") && !rest.isEmpty()) {
                bytes = Integer.parseUnsignedInt(rest.remove()) * Backlog.MIB;
            } else if (arg.equals("--rows") && !rest.isEmpty()) {
                rows = Integer.parseUnsignedInt(rest.remove());
            } else if (arg.equals("--segments") && !rest.isEmpty()) {
                segments = Integer.parseUnsignedInt(rest.remove());
            } else if (PARTS.contains(arg)) {
                parts.add(arg);
            } else {
                throw new IllegalArgumentException(
                        "invalid argument '" + arg + "'; see the usage at the top of scripts/bench");
            }
        }
        if (runs < 1 || bytes < 256 * Backlog.MIB || rows < CdcApplyTime.UPDATES || segments < 1) {
            throw new IllegalArgumentException(
                    "the benchmark needs at least 1 run, 256 MiB, 10,000 rows and 1 segment");
        }
    }

    /** Runs the selected parts of the benchmark. The comment at the top of scripts/bench lists the arguments. */
    public static void main(String[] args) throws Exception {
        Bench bench;
        try {
            bench = new Bench(args);
        } catch (IllegalArgumentException e) {
            System.err.println("bench: " + e.getMessage());
            System.exit(2);
            return;
        }
        boolean targetsMet;
        try {
            bench.runBrokerParts();
            bench.mirror();
            bench.cdc();
            bench.deletion();
            bench.scale();
        } finally {
            // Report even after a failure, so that the earlier measurements are not lost.
            targetsMet = bench.report();
        }
        System.exit(targetsMet ? 0 : 1);
    }

    private boolean isSelected(String part) {
        return parts.isEmpty() || parts.contains(part);
    }

    /** Runs the parts that share one broker, and rotates the order of the backends between runs. */
    private void runBrokerParts() throws Exception {
        if (!parts.isEmpty() && List.of("mirror", "cdc", "deletion", "scale").containsAll(parts)) {
            return;
        }
        Backlog onePartition = new Backlog("one", 1, bytes);
        Backlog eightPartitions = new Backlog("eight", 8, bytes);
        // This backlog is larger than the sidecar's memory cache.
        Backlog shared = new Backlog("shared", 1, 320 * Backlog.MIB);
        try (BenchEnvironment environment = new BenchEnvironment()) {
            List<Backend> backends = new ArrayList<>(List.of(new ColdlogBackend(environment, "")));
            for (List<Path> files : peerFiles) {
                PeerBackend peer = new PeerBackend(environment, files.get(0), files.get(1));
                backends.add(peer);
                names.add(peer.name());
            }
            environment.produce(
                    isSelected("seeks")
                            ? List.of(onePartition, eightPartitions, shared)
                            : List.of(onePartition, eightPartitions));
            ReplayPart replay = new ReplayPart(environment, results);
            for (int run = 0; run < runs; run++) {
                for (Backend backend : backends) {
                    if (isSelected("replay") || isSelected("seeks")) {
                        replay.highLatency(backend, List.of(onePartition, eightPartitions), "");
                    }
                    if (isSelected("replay")) {
                        replay.lowLatency(backend, List.of(onePartition, eightPartitions));
                    }
                    if (isSelected("seeks")) {
                        new SeeksPart(environment, results).run(backend, onePartition, eightPartitions, shared);
                    }
                }
                if (isSelected("replay")) {
                    replay.local(List.of(onePartition, eightPartitions));
                }
                if (isSelected("commands")) {
                    new CommandsPart(environment, results).run(onePartition, run);
                }
                if (isSelected("producer")) {
                    new ProducerPart(environment, results).run(onePartition);
                }
                Collections.rotate(backends, -1);
            }
            if (isSelected("endpoint")) {
                new EndpointPart(environment, results).run(onePartition, eightPartitions, runs);
            }
        }
    }

    private void mirror() throws Exception {
        if (isSelected("mirror")) {
            MirrorPart.run(bytes, runs, results);
        }
    }

    private void cdc() throws Exception {
        if (isSelected("cdc")) {
            CdcPart.run(rows, runs, results);
        }
    }

    private void deletion() throws Exception {
        if (isSelected("deletion")) {
            DeletionPart.run(segments, runs, results);
        }
    }

    private void scale() throws Exception {
        if (isSelected("scale")) {
            try (BenchEnvironment environment = new BenchEnvironment()) {
                List<Backlog> large = List.of(new Backlog("large", 1, ReplayPart.SCALE * bytes));
                Minio.empty();
                environment.produce(large);
                new ReplayPart(environment, results)
                        .highLatency(new ColdlogBackend(environment, ""), large, ReplayPart.SCALED);
            }
        }
    }

    /** Prints the results, writes them and the chart to {@link #OUT}, and returns true if no target was missed. */
    private boolean report() throws Exception {
        Targets targets = new Targets(results, names.subList(1, names.size()));
        String report = LEGEND + "\n" + results.table(names) + "\n" + targets
                + (peerFiles.isEmpty()
                        ? "\nNo --peer was given, so the targets that compare with a peer were skipped.\n"
                        : "");
        System.out.writeBytes(report.getBytes(StandardCharsets.UTF_8));
        System.out.flush();
        Files.writeString(Files.createDirectories(OUT).resolve("results.md"), report);
        List<String> charted = Stream.of(
                        ReplayPart.COLD_HIGH_LATENCY, ReplayPart.COLD_LOW_LATENCY, ReplayPart.WARM, ReplayPart.UPLOAD)
                .flatMap(prefix -> results.measurements(prefix).stream())
                .filter(measurement -> !measurement.endsWith(ReplayPart.SCALED))
                .toList();
        Files.writeString(OUT.resolve("chart.svg"), Chart.of(results, charted, names));
        return !targets.isAnyMissed();
    }
}
