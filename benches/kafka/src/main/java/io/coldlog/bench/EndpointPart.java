package io.coldlog.bench;

import io.coldlog.harness.Endpoint;
import java.util.List;
import java.util.Map;

/**
 * The {@code endpoint} part: compares {@code coldlog replay} with a broker that uses coldlog, on the same archive.
 * The broker is stopped while the endpoint serves.
 */
record EndpointPart(BenchEnvironment environment, Results results) {
    static final String COLD_HIGH_LATENCY = "Endpoint cold replay from the high-latency store, MiB/s: ";
    static final String COLD_LOW_LATENCY = "Endpoint cold replay from the low-latency store, MiB/s: ";
    static final String CPU = "Endpoint CPU seconds per GiB: cold replay, ";
    static final String MEMORY = "Endpoint peak memory, MiB: ";
    static final String BROKER = "broker with coldlog";

    void run(Backlog onePartition, Backlog eightPartitions, int runs) throws Exception {
        List<Backlog> backlogs = List.of(onePartition, eightPartitions);
        ColdlogBackend coldlog = new ColdlogBackend(environment, "");
        BrokerRun uploads = BrokerRun.onNewArchive(environment, coldlog, Minio.LOW_LATENCY, List.of());
        for (Backlog backlog : backlogs) {
            uploads.archive(backlog);
        }
        uploads.end();
        for (int run = 0; run < runs; run++) {
            throughBroker(coldlog, backlogs);
            highLatency(coldlog, backlogs);
            lowLatency(coldlog, backlogs);
            manyConsumers(coldlog, eightPartitions);
        }
    }

    private void throughBroker(ColdlogBackend coldlog, List<Backlog> backlogs) throws Exception {
        BrokerRun brokerRun = new BrokerRun(environment, coldlog, Minio.HIGH_LATENCY).warmUp();
        for (Backlog backlog : backlogs) {
            addHighLatencyResult(BROKER, backlog, brokerRun.replayCold(backlog));
        }
        brokerRun.end();
    }

    private void highLatency(ColdlogBackend coldlog, List<Backlog> backlogs) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(Minio.HIGH_LATENCY)) {
            VerifyingConsumer.warmUp(endpoint.address(), environment.warmUp);
            for (Backlog backlog : backlogs) {
                addHighLatencyResult(ColdlogBackend.NAME, backlog, replayCold(endpoint, backlog));
            }
            results.add(MEMORY + "replaying", ColdlogBackend.NAME, ProcessMemory.of(endpoint.process(), "VmHWM"));
        }
    }

    private void lowLatency(ColdlogBackend coldlog, List<Backlog> backlogs) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(Minio.LOW_LATENCY)) {
            VerifyingConsumer.warmUp(endpoint.address(), environment.warmUp);
            for (Backlog backlog : backlogs) {
                results.add(
                        COLD_LOW_LATENCY + backlog,
                        ColdlogBackend.NAME,
                        replayCold(endpoint, backlog).rate());
            }
        }
    }

    private void manyConsumers(ColdlogBackend coldlog, Backlog backlog) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(Minio.HIGH_LATENCY)) {
            ManyConsumers.read(endpoint.address(), backlog, environment.logs.resolve("many-consumers.log"));
            results.add(
                    MEMORY + ManyConsumers.CONSUMERS + " consumers",
                    ColdlogBackend.NAME,
                    ProcessMemory.of(endpoint.process(), "VmHWM"));
        }
    }

    private Timing replayCold(Endpoint endpoint, Backlog backlog) throws Exception {
        try (var consumer = new VerifyingConsumer(endpoint.address(), backlog, Map.of())) {
            return Timing.of(backlog.logBytes(environment.snapshot), List.of(endpoint.process()), consumer::replay)
                    .requireDownloaded();
        }
    }

    private void addHighLatencyResult(String server, Backlog backlog, Timing cold) {
        results.add(COLD_HIGH_LATENCY + backlog, server, cold.rate());
        results.add(CPU + backlog, server, cold.perGib(cold.cpuSeconds()));
    }
}
