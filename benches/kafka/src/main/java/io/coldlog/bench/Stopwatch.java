package io.coldlog.bench;

/** Logs how long the benchmark's own steps take, which helps to plan a run. */
final class Stopwatch {
    private Stopwatch() {}

    static void time(String step, Timing.Work work) throws Exception {
        long start = System.nanoTime();
        work.run();
        System.err.printf("%s took %.0f s%n", step, (System.nanoTime() - start) / 1e9);
    }
}
