package io.coldlog.bench;

import java.util.List;

/** Uploads, and cold and warm replays. */
record ReplayPart(Stage stage, Results results) {
    static final String UPLOAD = "Upload, far, MiB/s: ";
    static final String COLD_FAR = "Replay, cold, far, MiB/s: ";
    static final String COLD_NEAR = "Replay, cold, near, MiB/s: ";
    static final String WARM = "Replay, warm, MiB/s: ";
    static final String CPU = "CPU, s a GiB: ";
    static final String GETS = "GETs a GiB of replay: ";
    static final String MEMORY = "Sidecar's memory, MiB: ";
    static final int SCALE = 10;
    static final String SCALED = ", " + SCALE + "× the size";

    /** Leaves the backlogs archived, and gone from the broker. {@code label} follows each measure's name. */
    void far(Contestant contestant, List<Backlog> backlogs, String label) throws Exception {
        Turn turn = Turn.first(stage, contestant, Minio.FAR, backlogs);
        String name = contestant.name();
        for (Backlog backlog : backlogs) {
            Timing upload = turn.upload(backlog);
            results.add(UPLOAD + backlog + label, name, upload.rate());
            results.add(CPU + "upload, " + backlog + label, name, upload.perGib(upload.cpuSeconds()));
            turn.dropLocal(backlog);
        }
        memory(contestant, "uploading" + label, "VmHWM");
        // Longer than the sidecar keeps its buffers.
        Thread.sleep(2000);
        memory(contestant, "idle after the uploads" + label, "VmRSS");
        turn.warmUp();
        for (Backlog backlog : backlogs) {
            Timing cold = turn.replayCold(backlog);
            results.add(COLD_FAR + backlog + label, name, cold.rate());
            results.add(CPU + "cold replay, " + backlog + label, name, cold.perGib(cold.cpuSeconds()));
            results.add(GETS + backlog + label, name, cold.perGib(cold.traffic().gets()));
            // A scaled backlog is larger than the cache.
            if (label.isEmpty()) {
                Timing warm = turn.replay(backlog);
                if (warm.traffic().sentBytes() > warm.bytes() / 10) {
                    throw new AssertionError("the cache of " + name + " does not hold " + backlog.name());
                }
                results.add(WARM + backlog, name, warm.rate());
            }
        }
        memory(contestant, "replaying" + label, "VmHWM");
        turn.end();
    }

    /** Of what {@link #far} archived. */
    void near(Contestant contestant, List<Backlog> backlogs) throws Exception {
        Turn turn = new Turn(stage, contestant, Minio.NEAR).warmUp();
        for (Backlog backlog : backlogs) {
            results.add(
                    COLD_NEAR + backlog,
                    contestant.name(),
                    turn.replayCold(backlog).rate());
        }
        turn.end();
    }

    void local(List<Backlog> backlogs) throws Exception {
        stage.reset();
        Turn turn = new Turn(stage, new LocalDisk(), Minio.NEAR).warmUp();
        for (Backlog backlog : backlogs) {
            // The first pass brings the files into the page cache.
            turn.replay(backlog);
            results.add(WARM + backlog, Results.LOCAL, turn.replay(backlog).rate());
        }
        turn.end();
    }

    void memory(Contestant contestant, String when, String field) throws Exception {
        if (contestant.sidecar().isPresent()) {
            results.add(
                    MEMORY + when,
                    contestant.name(),
                    Memory.of(contestant.sidecar().get(), field));
        }
    }
}
