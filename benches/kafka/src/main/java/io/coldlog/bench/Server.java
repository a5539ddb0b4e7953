package io.coldlog.bench;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/**
 * A running broker or replay endpoint, as a consumer sees it.
 *
 * @param processes the processes whose CPU time is measured
 * @param snapshot the log directory that holds the backlogs' original segments
 */
record Server(String bootstrap, List<ProcessHandle> processes, Path snapshot, SocketBuffers consumerBuffers) {
    Server withConsumerBuffers(SocketBuffers buffers) {
        return new Server(bootstrap, processes, snapshot, buffers);
    }

    /** Times one pass over a backlog, which may download it. */
    Timing replay(Backlog backlog) throws Exception {
        try (var consumer = consumer(backlog)) {
            return Timing.of(backlog.logBytes(snapshot), processes, consumer::replay);
        }
    }

    /**
     * Times passes over backlogs that the caches hold, and fails if they do not hold them. The backlogs take turns, so
     * that a change in the machine's speed affects them alike. Returns each backlog's medians.
     */
    List<Warm> replayWarm(List<Backlog> backlogs, int passes) throws Exception {
        Timing.sync();
        Traffic before = Traffic.settled();
        List<Measurements> rates = new ArrayList<>();
        List<Measurements> cpu = new ArrayList<>();
        for (int i = 0; i < backlogs.size(); i++) {
            rates.add(new Measurements());
            cpu.add(new Measurements());
        }
        for (int pass = 0; pass < passes; pass++) {
            for (int i = 0; i < backlogs.size(); i++) {
                try (var consumer = consumer(backlogs.get(i))) {
                    Timing timing =
                            Timing.withoutTraffic(backlogs.get(i).logBytes(snapshot), processes, consumer::replay);
                    rates.get(i).add(timing.rate());
                    cpu.get(i).add(timing.cpuPerGib());
                }
            }
        }
        double downloaded = Traffic.settled().since(before).sentBytes();
        List<Warm> medians = new ArrayList<>();
        for (int i = 0; i < backlogs.size(); i++) {
            if (downloaded > backlogs.get(i).logBytes(snapshot) / 10) {
                throw new AssertionError("the warm passes downloaded %.0f bytes, so the cache does not hold %s"
                        .formatted(downloaded, backlogs.get(i).name()));
            }
            System.err.println("  the warm passes over " + backlogs.get(i).name() + ", MiB/s: " + rates.get(i));
            medians.add(new Warm(rates.get(i).median(), cpu.get(i).median(), downloaded / Backlog.MIB));
        }
        return medians;
    }

    Warm replayWarm(Backlog backlog, int passes) throws Exception {
        return replayWarm(List.of(backlog), passes).get(0);
    }

    /** The median rate in MiB/s and the median CPU time of several warm passes, and what they downloaded in all. */
    record Warm(double rate, double cpuPerGib, double downloadedMib) {}

    private VerifyingConsumer consumer(Backlog backlog) {
        return new VerifyingConsumer(bootstrap, backlog, consumerBuffers.consumerSettings);
    }
}
