package io.coldlog.harness;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** One broker, its sidecar on a Unix socket, and their archive, in a temporary directory. */
public final class SingleBrokerStack implements AutoCloseable {
    private final Path dir;
    private final Path logs;
    private Archive archive;
    private Broker broker;
    private Sidecar sidecar;

    /** Creates the stack without starting it. {@code run} names the directory for the servers' logs. */
    public SingleBrokerStack(String run) throws IOException {
        logs = Project.logs(run);
        Dirs.delete(logs);
        dir = Files.createTempDirectory("coldlog").toRealPath();
    }

    /** Starts the broker and then the sidecar, so that every run shows that a broker starts without its sidecar. */
    public void start(String kafkaVersion, String storeKind) throws Exception {
        start(kafkaVersion, storeKind, Broker.coldlogSettings("unix:" + socket()));
    }

    /** Starts the broker with these storage plugin settings, and then the sidecar. */
    public void start(String kafkaVersion, String storeKind, Map<String, String> plugin) throws Exception {
        archive = new Archive(Store.of(storeKind, dir), dir);
        sidecar = new Sidecar(archive, dir.resolve("sidecar"), logs.resolve("sidecar.log"));
        startNewCluster(kafkaVersion, plugin);
    }

    /** Starts a newly formatted broker, and then the sidecar. */
    public void startNewCluster(String kafkaVersion, Map<String, String> plugin) throws Exception {
        broker = new Broker(kafkaVersion, dir.resolve("broker"), logs.resolve("broker.log"), plugin);
        broker.start();
        startSidecar();
    }

    /** Starts or restarts the sidecar on the broker's socket, with access to the broker's log directory. */
    public void startSidecar() throws Exception {
        sidecar.start("unix:" + socket(), List.of(broker.logDir()));
    }

    /** Starts a replay endpoint over the archive. */
    public Endpoint startEndpoint() throws Exception {
        return new Endpoint(archive, Files.createTempDirectory(dir, "endpoint"), logs.resolve("endpoint.log")).start();
    }

    /** Stops the broker and the sidecar, and keeps the archive. */
    public void stopServers() throws Exception {
        broker.stop();
        sidecar.kill();
    }

    /** Kills the broker and the sidecar, and deletes the broker's disk. */
    public void destroyBroker() throws IOException {
        broker.close();
        sidecar.kill();
        Dirs.delete(dir.resolve("broker"));
        Files.move(logs.resolve("broker.log"), logs.resolve("destroyed-broker.log"));
    }

    public Path socket() {
        return dir.resolve("coldlog.sock");
    }

    public Path dir() {
        return dir;
    }

    public Path logs() {
        return logs;
    }

    public Archive archive() {
        return archive;
    }

    public Broker broker() {
        return broker;
    }

    public Sidecar sidecar() {
        return sidecar;
    }

    @Override
    public void close() throws IOException {
        if (broker != null) {
            broker.close();
        }
        if (sidecar != null) {
            sidecar.close();
        }
        Dirs.delete(dir);
    }
}
