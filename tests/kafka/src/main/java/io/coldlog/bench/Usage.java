package io.coldlog.bench;

import io.coldlog.harness.Child;
import io.coldlog.harness.Project;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.stream.Stream;

/** What a command took from its start to its exit, by the kernel's count. */
record Usage(double seconds, double cpuSeconds, double peakMib) {
    private static final Duration LONGEST = Duration.ofMinutes(30);

    static Usage of(String name, ProcessBuilder command, Path logs) throws Exception {
        Path file = logs.resolve(name + ".usage");
        String script = Project.testFile("python/measure.py").toString();
        command.command().addAll(0, List.of("python3", script, file.toString()));
        Timing.sync();
        new Child(name, command, logs.resolve(name + ".log")).awaitSuccess(LONGEST);
        double[] figures = Stream.of(Files.readString(file).split(" "))
                .mapToDouble(Double::parseDouble)
                .toArray();
        return new Usage(figures[0], figures[1], figures[2] / 1024);
    }
}
