package io.coldlog.bench;

/**
 * The rows of a cold pass over a backlog on the cheap store, a second pass, and the warm passes that follow.
 *
 * @param prefix the start of each row's name, which says what serves the consumer
 */
record ReplayRows(String prefix) {
    static final ReplayRows BROKER = new ReplayRows("Broker: ");
    static final ReplayRows KAFKA_BUFFERS = new ReplayRows("Broker with Kafka's socket buffers: ");
    static final ReplayRows ENDPOINT = new ReplayRows("Endpoint: ");

    String cold() {
        return prefix + "cold replay from the cheap store, MiB/s: ";
    }

    String warm() {
        return prefix + "warm replay, MiB/s: ";
    }

    String warmCpu() {
        return prefix + "warm replay, CPU seconds per GiB: ";
    }

    String warmDownloads() {
        return prefix + "warm replay, MiB downloaded in all passes: ";
    }

    /** Measures the rows. A cache may keep only what is read twice, so two passes precede the warm ones. */
    void measure(Server server, Contestant contestant, Backlog backlog, int passes, Results results) throws Exception {
        String name = contestant.name();
        Timing cold = server.replay(backlog);
        Timing second = server.replay(backlog);
        if (contestant.role != Role.LOCAL_DISK) {
            results.add(cold() + backlog, name, cold.rate());
            results.add(
                    prefix + "cold replay from the cheap store, CPU seconds per GiB: " + backlog,
                    name,
                    cold.cpuPerGib());
            results.add(prefix + "second pass, MiB/s: " + backlog, name, second.rate());
        }
        Server.Warm warm = server.replayWarm(backlog, passes);
        results.add(warm() + backlog, name, warm.rate());
        results.add(warmCpu() + backlog, name, warm.cpuPerGib());
        if (contestant.role.usesStore()) {
            cold.requireDownloaded().requireCheapStore();
            results.add(
                    prefix + "second pass, bytes downloaded per byte read: " + backlog, name, second.downloadedShare());
            results.add(warmDownloads() + backlog, name, warm.downloadedMib());
        }
    }
}
