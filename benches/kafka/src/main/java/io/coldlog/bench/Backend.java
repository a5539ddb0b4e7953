package io.coldlog.bench;

import java.util.Map;
import java.util.Optional;

/** A place where the broker keeps its old segments: coldlog, another storage plugin, or the local disk. */
interface Backend {
    Map<String, String> UNTIERED = Map.of("remote.log.storage.system.enable", "false");

    /** Returns the name that appears in the report. */
    String name();

    /** Switches to a new, empty archive. */
    default void reset() throws Exception {}

    /** Starts the backend with empty caches, and returns the broker settings that use it. */
    Map<String, String> start(String endpoint) throws Exception;

    /** Returns the backend's separate process, if it has one, so that its CPU and memory are measured. */
    default Optional<ProcessHandle> sidecar() {
        return Optional.empty();
    }

    /** Stops the backend and removes its caches. Call this after the broker has stopped. */
    void stop() throws Exception;
}
