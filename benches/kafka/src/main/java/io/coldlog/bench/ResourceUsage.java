package io.coldlog.bench;

import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Project;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.stream.Stream;

/** The elapsed time, CPU time and peak memory of a command, as the kernel reports them. */
record ResourceUsage(double seconds, double cpuSeconds, double peakMib) {
    private static final Duration TIMEOUT = Duration.ofMinutes(30);

    static ResourceUsage of(String name, ProcessBuilder command, Path logs) throws Exception {
        Path file = logs.resolve(name + ".usage");
        String script = Project.testFile("python/measure.py").toString();
        command.command().addAll(0, List.of("python3", script, file.toString()));
        Timing.sync();
        new ChildProcess(name, command, logs.resolve(name + ".log")).awaitSuccess(TIMEOUT);
        double[] figures = Stream.of(Files.readString(file).split(" "))
                .mapToDouble(Double::parseDouble)
                .toArray();
        return new ResourceUsage(figures[0], figures[1], figures[2] / 1024);
    }
}
