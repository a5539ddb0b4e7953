package io.coldlog.bench;

import java.net.URISyntaxException;
import java.nio.file.Path;
import java.util.Map;

/** The {@link NoCostStorageManager}, run with Kafka's metadata manager, which answers from the broker's heap. */
record NoCostBackend(BenchEnvironment environment) implements Backend {
    static final String NAME = "no-cost";

    @Override
    public String name() {
        return NAME;
    }

    @Override
    public Map<String, String> start(String endpoint) throws URISyntaxException {
        Path classes = Path.of(
                getClass().getProtectionDomain().getCodeSource().getLocation().toURI());
        return Map.of(
                // The class is named, since only the broker has the interface that it implements.
                "remote.log.storage.manager.class.name", "io.coldlog.bench.NoCostStorageManager",
                "remote.log.storage.manager.class.path", classes.toString(),
                "rsm.config.dir", environment.dir.resolve(NAME).toString());
    }

    @Override
    public void stop() {}
}
