package io.coldlog.bench;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;

/** What a process holds. */
final class Memory {
    private Memory() {}

    /** In MiB. {@code field} is one of those in Linux's {@code /proc/PID/status}. */
    static double of(ProcessHandle process, String field) throws IOException {
        Path status = Path.of("/proc", String.valueOf(process.pid()), "status");
        String line = Files.readAllLines(status).stream()
                .filter(each -> each.startsWith(field + ":"))
                .findFirst()
                .orElseThrow();
        return Double.parseDouble(line.replaceAll("\\D", "")) / 1024;
    }
}
