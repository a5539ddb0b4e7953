package io.coldlog.bench;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;

/** Reads a process's memory use. */
final class ProcessMemory {
    private ProcessMemory() {}

    /** Returns a field of Linux's {@code /proc/PID/status}, such as {@code VmHWM}, in MiB. */
    static double of(ProcessHandle process, String field) throws IOException {
        Path status = Path.of("/proc", String.valueOf(process.pid()), "status");
        String line = Files.readAllLines(status).stream()
                .filter(each -> each.startsWith(field + ":"))
                .findFirst()
                .orElseThrow();
        return Double.parseDouble(line.replaceAll("\\D", "")) / 1024;
    }
}
