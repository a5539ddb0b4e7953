package io.coldlog.bench;

import java.util.List;

/** The parts that replay backlogs through the broker: {@code replay}, {@code buffers}, {@code minio} and others. */
record ReplayPart(Results results, int passes) {
    static final String COLD_HIGH_LATENCY = "Broker: cold replay from high-latency MinIO, MiB/s: ";
    static final String COLD_HIGH_LATENCY_CPU = "Broker: cold replay from high-latency MinIO, CPU seconds per GiB: ";
    static final String GETS = "Broker: cold replay from high-latency MinIO, GET requests per GiB: ";
    static final String COLD_LOW_LATENCY = "Broker: cold replay from low-latency MinIO, MiB/s: ";
    static final String COMPRESSED = "Broker: warm replay of compressed and encrypted JSON, MiB/s";
    static final String PLAIN = "plain topic";
    static final int SCALE = 10;
    static final String SCALED = ", " + SCALE + "× the data";

    private static final String MIXED_BUFFERS = "Broker with Kafka's socket buffer in only the %s: warm replay, ";

    /** Measures cold and warm replays on the cheap store, with the system's socket buffers. */
    void cheapStore(BrokerRun brokerRun, Contestant contestant, List<Backlog> backlogs) throws Exception {
        for (Backlog backlog : backlogs) {
            ReplayRows.BROKER.measure(brokerRun.server(), contestant, backlog, passes, results);
        }
        ProcessMemory.recordSidecar(results, contestant.backend, "replaying, cold and warm", "VmHWM");
    }

    /** Measures the same replays on a broker and a consumer that have Kafka's default socket buffers. */
    void kafkaBuffers(BrokerRun brokerRun, Contestant contestant, List<Backlog> backlogs) throws Exception {
        for (Backlog backlog : backlogs) {
            ReplayRows.KAFKA_BUFFERS.measure(brokerRun.server(), contestant, backlog, passes, results);
        }
    }

    /** Measures a warm backlog with Kafka's default buffer on one side only, to show which setting matters. */
    void mixedBuffers(BrokerRun brokerRun, Backlog backlog) throws Exception {
        boolean isInBroker = brokerRun.buffers == SocketBuffers.KAFKA;
        Server server = brokerRun.server().withConsumerBuffers(isInBroker ? SocketBuffers.SYSTEM : SocketBuffers.KAFKA);
        Server.Warm warm = server.replayWarm(backlog, passes);
        String row = MIXED_BUFFERS.formatted(isInBroker ? "broker" : "consumer");
        results.add(row + "MiB/s: " + backlog, ColdlogBackend.NAME, warm.rate());
        results.add(row + "CPU seconds per GiB: " + backlog, ColdlogBackend.NAME, warm.cpuPerGib());
    }

    /** Compares warm replays of the same records from a compressed and encrypted topic, and from a plain one. */
    void compressed(BrokerRun brokerRun, Backlog compressed, Backlog plain) throws Exception {
        Server server = brokerRun.server();
        double storedShare = server.replay(compressed).downloadedShare();
        if (storedShare > 0.5) {
            throw new AssertionError(compressed.name() + " is not compressed: it is " + storedShare + " of its size");
        }
        results.add("Compression ratio of the JSON", ColdlogBackend.NAME, 1 / storedShare);
        server.replay(plain).requireDownloaded();
        server.replay(compressed);
        server.replay(plain);
        List<Server.Warm> warm = server.replayWarm(List.of(compressed, plain), passes);
        String cpu = COMPRESSED.replace("MiB/s", "CPU seconds per GiB");
        results.add(COMPRESSED, ColdlogBackend.NAME, warm.get(0).rate());
        results.add(COMPRESSED, PLAIN, warm.get(1).rate());
        results.add(cpu, ColdlogBackend.NAME, warm.get(0).cpuPerGib());
        results.add(cpu, PLAIN, warm.get(1).cpuPerGib());
    }

    /** Measures cold replays from MinIO behind the proxy. {@code label} is appended to each measurement's name. */
    void highLatency(Contestant contestant, List<Backlog> backlogs, String label) throws Exception {
        contestant.withBroker(Minio.HIGH_LATENCY, SocketBuffers.SYSTEM, brokerRun -> {
            for (Backlog backlog : backlogs) {
                Timing cold = brokerRun.replayCold(backlog);
                results.add(COLD_HIGH_LATENCY + backlog + label, contestant.name(), cold.rate());
                results.add(COLD_HIGH_LATENCY_CPU + backlog + label, contestant.name(), cold.cpuPerGib());
                results.add(
                        GETS + backlog + label,
                        contestant.name(),
                        cold.perGib(cold.traffic().gets()));
            }
            ProcessMemory.recordSidecar(results, contestant.backend, "replaying, cold" + label, "VmHWM");
        });
    }

    /** Measures cold replays from MinIO on loopback. */
    void lowLatency(Contestant contestant, List<Backlog> backlogs) throws Exception {
        contestant.withBroker(Minio.LOW_LATENCY, SocketBuffers.SYSTEM, brokerRun -> {
            for (Backlog backlog : backlogs) {
                results.add(
                        COLD_LOW_LATENCY + backlog,
                        contestant.name(),
                        brokerRun.replayCold(backlog).rate());
            }
        });
    }
}
