package io.coldlog.bench;

import java.util.Map;

/** The baseline with no tiering: the broker keeps every segment on its own disk. */
final class LocalDisk implements Backend {
    @Override
    public String name() {
        return Results.LOCAL;
    }

    @Override
    public Map<String, String> start(String endpoint) {
        return UNTIERED;
    }

    @Override
    public void stop() {}
}
