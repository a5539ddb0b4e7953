package io.coldlog.bench;

import static io.coldlog.bench.Role.COLDLOG;
import static io.coldlog.bench.Role.LOCAL_DISK;
import static io.coldlog.bench.Role.NO_COST;
import static io.coldlog.bench.Role.PEER;
import static io.coldlog.bench.Role.RELEASED;
import static io.coldlog.bench.Role.TUNED_PEER;

import java.util.Locale;
import java.util.Set;

/** A part of the benchmark that can be selected. The comment at the top of scripts/bench describes each. */
enum Part {
    UPLOAD(COLDLOG, PEER, TUNED_PEER),
    REPLAY(COLDLOG, PEER, TUNED_PEER, NO_COST, LOCAL_DISK),
    COMPRESSED(COLDLOG),
    BUFFERS(COLDLOG, TUNED_PEER, NO_COST),
    MINIO(COLDLOG, PEER, TUNED_PEER),
    LOOPBACK(COLDLOG, PEER, TUNED_PEER),
    FIRST_RECORD(COLDLOG, PEER, TUNED_PEER, RELEASED),
    SEEKS(COLDLOG, PEER, TUNED_PEER),
    ENDPOINT(COLDLOG, LOCAL_DISK),
    ENDPOINT_MINIO(COLDLOG),
    COMMANDS,
    PRODUCER,
    MIRROR,
    CDC,
    DELETION,
    BACKUP,
    RESTORE,
    SCALE;

    /** The contestants that run this part on their own archives. The other parts set up their own servers. */
    final Set<Role> roles;

    Part(Role... roles) {
        this.roles = Set.of(roles);
    }

    /** Returns the part's name on the command line. */
    @Override
    public String toString() {
        return name().toLowerCase(Locale.ROOT).replace('_', '-');
    }
}
