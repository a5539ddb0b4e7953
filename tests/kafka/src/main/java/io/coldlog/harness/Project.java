package io.coldlog.harness;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;

/**
 * Locates the repository's files, build outputs and test servers. Maven and the scripts set the properties it reads.
 */
public final class Project {
    private static final Path ROOT =
            Path.of(System.getProperty("harness.root", ".")).toAbsolutePath().normalize();
    private static final Path TARGET = ROOT.resolve("tests/kafka/target");

    private Project() {}

    /** Returns the version of the broker under test. */
    public static String kafkaVersion() {
        return System.getProperty("harness.kafka");
    }

    /** Returns the binary under test: {@code COLDLOG_BIN}, resolved against the repository root, or the debug build. */
    public static Path binary() {
        Path binary = ROOT.resolve(System.getenv().getOrDefault("COLDLOG_BIN", "target/debug/coldlog"));
        return requireBuilt(binary, "cargo build");
    }

    public static Path script(String name) {
        return ROOT.resolve("scripts").resolve(name);
    }

    /** Returns the path of a file under {@code tests}. */
    public static Path testFile(String name) {
        return ROOT.resolve("tests").resolve(name);
    }

    /** Returns the path of the {@code java} executable that runs this process. */
    public static String java() {
        return Path.of(System.getProperty("java.home"), "bin", "java").toString();
    }

    /** Returns the {@code java} executable for brokers: {@code COLDLOG_BROKER_JAVA}, or that of this process. */
    public static String brokerJava() {
        return System.getenv().getOrDefault("COLDLOG_BROKER_JAVA", java());
    }

    /** Returns the plugin under test: {@code COLDLOG_JAR}, resolved against the repository root, or Maven's build. */
    public static Path pluginJar() {
        String jar = System.getenv().getOrDefault("COLDLOG_JAR", "kafka-plugin/target/coldlog-kafka-plugin.jar");
        return requireBuilt(ROOT.resolve(jar), "mvn verify");
    }

    /** Returns the last release's binary, which scripts/with-released provides. */
    public static Path releasedBinary() {
        return released("COLDLOG_RELEASED_BIN");
    }

    public static Path releasedPluginJar() {
        return released("COLDLOG_RELEASED_JAR");
    }

    private static Path released(String variable) {
        String path = System.getenv(variable);
        if (path == null) {
            throw new IllegalStateException(variable + " is not set: run under scripts/with-released");
        }
        return ROOT.resolve(path);
    }

    /** Returns the jar with Kafka's {@code LocalTieredStorage} that suits the broker's version. */
    public static Path localTieredStorageJar() {
        String name = kafkaVersion().matches("(3\\.9|4\\.[0-3])\\..*") ? "test.jar" : "test-fixtures.jar";
        return requireBuilt(TARGET.resolve("broker/kafka-storage-" + name), "mvn verify");
    }

    /** Returns an environment variable that scripts/with-servers exports, and fails if it is not set. */
    public static String requireEnv(String variable) {
        String value = System.getenv(variable);
        if (value == null) {
            throw new IllegalStateException(
                    variable + " is not set: run under scripts/with-servers, or with -Dcoldlog.store=directory");
        }
        return value;
    }

    public static String brokerClassPath(String version) throws IOException {
        Path list = TARGET.resolve("broker/" + version + ".classpath");
        return Files.readString(requireBuilt(list, "mvn verify -Dkafka.version=" + version));
    }

    /** Returns the directory for one run's server logs. They are kept until the next run of the same name. */
    public static Path logs(String run) {
        return TARGET.resolve("logs").resolve(run);
    }

    private static Path requireBuilt(Path file, String command) {
        if (!Files.exists(file)) {
            throw new IllegalStateException(file + " is missing: run `" + command + "` in " + ROOT);
        }
        return file;
    }
}
