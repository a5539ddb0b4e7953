package io.coldlog.bench;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;

/** Reads a process's memory use. */
final class ProcessMemory {
    static final String SIDECAR = "Sidecar memory, MiB: ";

    private ProcessMemory() {}

    /** Adds the memory of the backend's sidecar to the results, if it has one. */
    static void recordSidecar(Results results, Backend backend, String when, String field) throws IOException {
        if (backend.sidecar().isPresent()) {
            results.add(SIDECAR + when, backend.name(), of(backend.sidecar().get(), field));
        }
    }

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
