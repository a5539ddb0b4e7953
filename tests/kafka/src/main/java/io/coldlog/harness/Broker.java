package io.coldlog.harness;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.Uuid;

/** An unmodified Kafka node that runs as a child process on loopback. */
public final class Broker implements AutoCloseable {
    private final String version;
    private final Path dir;
    private final Path log;
    private final Path config;
    private final Properties properties = new Properties();
    private final String bootstrap;
    private final Uuid cluster;
    /** The JVM flags. They start faster than Kafka's defaults, and leave more CPU for the sidecar. */
    private List<String> jvmFlags = List.of("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1");

    private String logLevel = "INFO";
    private ChildProcess process;
    private int launchedAt;
    private Admin admin;

    /** Creates a single-node cluster that is its own KRaft controller. {@code settings} override the defaults. */
    public Broker(String version, Path dir, Path log, Map<String, String> settings) throws Exception {
        this(version, dir, log, Uuid.randomUuid(), singleNodeRole(), settings);
    }

    /** Writes the configuration and formats the log directories. {@link #configure} keeps {@code fixedSettings}. */
    Broker(
            String version,
            Path dir,
            Path log,
            Uuid cluster,
            Map<String, String> fixedSettings,
            Map<String, String> settings)
            throws Exception {
        this.version = version;
        this.dir = Files.createDirectories(dir);
        this.log = log;
        this.cluster = cluster;
        config = dir.resolve("server.properties");
        try (var defaults = Broker.class.getResourceAsStream("broker.properties")) {
            properties.load(defaults);
        }
        properties.put("log.dirs", logDir().toString());
        properties.putAll(fixedSettings);
        bootstrap = properties.getProperty("listeners").replaceAll("^\\w+://|,.*", "");
        configure(settings);
        format();
    }

    /** Empties the log dirs of a stopped broker, and formats them under the same cluster id as before. */
    public void format() throws Exception {
        for (Path logDir : logDirs()) {
            Dirs.delete(logDir);
        }
        java("kafka.tools.StorageTool", "format", "--cluster-id=" + cluster, "--config", config.toString())
                .awaitSuccess();
    }

    private static Map<String, String> singleNodeRole() throws IOException {
        String controller = Ports.reserve();
        return Map.of(
                "listeners", "PLAINTEXT://" + Ports.reserve() + ",CONTROLLER://" + controller,
                "controller.quorum.voters", "1@" + controller);
    }

    /** Replaces the broker's extra settings from its next start. Any listeners in them are added to its own. */
    public void configure(Map<String, String> settings) throws IOException {
        Properties all = new Properties();
        all.putAll(properties);
        all.putAll(settings);
        if (settings.containsKey("listeners")) {
            all.put("listeners", properties.get("listeners") + "," + settings.get("listeners"));
        }
        try (var out = Files.newOutputStream(config)) {
            all.store(out, null);
        }
    }

    /** Sets the JVM flags for the broker's next start. */
    public void useJvmFlags(List<String> flags) {
        jvmFlags = flags;
    }

    /** Makes every logger write at the level DEBUG from the broker's next start. */
    public void logAtDebugLevel() {
        logLevel = "DEBUG";
    }

    /** Returns the settings that load the packaged storage manager and point it at a sidecar. */
    public static Map<String, String> coldlogSettings(String address) {
        return Map.of(
                "remote.log.storage.manager.class.name",
                "io.coldlog.kafka.ColdlogStorageManager",
                "remote.log.storage.manager.class.path",
                Project.pluginJar().toString(),
                "rsm.config.address",
                address);
    }

    /** Returns the settings that load both coldlog's storage manager and its metadata manager. */
    public static Map<String, String> settingsWithMetadataManager(String address) {
        return settingsWithMetadataManager(address, Project.pluginJar());
    }

    /** Returns the settings that load both managers from another build of the plugin. */
    public static Map<String, String> settingsWithMetadataManager(String address, Path jar) {
        Map<String, String> settings = new HashMap<>(coldlogSettings(address));
        settings.put("remote.log.storage.manager.class.path", jar.toString());
        settings.put("remote.log.metadata.manager.class.name", "io.coldlog.kafka.ColdlogMetadataManager");
        settings.put("remote.log.metadata.manager.class.path", jar.toString());
        settings.put("rlmm.config.address", address);
        return settings;
    }

    /** Starts the broker, and waits until it is serving. */
    public void start() throws Exception {
        launch();
        awaitStarted();
    }

    void launch() throws IOException {
        launchedAt = logMark();
        process = java("kafka.Kafka", config.toString());
    }

    void awaitStarted() throws Exception {
        awaitLog(launchedAt, "Kafka Server started");
    }

    /** Shuts the broker down gracefully. */
    public void stop() throws Exception {
        closeAdmin();
        process.stopJvm();
    }

    /** Shuts the broker down gracefully, and starts it with these extra settings in place of the previous ones. */
    public void restart(Map<String, String> settings) throws Exception {
        stop();
        configure(settings);
        start();
    }

    public int id() {
        return Integer.parseInt(properties.getProperty("node.id"));
    }

    public String clusterId() {
        return cluster.toString();
    }

    public ProcessHandle process() {
        return process.handle();
    }

    public boolean isRunning() {
        return process != null && process.isAlive();
    }

    public String bootstrap() {
        return bootstrap;
    }

    /** Returns an admin client for this broker, which is closed when the broker stops. */
    public synchronized Admin admin() {
        if (admin == null) {
            admin = Admin.create(Map.of("bootstrap.servers", bootstrap, "metadata.max.age.ms", "1000"));
        }
        return admin;
    }

    private synchronized void closeAdmin() {
        if (admin != null) {
            admin.close(Duration.ZERO);
        }
        admin = null;
    }

    public List<Path> logDirs() {
        return Stream.of(properties.getProperty("log.dirs").split(","))
                .map(Path::of)
                .toList();
    }

    public Path logDir() {
        return dir.resolve("log");
    }

    /** Returns the current length of the broker's application log, for {@link #logSince} and {@link #awaitLog}. */
    public int logMark() throws IOException {
        return process == null ? 0 : process.log().length();
    }

    /** Returns the text that the broker has logged since {@code mark}. */
    public String logSince(int mark) throws IOException {
        return process.log().substring(mark);
    }

    /** Waits until the broker has logged {@code text} since {@code mark}. */
    public void awaitLog(int mark, String text) throws Exception {
        process.await("the broker to log '" + text + "'", () -> logSince(mark).contains(text));
    }

    private ChildProcess java(String mainClass, String... args) throws IOException {
        Path logging = dir.resolve("log4j2.properties");
        try (var resource = Broker.class.getResourceAsStream("broker-log4j2.properties")) {
            Files.write(logging, resource.readAllBytes());
        }
        ProcessBuilder builder = new ProcessBuilder(
                Project.brokerJava(), "-Dlog4j2.configurationFile=" + logging.toUri(), "-Djava.io.tmpdir=" + dir);
        builder.command().add("-Dharness.log.level=" + logLevel);
        builder.command().addAll(jvmFlags);
        builder.command().addAll(List.of("-cp", Project.brokerClassPath(version), mainClass));
        builder.command().addAll(List.of(args));
        return new ChildProcess(mainClass, builder, log);
    }

    /** Kills the broker with SIGKILL. It can be started again. */
    @Override
    public void close() {
        closeAdmin();
        if (process != null) {
            process.kill();
        }
    }
}
