package io.coldlog.harness;

import static java.util.stream.Collectors.joining;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.Uuid;

/**
 * A newly formatted Kafka cluster with one controller. Its brokers are numbered from 1, and each has two log
 * directories and a sidecar.
 */
public final class Cluster implements AutoCloseable {
    /** The remote log metadata manager that a broker uses: Kafka's built-in one or coldlog's. */
    public enum MetadataManager {
        KAFKA,
        COLDLOG;

        /** Returns the broker settings for this metadata manager and coldlog's storage manager. */
        public Map<String, String> settings(String address) {
            return this == KAFKA ? Broker.coldlogSettings(address) : Broker.settingsWithMetadataManager(address);
        }
    }

    private static final int CONTROLLER_ID = 100;
    /** The sidecars' cache settings, which are small so that reads go to the store. */
    private static final String SMALL_CACHE = "[cache]\nmemory = '8MiB'\ndisk = '8MiB'\n";

    private final Uuid id = Uuid.randomUuid();
    private final String controllerAddress = Ports.reserve();
    private final Path dir = Files.createTempDirectory("coldlog").toRealPath();
    private final Path logs;
    private final int replication;
    private final Map<String, String> nodeSettings;
    private final Path binary;
    private final Archive archive;
    private final Broker controller;
    private final List<Broker> brokers = new ArrayList<>();
    private final List<Sidecar> sidecars = new ArrayList<>();
    /** The number of the one sidecar that has no {@code --log-dir}, or 0. */
    private int sidecarWithoutLogDirs;

    /**
     * Creates the cluster without starting it.
     *
     * @param run the name of the directory for the servers' logs
     * @param replication the replication factor of Kafka's internal topics
     */
    public Cluster(String run, Store store, int replication) throws Exception {
        this(run, store, replication, Map.of(), Project.binary());
    }

    /** Creates the cluster with extra settings for every node, and a chosen build of {@code coldlog}. */
    public Cluster(String run, Store store, int replication, Map<String, String> nodeSettings, Path binary)
            throws Exception {
        this.nodeSettings = nodeSettings;
        this.binary = binary;
        this.replication = replication;
        logs = Project.logs(run);
        Dirs.delete(logs);
        archive = new Archive(store, dir, binary);
        Map<String, String> role = role(CONTROLLER_ID, "controller", "CONTROLLER://" + controllerAddress);
        controller = node("controller", role, Map.of());
    }

    /** Adds a stopped broker and starts its sidecar, which reaches the archive through {@code store}. */
    public Broker add(MetadataManager manager, Store store) throws Exception {
        int number = brokers.size() + 1;
        Path home = dir.resolve("broker" + number);
        Map<String, String> role = role(number, "broker", "PLAINTEXT://" + Ports.reserve());
        role.put("log.dirs", home.resolve("log") + "," + home.resolve("log2"));
        brokers.add(node("broker" + number, role, settings(number, manager)));
        Archive sidecarArchive = new Archive(store, dir.resolve("sidecar" + number), binary);
        sidecarArchive.configure(SMALL_CACHE);
        sidecars.add(new Sidecar(
                sidecarArchive, dir.resolve("sidecar" + number), logs.resolve("sidecar" + number + ".log")));
        startSidecar(number);
        return broker(number);
    }

    /** Starts every node that is not running, in parallel. */
    public void start() throws Exception {
        List<Broker> stopped = new ArrayList<>(brokers);
        stopped.add(0, controller);
        stopped.removeIf(Broker::isRunning);
        for (Broker node : stopped) {
            node.launch();
        }
        for (Broker node : stopped) {
            node.awaitStarted();
        }
    }

    /** Starts a broker's sidecar, and kills it first if it is running. */
    public void startSidecar(int number) throws Exception {
        sidecar(number)
                .start(
                        socket(number),
                        number == sidecarWithoutLogDirs
                                ? List.of()
                                : broker(number).logDirs());
    }

    /** Restarts sidecars so that only this one has no {@code --log-dir}, and must rely on the plugin's reports. */
    public void runSidecarWithoutLogDirs(int number) throws Exception {
        int before = sidecarWithoutLogDirs;
        sidecarWithoutLogDirs = number;
        if (before != 0) {
            startSidecar(before);
        }
        startSidecar(number);
    }

    public Map<String, String> settings(int number, MetadataManager manager) {
        return manager.settings(socket(number));
    }

    public Broker broker(int number) {
        return brokers.get(number - 1);
    }

    public List<Broker> brokers() {
        return List.copyOf(brokers);
    }

    public Sidecar sidecar(int number) {
        return sidecars.get(number - 1);
    }

    public Archive archive() {
        return archive;
    }

    public String bootstrap() {
        return brokers.stream().map(Broker::bootstrap).collect(joining(","));
    }

    private String socket(int number) {
        return "unix:" + dir.resolve(number + ".sock");
    }

    private Broker node(String name, Map<String, String> role, Map<String, String> settings) throws Exception {
        return new Broker(Project.kafkaVersion(), dir.resolve(name), logs.resolve(name + ".log"), id, role, settings);
    }

    private Map<String, String> role(int number, String role, String listener) {
        Map<String, String> settings = new HashMap<>(Map.of(
                "node.id",
                String.valueOf(number),
                "process.roles",
                role,
                "listeners",
                listener,
                "controller.quorum.voters",
                CONTROLLER_ID + "@" + controllerAddress,
                "broker.heartbeat.interval.ms",
                "500",
                "auto.leader.rebalance.enable",
                "false",
                "replica.fetch.backoff.ms",
                "200",
                "replica.fetch.wait.max.ms",
                "200"));
        for (String topic :
                List.of("offsets.topic", "transaction.state.log", "rlmm.config.remote.log.metadata.topic")) {
            settings.put(topic + ".replication.factor", String.valueOf(replication));
        }
        settings.putAll(nodeSettings);
        return settings;
    }

    /** Kills every process with SIGKILL, and deletes their data directories. */
    @Override
    public void close() throws IOException {
        brokers.forEach(Broker::close);
        controller.close();
        sidecars.forEach(Sidecar::close);
        Dirs.delete(dir);
    }
}
