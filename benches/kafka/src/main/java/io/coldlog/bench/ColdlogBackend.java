package io.coldlog.bench;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Sidecar;
import io.coldlog.harness.Store;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/** coldlog as {@code coldlog init} sets it up: both plugins, a Unix socket and default settings. */
final class ColdlogBackend implements Backend {
    static final String NAME = "coldlog";

    private final BenchEnvironment environment;
    private final Path dir;
    private final String extraConfig;
    private Store store;
    private Sidecar sidecar;

    /** Creates the backend. {@code extraConfig} is TOML that is added to the sidecar's configuration. */
    ColdlogBackend(BenchEnvironment environment, String extraConfig) {
        this.environment = environment;
        this.extraConfig = extraConfig;
        dir = environment.dir.resolve("coldlog");
    }

    @Override
    public String name() {
        return NAME;
    }

    @Override
    public void reset() {
        store = Store.of("s3", dir);
    }

    @Override
    public Map<String, String> start(String endpoint) throws Exception {
        sidecar = new Sidecar(archive(endpoint), dir, environment.logs.resolve("sidecar.log"));
        String address = sidecar.start("unix:" + dir.resolve("coldlog.sock"), List.of(environment.broker.logDir()));
        return Broker.settingsWithMetadataManager(address);
    }

    /** Starts a replay endpoint in place of the sidecar, with empty caches. */
    Endpoint startReplay(String storeEndpoint) throws Exception {
        Path endpointDir = environment.dir.resolve("endpoint");
        Dirs.delete(endpointDir);
        return new Endpoint(archive(storeEndpoint), endpointDir, environment.logs.resolve("endpoint.log")).start();
    }

    private Archive archive(String endpoint) throws Exception {
        Archive archive = new Archive(store.via(endpoint), dir);
        archive.configure(extraConfig);
        return archive;
    }

    @Override
    public Optional<ProcessHandle> sidecar() {
        return Optional.of(sidecar.process());
    }

    @Override
    public void stop() throws IOException {
        sidecar.kill();
        Dirs.delete(dir);
    }
}
