package io.coldlog.bench;

import java.util.Map;

/** The broker with no tiering. */
final class LocalDisk implements Contestant {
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
