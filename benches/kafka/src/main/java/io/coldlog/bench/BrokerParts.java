package io.coldlog.bench;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;

/** Runs the parts that share one broker and its backlogs, and rotates the order of the contestants between runs. */
final class BrokerParts {
    private final Options options;
    private final Results results;
    private final BenchEnvironment environment;
    private final ColdlogBackend coldlog;
    private final Backlog onePartition;
    private final Backlog eightPartitions;
    /** The backlogs of the rows that come in one version for each number of partitions. */
    private final List<Backlog> replayed;
    /** This backlog is larger than the sidecar's memory cache. */
    private final Backlog shared = new Backlog("shared", 1, 320 * Backlog.MIB);

    private final Backlog plainJson;
    private final Backlog compressedJson;

    private BrokerParts(Options options, Results results, BenchEnvironment environment) throws IOException {
        this.options = options;
        this.results = results;
        this.environment = environment;
        onePartition = new Backlog("one", 1, options.bytes);
        eightPartitions = new Backlog("eight", 8, options.bytes);
        replayed = options.partitions.stream()
                .map(partitions -> partitions == 1 ? onePartition : eightPartitions)
                .toList();
        long jsonBytes = Math.max(options.bytes / 2, shared.bytes());
        plainJson = new Backlog("plain-json", 1, jsonBytes, RecordValues.JSON);
        compressedJson = new Backlog("compressed-json", 1, jsonBytes, RecordValues.JSON);
        coldlog = new ColdlogBackend(
                environment,
                options.runs(Part.COMPRESSED) > 0
                        ? ColdlogBackend.compressAndEncrypt(environment, compressedJson)
                        : "");
    }

    static void run(Options options, Results results) throws Exception {
        boolean hasContest = options.contestants.keySet().stream()
                .anyMatch(name -> !options.parts(name, 0).isEmpty());
        if (hasContest || options.runs(Part.COMMANDS) + options.runs(Part.PRODUCER) > 0) {
            try (BenchEnvironment environment = new BenchEnvironment()) {
                new BrokerParts(options, results, environment).run();
            }
        }
    }

    private void run() throws Exception {
        List<Contestant> contestants = new ArrayList<>();
        Set<Backlog> backlogs = new LinkedHashSet<>();
        for (var entry : options.contestants.entrySet()) {
            contestants.add(new Contestant(environment, backend(entry.getKey(), entry.getValue()), entry.getValue()));
            backlogs.addAll(backlogs(options.parts(entry.getKey(), 0)));
        }
        if (options.runs(Part.COMMANDS) + options.runs(Part.PRODUCER) > 0) {
            backlogs.add(onePartition);
        }
        Stopwatch.time("Producing", () -> environment.produce(List.copyOf(backlogs)));
        for (int run = 0; run < options.runs; run++) {
            for (Contestant contestant : contestants) {
                Set<Part> parts = options.parts(contestant.name(), run);
                if (run == 0 && !parts.isEmpty() && contestant.role != Role.LOCAL_DISK) {
                    Stopwatch.time("Uploading for " + contestant.name(), () -> archive(contestant, parts));
                }
                read(contestant, parts);
            }
            Collections.rotate(contestants, -1);
        }
        // These parts empty the bucket, so they follow every read of the contestants' archives.
        for (int run = 0; run < options.runs; run++) {
            for (Contestant contestant : contestants) {
                if (run > 0 && options.parts(contestant.name(), run).contains(Part.UPLOAD)) {
                    Minio.empty();
                    new UploadPart(results).run(contestant, replayed, replayed, "");
                }
            }
            if (run < options.runs(Part.COMMANDS)) {
                new CommandsPart(environment, results).run(onePartition, run);
            }
            if (run < options.runs(Part.PRODUCER)) {
                new ProducerPart(environment, results).run(onePartition);
            }
            Collections.rotate(contestants, -1);
        }
    }

    private Backend backend(String name, Role role) throws IOException {
        return switch (role) {
            case COLDLOG -> coldlog;
            case RELEASED -> new ColdlogBackend(environment, name, options.released, "");
            case PEER, TUNED_PEER -> new PeerBackend(environment, options.peers.get(name));
            case NO_COST -> new NoCostBackend(environment);
            case LOCAL_DISK -> new LocalDisk();
        };
    }

