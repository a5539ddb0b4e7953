package io.coldlog.bench;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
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

    /** Checks every target for which coldlog and the contestant that it is compared with have results. */
    Targets(Results results, Map<String, Role> contestants) {
        this.results = results;
        contestants.forEach((name, role) -> {
            if (role == Role.PEER || role == Role.TUNED_PEER) {
                compareWithPeer(name, role == Role.TUNED_PEER);
            }
        });
        relative(ReplayRows.BROKER.warm(), NoCostBackend.NAME, atLeast(0.95));
        relative(ReplayRows.BROKER.cold(), NoCostBackend.NAME, atLeast(0.85));
        relative(ReplayPart.COMPRESSED, ReplayPart.PLAIN, atLeast(0.8));
        relative(SeeksPart.FIRST_RECORD, Options.RELEASED, atMost(0.65));
        relative(ReplayRows.ENDPOINT.warm(), ReplayRows.BROKER.warm(), Results.LOCAL, atLeast(1));
        relative(ReplayRows.ENDPOINT.warmCpu(), ReplayRows.BROKER.warmCpu(), Results.LOCAL, atMost(1));
        relative(ReplayRows.ENDPOINT.cold(), ReplayRows.BROKER.warm(), Results.LOCAL, atLeast(0.8));
        // The 1 MiB allows for listings and heartbeats.
        absolute(ReplayRows.BROKER.warmDownloads(), atMost(1));
        absolute(ReplayRows.ENDPOINT.warmDownloads(), atMost(1));
        relative(CommandsPart.TIER, Results.RCLONE, atLeast(1.5));
        relative(CommandsPart.CAT, Results.RCLONE, atLeast(0.8));
        relative(ProducerPart.P99, Results.LOCAL, atMost(1.2));
        relative(EndpointPart.COLD_HIGH_LATENCY, ReplayPart.COLD_HIGH_LATENCY, ColdlogBackend.NAME, atLeast(1.5));
        relative(
                EndpointPart.COLD_HIGH_LATENCY_CPU, ReplayPart.COLD_HIGH_LATENCY_CPU, ColdlogBackend.NAME, atMost(0.5));
        // Time should grow in proportion to the data, allowing for the noise of a single run.
        scaled(UploadPart.RATE, atLeast(0.8));
        scaled(ReplayPart.COLD_HIGH_LATENCY, atLeast(0.8));
        absolute(ReplayPart.GETS, atMost(100));
        // The extra 1% allows for indexes and listings.
        absolute(SeeksPart.FAN_OUT, atMost(1.01));
        absolute(SeeksPart.RANDOM, atMost(3));
        absolute(ProcessMemory.SIDECAR + "idle", atMost(40));
        absolute(ProcessMemory.SIDECAR + "uploading", atMost(UPLOAD_BUFFERS_MIB + OVERHEAD_MIB));
        absolute(ProcessMemory.SIDECAR + "replaying", atMost(CACHE_MIB + OVERHEAD_MIB));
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
        absolute(BackupPart.P99, atMost(10));
        absolute(BackupPart.MEMORY, atMost(512));
        absolute(BackupPart.REQUESTS + BackupPart.FOLLOWING, atMost(5));
        absolute(RestorePart.SECONDS, atMost(30));
        scaled(RestorePart.SECONDS, atMost(1.5));
    }

    private void compareWithPeer(String peer, boolean isTuned) {
        relative(ReplayRows.BROKER.warm(), peer, atLeast(1));
        if (isTuned) {
            relative(ReplayRows.BROKER.cold(), peer, atLeast(1.3));
        }
        relative(ReplayPart.COLD_HIGH_LATENCY, peer, atLeast(isTuned ? 1.25 : 3));
        relative(ReplayPart.COLD_HIGH_LATENCY_CPU, peer, atMost(isTuned ? 0.85 : 0.7));
        relative(ReplayPart.COLD_LOW_LATENCY, peer, atLeast(1));
        relative(SeeksPart.FIRST_RECORD, peer, atMost(0.5));
        relative(UploadPart.RATE, peer, atLeast(2));
        relative(UploadPart.CPU, peer, atMost(0.7));
    }

    private static Target atLeast(double least) {
        return new Target("at least " + Measurements.format(least), value -> value >= least);
    }

    private static Target atMost(double most) {
        return new Target("at most " + Measurements.format(most), value -> value <= most);
    }

    private void relative(String measurements, String baseline, Target target) {
        relative(measurements, measurements, baseline, target);
    }

    /** Compares each of the measurements with the baseline's measurement that ends in the same words. */
    private void relative(String measurements, String baselineMeasurements, String baseline, Target target) {
        String label = measurements.equals(baselineMeasurements) ? baseline : "the broker with " + baseline;
        for (String measurement : results.measurements(measurements)) {
            String counterpart = baselineMeasurements + measurement.substring(measurements.length());
            check(measurement, label, results.row(counterpart).get(baseline), target);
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
