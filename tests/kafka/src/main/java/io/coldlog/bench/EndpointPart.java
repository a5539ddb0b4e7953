package io.coldlog.bench;

import io.coldlog.harness.Endpoint;
import java.util.List;
import java.util.Map;

/** {@code coldlog replay} beside a broker with coldlog, on one archive. The broker is stopped while the other serves. */
record EndpointPart(Stage stage, Results results) {
    static final String COLD_FAR = "Endpoint, cold, far, MiB/s: ";
    static final String COLD_NEAR = "Endpoint, cold, near, MiB/s: ";
    static final String CPU = "Endpoint's CPU, s a GiB: cold replay, ";
    static final String MEMORY = "Endpoint's memory, MiB: ";
    static final String BROKER = "broker with coldlog";

    void run(Backlog one, Backlog eight, int runs) throws Exception {
        List<Backlog> backlogs = List.of(one, eight);
        Coldlog coldlog = new Coldlog(stage, "");
        Turn uploads = Turn.first(stage, coldlog, Minio.NEAR, List.of());
        for (Backlog backlog : backlogs) {
            uploads.archive(backlog);
        }
        uploads.end();
        for (int run = 0; run < runs; run++) {
            throughBroker(coldlog, backlogs);
            far(coldlog, backlogs);
            near(coldlog, backlogs);
            crowd(coldlog, eight);
        }
    }

    private void throughBroker(Coldlog coldlog, List<Backlog> backlogs) throws Exception {
        Turn turn = new Turn(stage, coldlog, Minio.FAR).warmUp();
        for (Backlog backlog : backlogs) {
            addFar(BROKER, backlog, turn.replayCold(backlog));
        }
        turn.end();
    }

    private void far(Coldlog coldlog, List<Backlog> backlogs) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(Minio.FAR)) {
            Reads.warmUp(endpoint.address(), stage.warmUp);
            for (Backlog backlog : backlogs) {
                addFar(Coldlog.NAME, backlog, replayCold(endpoint, backlog));
            }
            results.add(MEMORY + "replaying", Coldlog.NAME, Memory.of(endpoint.process(), "VmHWM"));
        }
    }

    private void near(Coldlog coldlog, List<Backlog> backlogs) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(Minio.NEAR)) {
            Reads.warmUp(endpoint.address(), stage.warmUp);
            for (Backlog backlog : backlogs) {
                results.add(
                        COLD_NEAR + backlog,
                        Coldlog.NAME,
                        replayCold(endpoint, backlog).rate());
            }
        }
    }

    private void crowd(Coldlog coldlog, Backlog backlog) throws Exception {
        try (Endpoint endpoint = coldlog.startReplay(Minio.FAR)) {
            Crowd.read(endpoint.address(), backlog, stage.logs.resolve("crowd.log"));
            results.add(MEMORY + Crowd.CONSUMERS + " consumers", Coldlog.NAME, Memory.of(endpoint.process(), "VmHWM"));
        }
    }

    private Timing replayCold(Endpoint endpoint, Backlog backlog) throws Exception {
        try (var reads = new Reads(endpoint.address(), backlog, Map.of())) {
            return Timing.of(backlog.logBytes(stage.snapshot), List.of(endpoint.process()), reads::replay)
                    .downloaded();
        }
    }

    private void addFar(String server, Backlog backlog, Timing cold) {
        results.add(COLD_FAR + backlog, server, cold.rate());
        results.add(CPU + backlog, server, cold.perGib(cold.cpuSeconds()));
    }
}
