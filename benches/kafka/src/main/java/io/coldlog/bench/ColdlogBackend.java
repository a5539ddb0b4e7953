package io.coldlog.bench;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Endpoint;
import io.coldlog.harness.Project;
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

    /** A {@code coldlog} binary and its plugin. */
    record Build(Path binary, Path jar) {}

    private final BenchEnvironment environment;
    private final String name;
    private final Build build;
    private final Path dir;
    private final String extraConfig;
    private Store store;
    private Sidecar sidecar;

    /** Creates the backend for the build under test. {@code extraConfig} is TOML for the sidecar's configuration. */
    ColdlogBackend(BenchEnvironment environment, String extraConfig) {
        this(environment, NAME, new Build(Project.binary(), Project.pluginJar()), extraConfig);
    }

    ColdlogBackend(BenchEnvironment environment, String name, Build build, String extraConfig) {
        this.environment = environment;
        this.name = name;
        this.build = build;
        this.extraConfig = extraConfig;
        dir = environment.dir.resolve(name);
    }

    /** Writes a new key, and returns the configuration that compresses and encrypts one backlog. */
    static String compressAndEncrypt(BenchEnvironment environment, Backlog backlog) throws IOException {
        return Archive.newKey(environment.dir, "main") + """
                [[topics]]
                match = '%s'
                compression = 'zstd'
                encryption_key = 'main'
                """.formatted(backlog.name());
    }

    @Override
    public String name() {
        return name;
    }

    @Override
    public void reset() {
        store = Store.of("s3", dir);
    }

    @Override
    public Map<String, String> start(String endpoint) throws Exception {
        sidecar = new Sidecar(archive(endpoint), dir, environment.logs.resolve(name + "-sidecar.log"));
        String address = sidecar.start("unix:" + dir.resolve("coldlog.sock"), List.of(environment.broker.logDir()));
        return Broker.settingsWithMetadataManager(address, build.jar());
    }

    /** Starts a replay endpoint in place of the sidecar, with empty caches. */
    Endpoint startReplay(String storeEndpoint) throws Exception {
        return new Endpoint(archive(storeEndpoint), endpointDir(), environment.logs.resolve("endpoint.log"))
                .start("--allow-anonymous");
    }

    /** Frees the disk space of an endpoint that has stopped. */
    void deleteReplayCache() throws IOException {
        Dirs.delete(endpointDir());
    }

    private Path endpointDir() {
        return environment.dir.resolve("endpoint");
    }

    private Archive archive(String endpoint) throws Exception {
        Archive archive = new Archive(store.via(endpoint), dir, build.binary());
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
