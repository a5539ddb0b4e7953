package io.coldlog.bench;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.EnumSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Stream;

/** The benchmark's command line. The comment at the top of scripts/bench describes it. */
final class Options {
    static final String RELEASED = "released";

    /** Another storage plugin, which is named after its settings file. */
    record Peer(Path jars, Path settings) {
        String name() {
            return settings.getFileName().toString().replaceFirst("\\.properties$", "");
        }
    }

    /** The selected contestants by name, in the order of the report's columns. */
    final Map<String, Role> contestants = new LinkedHashMap<>();

    final Map<String, Peer> peers = new LinkedHashMap<>();
    ColdlogBackend.Build released;
    List<Integer> partitions = List.of(1, 8);
    long bytes = 1024 * Backlog.MIB;
    int rows = 1_000_000;
    int segments = 1000;
    int passes = 3;
    int runs = 3;

    private final Set<Part> parts = EnumSet.noneOf(Part.class);
    private List<String> only = List.of();
    private List<String> once = List.of();

    /** Parses the arguments, and throws {@link IllegalArgumentException} if they are not valid. */
    Options(String[] args) {
        for (Deque<String> rest = new ArrayDeque<>(List.of(args)); !rest.isEmpty(); ) {
            parse(rest.remove(), rest);
        }
        if (parts.isEmpty()) {
            parts.addAll(List.of(Part.values()));
        }
        if (runs < 1 || passes < 1 || bytes < 256 * Backlog.MIB || rows < CdcApplyTime.UPDATES || segments < 1) {
            throw new IllegalArgumentException(
                    "the benchmark needs at least 1 run, 1 pass, 256 MiB, 10,000 rows and 1 segment");
        }
        if (!List.of(1, 8).containsAll(partitions)) {
            throw new IllegalArgumentException("--partitions must be 1 or 8");
        }
        selectContestants();
    }

    private void parse(String arg, Deque<String> rest) {
        switch (arg) {
            case "--peer" -> {
                Peer peer = new Peer(file(arg, rest), file(arg, rest));
                peers.put(peer.name(), peer);
            }
            case "--released" -> released = new ColdlogBackend.Build(file(arg, rest), file(arg, rest));
            case "--only" -> only = List.of(value(arg, rest).split(","));
            case "--once" -> once = List.of(value(arg, rest).split(","));
            case "--partitions" -> partitions = List.of(number(arg, rest));
            case "--runs" -> runs = number(arg, rest);
            case "--passes" -> passes = number(arg, rest);
            case "--mib" -> bytes = number(arg, rest) * Backlog.MIB;
            case "--rows" -> rows = number(arg, rest);
            case "--segments" -> segments = number(arg, rest);
            default ->
                parts.add(Stream.of(Part.values())
                        .filter(part -> part.toString().equals(arg))
                        .findAny()
                        .orElseThrow(() -> new IllegalArgumentException("invalid argument '" + arg + "'")));
        }
    }

    private static String value(String option, Deque<String> rest) {
        if (rest.isEmpty()) {
            throw new IllegalArgumentException(option + " lacks a value");
        }
        return rest.remove();
    }

    private static int number(String option, Deque<String> rest) {
        return Integer.parseUnsignedInt(value(option, rest));
    }

    private static Path file(String option, Deque<String> rest) {
        Path file = Path.of(value(option, rest)).toAbsolutePath();
        if (!Files.exists(file)) {
            throw new IllegalArgumentException(option + ": " + file + " does not exist");
        }
        return file;
    }

    private void selectContestants() {
        contestants.put(ColdlogBackend.NAME, Role.COLDLOG);
        contestants.put(NoCostBackend.NAME, Role.NO_COST);
        for (String peer : peers.keySet()) {
            contestants.put(peer, contestants.containsValue(Role.PEER) ? Role.TUNED_PEER : Role.PEER);
        }
        if (released != null) {
            contestants.put(RELEASED, Role.RELEASED);
        }
        contestants.put(Results.LOCAL, Role.LOCAL_DISK);
        List<String> names = new ArrayList<>(contestants.keySet());
        requireAmong("--only", only, names);
        parts.forEach(part -> names.add(part.toString()));
        requireAmong("--once", once, names);
        if (!only.isEmpty()) {
            contestants.keySet().retainAll(only);
        }
    }

    private static void requireAmong(String option, List<String> values, List<String> allowed) {
        if (!allowed.containsAll(values)) {
            throw new IllegalArgumentException(option + " accepts only " + String.join(", ", allowed));
        }
    }

    /** Returns the number of runs of a part, which is 0 if it is not selected. */
    int runs(Part part) {
        if (!parts.contains(part)) {
            return 0;
        }
        return once.contains(part.toString()) ? 1 : runs;
    }

    /** Returns the parts that a contestant does in a run. Runs are numbered from 0. */
    Set<Part> parts(String contestant, int run) {
        Set<Part> selected = EnumSet.noneOf(Part.class);
        for (Part part : parts) {
            if (part.roles.contains(contestants.get(contestant))
                    && run < runs(part)
                    && (run == 0 || !once.contains(contestant))) {
                selected.add(part);
            }
        }
        return selected;
    }
}
