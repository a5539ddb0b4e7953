package io.coldlog.bench;

import java.util.Map;
import java.util.Optional;

/** A way for the broker to keep its old segments. */
interface Contestant {
    Map<String, String> UNTIERED = Map.of("remote.log.storage.system.enable", "false");

    String name();

    /** Begins a new archive. */
    default void reset() throws Exception {}

    /** Starts with empty caches, and gives the broker's settings. */
    Map<String, String> start(String endpoint) throws Exception;

    default Optional<ProcessHandle> sidecar() {
        return Optional.empty();
    }

    /** Once the broker has stopped. */
    void stop() throws Exception;
}
