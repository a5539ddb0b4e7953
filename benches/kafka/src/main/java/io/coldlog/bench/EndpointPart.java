package io.coldlog.bench;

import io.coldlog.harness.Endpoint;
import java.util.List;

/**
 * The {@code endpoint} and {@code endpoint-minio} parts: measure {@code coldlog replay} on the archive that coldlog's
 * broker wrote. The broker is stopped while the endpoint serves.
 */
record EndpointPart(BenchEnvironment environment, ColdlogBackend coldlog, Results results) {
    static final String COLD_HIGH_LATENCY = "Endpoint: cold replay from high-latency MinIO, MiB/s: ";
    static final String COLD_HIGH_LATENCY_CPU = "Endpoint: cold replay from high-latency MinIO, CPU seconds per GiB: ";
    static final String COLD_LOW_LATENCY = "Endpoint: cold replay from low-latency MinIO, MiB/s: ";
    static final String MEMORY = "Endpoint: peak memory, MiB: ";

    /** Measures cold and warm replays on the cheap store. */
    void cheapStore(Contestant contestant, List<Backlog> backlogs, int passes) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(CheapStore.ENDPOINT)) {
            Server server = warmUp(endpoint);
            for (Backlog backlog : backlogs) {
                ReplayRows.ENDPOINT.measure(server, contestant, backlog, passes, results);
            }
            recordMemory(endpoint, "replaying, cold and warm");
        }
        coldlog.deleteReplayCache();
    }

    /** Measures cold replays from MinIO, and the memory that many consumers of the last backlog take. */
    void minio(List<Backlog> backlogs) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(Minio.HIGH_LATENCY)) {
            Server server = warmUp(endpoint);
            for (Backlog backlog : backlogs) {
                Timing cold = server.replay(backlog).requireDownloaded();
                results.add(COLD_HIGH_LATENCY + backlog, ColdlogBackend.NAME, cold.rate());
                results.add(COLD_HIGH_LATENCY_CPU + backlog, ColdlogBackend.NAME, cold.cpuPerGib());
            }
            recordMemory(endpoint, "replaying, cold");
        }
        try (Endpoint endpoint = coldlog.startReplay(Minio.LOW_LATENCY)) {
            Server server = warmUp(endpoint);
            for (Backlog backlog : backlogs) {
                Timing cold = server.replay(backlog).requireDownloaded();
                results.add(COLD_LOW_LATENCY + backlog, ColdlogBackend.NAME, cold.rate());
            }
        }
        try (Endpoint endpoint = coldlog.startReplay(Minio.HIGH_LATENCY)) {
            Backlog backlog = backlogs.get(backlogs.size() - 1);
            ManyConsumers.read(endpoint.address(), backlog, environment.logs.resolve("many-consumers.log"));
            recordMemory(endpoint, ManyConsumers.CONSUMERS + " consumers");
        }
        coldlog.deleteReplayCache();
    }

    private Server warmUp(Endpoint endpoint) {
        VerifyingConsumer.warmUp(endpoint.address(), environment.warmUp);
        return new Server(endpoint.address(), List.of(endpoint.process()), environment.snapshot, SocketBuffers.SYSTEM);
    }

    private void recordMemory(Endpoint endpoint, String when) throws Exception {
        results.add(MEMORY + when, ColdlogBackend.NAME, ProcessMemory.of(endpoint.process(), "VmHWM"));
    }
}
