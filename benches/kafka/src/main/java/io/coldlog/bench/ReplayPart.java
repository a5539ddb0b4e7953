package io.coldlog.bench;

import java.util.List;

/** The {@code replay} part: measures uploads, and cold and warm replays through the broker. */
record ReplayPart(BenchEnvironment environment, Results results) {
    static final String UPLOAD = "Upload to the high-latency store, MiB/s: ";
    static final String COLD_HIGH_LATENCY = "Cold replay from the high-latency store, MiB/s: ";
    static final String COLD_LOW_LATENCY = "Cold replay from the low-latency store, MiB/s: ";
    static final String WARM = "Warm replay, MiB/s: ";
    static final String CPU = "CPU seconds per GiB: ";
    static final String GETS = "GET requests per GiB replayed: ";
    static final String MEMORY = "Sidecar memory, MiB: ";
    static final int SCALE = 10;
    static final String SCALED = ", " + SCALE + "× the data";

    /**
     * Uploads the backlogs to the high-latency store and replays them. Afterwards they are archived and gone from the
     * broker's disk. {@code label} is appended to each measurement's name.
     */
    void highLatency(Backend backend, List<Backlog> backlogs, String label) throws Exception {
        BrokerRun brokerRun = BrokerRun.onNewArchive(environment, backend, Minio.HIGH_LATENCY, backlogs);
        String name = backend.name();
        for (Backlog backlog : backlogs) {
            Timing upload = brokerRun.upload(backlog);
            results.add(UPLOAD + backlog + label, name, upload.rate());
            results.add(CPU + "upload, " + backlog + label, name, upload.perGib(upload.cpuSeconds()));
            brokerRun.dropLocal(backlog);
        }
        recordMemory(backend, "uploading" + label, "VmHWM");
        // Wait until the sidecar has released its upload buffers.
        Thread.sleep(2000);
        recordMemory(backend, "idle after the uploads" + label, "VmRSS");
        brokerRun.warmUp();
        for (Backlog backlog : backlogs) {
            Timing cold = brokerRun.replayCold(backlog);
            results.add(COLD_HIGH_LATENCY + backlog + label, name, cold.rate());
            results.add(CPU + "cold replay, " + backlog + label, name, cold.perGib(cold.cpuSeconds()));
            results.add(GETS + backlog + label, name, cold.perGib(cold.traffic().gets()));
            // A scaled backlog is larger than the cache.
            if (label.isEmpty()) {
                Timing warm = brokerRun.replay(backlog);
                if (warm.traffic().sentBytes() > warm.bytes() / 10) {
                    throw new AssertionError("the cache of " + name + " does not hold " + backlog.name());
                }
                results.add(WARM + backlog, name, warm.rate());
            }
        }
        recordMemory(backend, "replaying" + label, "VmHWM");
        brokerRun.end();
    }

    /** Replays, from the low-latency store, the backlogs that {@link #highLatency} archived. */
    void lowLatency(Backend backend, List<Backlog> backlogs) throws Exception {
        BrokerRun brokerRun = new BrokerRun(environment, backend, Minio.LOW_LATENCY).warmUp();
        for (Backlog backlog : backlogs) {
            results.add(
                    COLD_LOW_LATENCY + backlog,
                    backend.name(),
                    brokerRun.replayCold(backlog).rate());
        }
        brokerRun.end();
    }

    /** Replays the backlogs from the broker's own disk, as a baseline. */
    void local(List<Backlog> backlogs) throws Exception {
        environment.reset();
        BrokerRun brokerRun = new BrokerRun(environment, new LocalDisk(), Minio.LOW_LATENCY).warmUp();
        for (Backlog backlog : backlogs) {
            // The first pass brings the files into the page cache.
            brokerRun.replay(backlog);
            results.add(WARM + backlog, Results.LOCAL, brokerRun.replay(backlog).rate());
        }
        brokerRun.end();
    }

    void recordMemory(Backend backend, String when, String field) throws Exception {
        if (backend.sidecar().isPresent()) {
            results.add(
                    MEMORY + when,
                    backend.name(),
                    ProcessMemory.of(backend.sidecar().get(), field));
        }
    }
}