    /** Returns the backlogs that the parts need. */
    private List<Backlog> backlogs(Collection<Part> parts) {
        return parts.stream()
                .flatMap(part -> backlogs(part).stream())
                .distinct()
                .toList();
    }

    private List<Backlog> backlogs(Part part) {
        return switch (part) {
            case COMPRESSED -> List.of(plainJson, compressedJson);
            case FIRST_RECORD -> List.of(eightPartitions);
            case SEEKS -> List.of(onePartition, eightPartitions, shared);
            default -> replayed;
        };
    }

    private void archive(Contestant contestant, Set<Part> parts) throws Exception {
        if (parts.contains(Part.UPLOAD)) {
            new UploadPart(results).run(contestant, replayed, backlogs(parts), "");
        } else {
            contestant.archive(backlogs(parts));
        }
    }

    /** Runs the parts that read a contestant's archive. Parts share a run of the broker where their topics differ. */
    private void read(Contestant contestant, Set<Part> parts) throws Exception {
        if (parts.isEmpty() || parts.equals(Set.of(Part.UPLOAD))) {
            return;
        }
        String name = contestant.name();
        Stopwatch.time("Filling the cheap store for " + name, contestant::loadCheapStore);
        ReplayPart replay = new ReplayPart(results, options.passes);
        boolean isColdlog = contestant.role == Role.COLDLOG;
        // The broker's own disk is the endpoint's baseline.
        boolean replays = parts.contains(Part.REPLAY) || contestant.role == Role.LOCAL_DISK;
        if (replays || parts.contains(Part.COMPRESSED)) {
            time(
                    Part.REPLAY,
                    name,
                    () -> contestant.withBroker(CheapStore.ENDPOINT, SocketBuffers.SYSTEM, broker -> {
                        if (replays) {
                            replay.cheapStore(broker, contestant, replayed);
                        }
                        if (replays && isColdlog && parts.contains(Part.BUFFERS)) {
                            replay.mixedBuffers(broker, replayed.get(0));
                        }
                        if (parts.contains(Part.COMPRESSED)) {
                            replay.compressed(broker, compressedJson, plainJson);
                        }
                    }));
        }
        if (parts.contains(Part.BUFFERS)) {
            time(
                    Part.BUFFERS,
                    name,
                    () -> contestant.withBroker(CheapStore.ENDPOINT, SocketBuffers.KAFKA, broker -> {
                        replay.kafkaBuffers(broker, contestant, replayed);
                        if (isColdlog) {
                            replay.mixedBuffers(broker, replayed.get(0));
                        }
                    }));
        }
        if (parts.contains(Part.MINIO)) {
            time(Part.MINIO, name, () -> replay.highLatency(contestant, replayed, ""));
        }
        if (parts.contains(Part.LOOPBACK)) {
            time(Part.LOOPBACK, name, () -> replay.lowLatency(contestant, replayed));
        }
        SeeksPart seeks = new SeeksPart(environment, results);
        if (parts.contains(Part.SEEKS)) {
            time(Part.SEEKS, name, () -> seeks.run(contestant, onePartition, eightPartitions, shared));
        } else if (parts.contains(Part.FIRST_RECORD)) {
            time(Part.FIRST_RECORD, name, () -> seeks.firstRecord(contestant, eightPartitions));
        }
        EndpointPart endpoint = new EndpointPart(environment, coldlog, results);
        if (isColdlog && parts.contains(Part.ENDPOINT)) {
            time(Part.ENDPOINT, name, () -> endpoint.cheapStore(contestant, replayed, options.passes));
        }
        if (parts.contains(Part.ENDPOINT_MINIO)) {
            time(Part.ENDPOINT_MINIO, name, () -> endpoint.minio(replayed));
        }
    }

    private static void time(Part part, String contestant, Timing.Work work) throws Exception {
        Stopwatch.time("The part " + part + " for " + contestant, work);
    }
}
