package io.coldlog.harness;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.Uuid;

/** An unmodified Kafka broker as its own process, and its own KRaft controller, on loopback. */
public final class Broker implements AutoCloseable {
    private final String version;
    private final Path dir;
    private final Path log;
    private final Path config;
    private final Properties properties = new Properties();
    private final String bootstrap;
    private Child process;
    private Admin admin;

    /** Writes the configuration and formats the log dir. {@code settings} win over the defaults. */
    public Broker(String version, Path dir, Path log, Map<String, String> settings) throws Exception {
        this.version = version;
        this.dir = Files.createDirectories(dir);
        this.log = log;
        config = dir.resolve("server.properties");

        try (var defaults = Broker.class.getResourceAsStream("broker.properties")) {
            properties.load(defaults);
        }
        InetAddress loopback = InetAddress.getByName("127.0.0.1");
        try (var forClients = new ServerSocket(0, 1, loopback);
                var forController = new ServerSocket(0, 1, loopback)) {
            bootstrap = "127.0.0.1:" + forClients.getLocalPort();
            String controller = "127.0.0.1:" + forController.getLocalPort();
            properties.put("listeners", "PLAINTEXT://" + bootstrap + ",CONTROLLER://" + controller);
            properties.put("controller.quorum.voters", "1@" + controller);
        }
        properties.put("log.dirs", logDir().toString());
        configure(settings);
        java("kafka.tools.StorageTool", "format", "--cluster-id=" + Uuid.randomUuid(), "--config", config.toString())
                .awaitSuccess();
    }

    private void configure(Map<String, String> settings) throws IOException {
        Properties all = new Properties();
        all.putAll(properties);
        all.putAll(settings);
        try (var out = Files.newOutputStream(config)) {
            all.store(out, null);
        }
    }

    /** The settings that load the packaged plugin and point it at a sidecar. */
    public static Map<String, String> coldlogSettings(String address) {
        return Map.of(
                "remote.log.storage.manager.class.name",
                "io.coldlog.kafka.ColdlogStorageManager",
                "remote.log.storage.manager.class.path",
                Project.pluginJar().toString(),
                "rsm.config.address",
                address);
    }

    public void start() throws Exception {
        int from = logMark();
        process = java("kafka.Kafka", config.toString());
        awaitLog(from, "Kafka Server started");
        admin = Admin.create(Map.of("bootstrap.servers", bootstrap));
    }

    /** Stops the broker in good order, and starts it with these settings in place of those that it was given. */
    public void restart(Map<String, String> settings) throws Exception {
        admin.close(Duration.ZERO);
        process.stopJvm();
        configure(settings);
        start();
    }

    public String bootstrap() {
        return bootstrap;
    }

    public Admin admin() {
        return admin;
    }

    public Path logDir() {
        return dir.resolve("log");
    }

    /** A position in the broker's own log, before whatever it writes next. */
    public int logMark() throws IOException {
        return process == null ? 0 : process.log().length();
    }

    public String logSince(int mark) throws IOException {
        return process.log().substring(mark);
    }

    public void awaitLog(int mark, String text) throws Exception {
        process.await("the broker to log '" + text + "'", () -> logSince(mark).contains(text));
    }

    private Child java(String mainClass, String... args) throws IOException {
        Path logging = dir.resolve("log4j2.properties");
        try (var resource = Broker.class.getResourceAsStream("broker-log4j2.properties")) {
            Files.write(logging, resource.readAllBytes());
        }
        ProcessBuilder builder = new ProcessBuilder(
                Path.of(System.getProperty("java.home"), "bin", "java").toString(),
                "-Xmx512m",
                // These start sooner, and leave the cores to the sidecar.
                "-XX:+UseSerialGC",
                "-XX:TieredStopAtLevel=1",
                "-Dlog4j2.configurationFile=" + logging.toUri(),
                "-Djava.io.tmpdir=" + dir,
                "-cp",
                Project.brokerClassPath(version),
                mainClass);
        builder.command().addAll(List.of(args));
        return new Child(mainClass, builder, log);
    }

    @Override
    public void close() {
        if (admin != null) {
            admin.close(Duration.ZERO);
        }
        if (process != null) {
            process.kill();
        }
    }
}
