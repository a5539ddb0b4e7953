package io.coldlog.bench;

import java.util.ArrayList;
import java.util.List;
import java.util.function.DoublePredicate;

/**
 * Holds coldlog to its targets. A ratio holds if it does for every pair of runs, and is missed if it does for none. A
 * limit has to hold in every run.
 */
final class Targets {
    /** In MiB: the memory cache, the buffers of ten uploads, and what is allowed beyond those. */
    private static final double CACHE = 256;

    private static final double UPLOADS = 144;
    private static final double BEYOND = 64;

    private final Results results;
    private final List<String> lines = new ArrayList<>();
    private boolean isAnyMissed;

    private record Goal(String text, DoublePredicate test) {}

    /** The first peer is as its makers recommend, and the rest are tuned. */
    Targets(Results results, List<String> peers) {
        this.results = results;
        for (String peer : peers) {
            against(ReplayPart.COLD_FAR, peer, atLeast(peer.equals(peers.get(0)) ? 3 : 1.5));
            against(ReplayPart.COLD_NEAR, peer, atLeast(1));
            against(ReplayPart.WARM, peer, atLeast(1));
            against(SeeksPart.FIRST_RECORD, peer, atMost(0.5));
            against(ReplayPart.UPLOAD, peer, atLeast(2));
            against(ReplayPart.CPU, peer, atMost(0.7));
        }
        against(CommandsPart.TIER, Results.RCLONE, atLeast(1.5));
        against(CommandsPart.CAT, Results.RCLONE, atLeast(0.8));
        against(ProducerPart.P99, Results.LOCAL, atMost(1.2));
        against(EndpointPart.COLD_FAR, EndpointPart.BROKER, atLeast(1.5));
        against(EndpointPart.CPU, EndpointPart.BROKER, atMost(0.5));
        // Time grows in proportion, give or take the noise of one run.
        scaled(ReplayPart.UPLOAD, atLeast(0.8));
        scaled(ReplayPart.COLD_FAR, atLeast(0.8));
        alone(ReplayPart.GETS, atMost(100));
        // The indexes and listings come on top of the log.
        alone(SeeksPart.FAN_OUT, atMost(1.01));
        alone(SeeksPart.RANDOM, atMost(3));
        alone(ReplayPart.MEMORY + "idle", atMost(40));
        alone(ReplayPart.MEMORY + "uploading", atMost(UPLOADS + BEYOND));
        alone(ReplayPart.MEMORY + "replaying", atMost(CACHE + BEYOND));
        alone(EndpointPart.MEMORY, atMost(CACHE + BEYOND));
        alone(MirrorPart.PER_CORE + MirrorPart.RAW, atLeast(100));
        alone(MirrorPart.PER_CORE + MirrorPart.JSON, atLeast(50));
        alone(MirrorPart.MEMORY, atMost(512));
        alone(Freshness.P99, atMost(10));
        alone(LiveViewLag.P99, atMost(30));
        alone(LiveViewLag.RATE, atLeast(LiveViewLag.CHANGES_A_SECOND));
        alone(DeletionPart.FIRST_WRITE, atMost(5));
        alone(DeletionPart.FOLLOWED, atMost(75));
        scaled(ApplyCost.SECONDS, atMost(2));
    }

    private static Goal atLeast(double least) {
        return new Goal("≥ " + Samples.format(least), value -> value >= least);
    }

    private static Goal atMost(double most) {
        return new Goal("≤ " + Samples.format(most), value -> value <= most);
    }

    private void against(String measures, String rival, Goal goal) {
        for (String measure : results.measures(measures)) {
            judge(measure, rival, results.row(measure).get(rival), goal);
        }
    }

    private void scaled(String measures, Goal goal) {
        for (String measure : results.measures(measures)) {
            if (measure.endsWith(ReplayPart.SCALED)) {
                Samples usual =
                        results.row(measure.replace(ReplayPart.SCALED, "")).get(Coldlog.NAME);
                judge(measure, "the usual size", usual, goal);
            }
        }
    }

    private void alone(String measures, Goal goal) {
        results.measures(measures).forEach(measure -> judge(measure, "", new Samples().add(1), goal));
    }

    private void judge(String measure, String rival, Samples theirs, Goal goal) {
        Samples ours = results.row(measure).get(Coldlog.NAME);
        if (ours == null || theirs == null) {
            return;
        }
        boolean low = goal.test.test(ours.min() / theirs.max());
        boolean high = goal.test.test(ours.max() / theirs.min());
        boolean isMissed = rival.isEmpty() ? !low || !high : !low && !high;
        isAnyMissed |= isMissed;
        String verdict = isMissed ? "missed" : low && high ? "holds" : "inconclusive";
        String figure = Samples.format(ours.median() / theirs.median());
        lines.add("| %s | %s | %s | %s | %s |\n".formatted(measure, rival, figure, goal.text, verdict));
    }

    boolean isAnyMissed() {
        return isAnyMissed;
    }

    @Override
    public String toString() {
        return "| Measure | Relative to | coldlog | Target | Verdict |\n|---|---|--:|--:|---|\n"
                + String.join("", lines.stream().sorted().toList());
    }
}
