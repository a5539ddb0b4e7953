package io.coldlog.bench;

import java.util.List;

/** The {@code upload} part: measures uploads through the broker to high-latency MinIO. */
record UploadPart(Results results) {
    static final String RATE = "Upload to high-latency MinIO, MiB/s: ";
    static final String CPU = "Upload to high-latency MinIO, CPU seconds per GiB: ";

    /**
     * Gives the contestant a new archive of {@code all}, and times the uploads of those that are in {@code measured}.
     * {@code label} is appended to each measurement's name.
     */
    void run(Contestant contestant, List<Backlog> measured, List<Backlog> all, String label) throws Exception {
        contestant.archive(Minio.HIGH_LATENCY, all, brokerRun -> {
            for (Backlog backlog : measured) {
                Timing upload = brokerRun.upload(backlog);
                results.add(RATE + backlog + label, contestant.name(), upload.rate());
                results.add(CPU + backlog + label, contestant.name(), upload.cpuPerGib());
            }
            if (contestant.backend.sidecar().isPresent()) {
                ProcessMemory.recordSidecar(results, contestant.backend, "uploading" + label, "VmHWM");
                // Wait until the sidecar has released its upload buffers.
                Thread.sleep(2000);
                ProcessMemory.recordSidecar(results, contestant.backend, "idle after the uploads" + label, "VmRSS");
            }
        });
    }
}
