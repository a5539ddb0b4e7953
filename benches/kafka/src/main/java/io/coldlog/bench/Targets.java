package io.coldlog.bench;

import java.util.ArrayList;
import java.util.List;
import java.util.function.DoublePredicate;

/**
 * Checks coldlog's results against its performance targets.
 *
 * <p>A target for a ratio is met if it holds for every pair of runs, missed if it holds for none, and otherwise
 * inconclusive. An absolute target is missed unless it holds in every run.
 */
final class Targets {
    /** The size of the sidecar's memory cache. */
    private static final double CACHE_MIB = 256;

    /** The buffers of ten concurrent uploads. */
    private static final double UPLOAD_BUFFERS_MIB = 144;
    /** The memory that is allowed beyond the cache or the upload buffers. */
    private static final double OVERHEAD_MIB = 64;

    private final Results results;
    private final List<String> lines = new ArrayList<>();
    private boolean isAnyMissed;

    private record Target(String text, DoublePredicate test) {}

    /** Checks every target. The first peer has its recommended settings, and any others are tuned. */
    Targets(Results results, List<String> peers) {
        this.results = results;
        for (String peer : peers) {
            relative(ReplayPart.COLD_HIGH_LATENCY, peer, atLeast(peer.equals(peers.get(0)) ? 3 : 1.5));
            relative(ReplayPart.COLD_LOW_LATENCY, peer, atLeast(1));
            relative(ReplayPart.WARM, peer, atLeast(1));
            relative(SeeksPart.FIRST_RECORD, peer, atMost(0.5));
            relative(ReplayPart.UPLOAD, peer, atLeast(2));
            relative(ReplayPart.CPU, peer, atMost(0.7));
        }
        relative(CommandsPart.TIER, Results.RCLONE, atLeast(1.5));
        relative(CommandsPart.CAT, Results.RCLONE, atLeast(0.8));
        relative(ProducerPart.P99, Results.LOCAL, atMost(1.2));
        relative(EndpointPart.COLD_HIGH_LATENCY, EndpointPart.BROKER, atLeast(1.5));
        relative(EndpointPart.CPU, EndpointPart.BROKER, atMost(0.5));
        // Time should grow in proportion to the data, allowing for the noise of a single run.
        scaled(ReplayPart.UPLOAD, atLeast(0.8));
        scaled(ReplayPart.COLD_HIGH_LATENCY, atLeast(0.8));
        absolute(ReplayPart.GETS, atMost(100));
        // The extra 1% allows for indexes and listings.
        absolute(SeeksPart.FAN_OUT, atMost(1.01));
        absolute(SeeksPart.RANDOM, atMost(3));
        absolute(ReplayPart.MEMORY + "idle", atMost(40));
        absolute(ReplayPart.MEMORY + "uploading", atMost(UPLOAD_BUFFERS_MIB + OVERHEAD_MIB));
        absolute(ReplayPart.MEMORY + "replaying", atMost(CACHE_MIB + OVERHEAD_MIB));
        absolute(EndpointPart.MEMORY, atMost(CACHE_MIB + OVERHEAD_MIB));
        absolute(MirrorPart.PER_CORE + MirrorPart.RAW, atLeast(100));
        absolute(MirrorPart.PER_CORE + MirrorPart.JSON, atLeast(50));
        absolute(MirrorPart.MEMORY, atMost(512));
        absolute(MirrorLatency.P99, atMost(10));
        absolute(LiveViewLag.P99, atMost(30));
        absolute(LiveViewLag.RATE, atLeast(LiveViewLag.CHANGES_PER_SECOND));
        absolute(DeletionPart.FIRST_WRITE, atMost(5));
        absolute(DeletionPart.ENDPOINT_DELAY, atMost(75));
        scaled(CdcApplyTime.SECONDS, atMost(2));
    }

    private static Target atLeast(double least) {
        return new Target("at least " + Measurements.format(least), value -> value >= least);
    }

    private static Target atMost(double most) {
        return new Target("at most " + Measurements.format(most), value -> value <= most);
    }

    private void relative(String measurements, String baseline, Target target) {
        for (String measurement : results.measurements(measurements)) {
            check(measurement, baseline, results.row(measurement).get(baseline), target);
        }
    }

    private void scaled(String measurements, Target target) {
        for (String measurement : results.measurements(measurements)) {
            if (measurement.endsWith(ReplayPart.SCALED)) {
                Measurements unscaled =
                        results.row(measurement.replace(ReplayPart.SCALED, "")).get(ColdlogBackend.NAME);
                check(measurement, "coldlog at the normal data size", unscaled, target);
            }
        }
    }

    private void absolute(String measurements, Target target) {
        results.measurements(measurements)
                .forEach(measurement -> check(measurement, "", new Measurements().add(1), target));
    }

    private void check(String measurement, String baseline, Measurements baselineValues, Target target) {
        Measurements coldlogValues = results.row(measurement).get(ColdlogBackend.NAME);
        if (coldlogValues == null || baselineValues == null) {
            return;
        }
        boolean low = target.test.test(coldlogValues.min() / baselineValues.max());
        boolean high = target.test.test(coldlogValues.max() / baselineValues.min());
        boolean isMissed = baseline.isEmpty() ? !low || !high : !low && !high;
        isAnyMissed |= isMissed;
        String verdict = isMissed ? "missed" : low && high ? "met" : "inconclusive";
        String unit = baseline.isEmpty() ? "" : "×";
        String figure = Measurements.format(coldlogValues.median() / baselineValues.median()) + unit;
        lines.add("| %s | %s | %s | %s | %s |\n".formatted(measurement, baseline, figure, target.text + unit, verdict));
    }

    boolean isAnyMissed() {
        return isAnyMissed;
    }

    @Override
    public String toString() {
        return "| Measurement | Compared with | coldlog | Target | Result |\n|---|---|--:|--:|---|\n"
                + String.join("", lines.stream().sorted().toList());
    }
}
