package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.toList;

import java.net.URISyntaxException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Stream;
import org.apache.kafka.common.config.ConfigException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The command line of an embedded sidecar, as the storage manager's settings determine it. */
final class SidecarCommand {
    private static final Logger LOG = LoggerFactory.getLogger(SidecarCommand.class);
    private static final String PREFIX = "rsm.config.";
    private static final String STORE = "store";
    private static final String CONFIG_FILE = "config.file";
    private static final String DATA_DIR = "data.dir";
    private static final String HTTP = "http";
    private static final List<String> SETTINGS = List.of(STORE, CONFIG_FILE, DATA_DIR, HTTP);
    private static final String PROGRAM = "coldlog";

    final ProcessBuilder builder;
    final Address address;

    private SidecarCommand(Map<String, ?> configs, LogDirs broker) {
        List<Path> logDirs = broker.paths;
        Path dataDir = setting(configs, DATA_DIR)
                .map(Path::of)
                .orElseGet(() -> defaultDataDir(logDirs))
                .toAbsolutePath()
                .normalize();
        checkDataDir(dataDir, logDirs);
        address = new Address.Unix(socket(dataDir));
        builder = new ProcessBuilder(findProgram(), "serve", "--embedded", "--drain=2s", "--log-format=text");
        builder.command().add("--data-dir=" + dataDir);
        logDirs.forEach(dir -> builder.command().add("--log-dir=" + dir));
        setting(configs, HTTP).ifPresent(http -> builder.command().add("--http=" + http));
        // Other users can read a command line, and a mistaken URL may contain a secret.
        Map<String, String> environment = builder.environment();
        environment.keySet().removeAll(List.of("COLDLOG_STORE", "COLDLOG_CONFIG"));
        setting(configs, STORE).ifPresent(store -> environment.put("COLDLOG_STORE", store));
        setting(configs, CONFIG_FILE).ifPresent(file -> environment.put("COLDLOG_CONFIG", file));
        // A container's host name can change at each start. The cluster's id tells apart the brokers of another
        // cluster.
        String cluster = broker.clusterId
                .map(id -> String.format("-%.6s", id.replaceAll("[^A-Za-z0-9]", "")))
                .orElse("");
        setting(configs, "broker.id")
                .ifPresent(id -> environment.putIfAbsent("COLDLOG_NAME", "broker-" + id + cluster));
    }

    /** Returns the command, or nothing if the settings name a sidecar that runs separately. */
    static Optional<SidecarCommand> fromSettings(Map<String, ?> configs, LogDirs logDirs) {
        if (setting(configs, "address").isPresent()) {
            SETTINGS.stream()
                    .filter(name -> setting(configs, name).isPresent())
                    .forEach(name -> LOG.warn("Ignoring {}, because {}address is set", PREFIX + name, PREFIX));
            return Optional.empty();
        }
        for (String name : configs.keySet()) {
            // Kafka adds settings of its own, so only the names that resemble ours can be refused.
            if (!SETTINGS.contains(name) && name.matches("(?i)(store|config|data|http|cache|upload).*")) {
                throw new ConfigException(PREFIX + name + ": no such setting; the choices are "
                        + String.join(", ", SETTINGS) + ". The sidecar's other settings go in its configuration file.");
            }
        }
        boolean hasStore = setting(configs, STORE).isPresent();
        if (hasStore == setting(configs, CONFIG_FILE).isPresent()) {
            throw new ConfigException(
                    hasStore
                            ? "set rsm.config.store or rsm.config.config.file, but not both"
                            : "set rsm.config.store or rsm.config.config.file to have the plugin run the coldlog"
                                    + " sidecar, or set rsm.config.address to use a sidecar that runs separately");
        }
        return Optional.of(new SidecarCommand(configs, logDirs));
    }

    private static Optional<String> setting(Map<String, ?> configs, String name) {
        return Optional.of(Objects.toString(configs.get(name), "").strip()).filter(value -> !value.isEmpty());
    }

    /**
     * Returns a directory beside a log dir, which is usually on the same volume and unique to the broker. It skips a
     * volume that cannot be written, because Kafka starts with a failed disk if it has another.
     */
    private static Path defaultDataDir(List<Path> logDirs) {
        if (logDirs.isEmpty()) {
            throw new ConfigException("cannot find the broker's log dirs; set rsm.config.log.dirs to its log.dirs");
        }
        List<Path> candidates = logDirs.stream()
                .map(dir -> dir.toAbsolutePath().normalize())
                .map(dir -> dir.resolveSibling("coldlog-" + dir.getFileName()))
                .collect(toList());
        return Stream.concat(
                        candidates.stream().filter(Files::isWritable),
                        candidates.stream().filter(dir -> dir.getParent() != null && Files.isWritable(dir.getParent())))
                .findFirst()
                .orElse(candidates.get(0));
    }

    private static void checkDataDir(Path dataDir, List<Path> logDirs) {
        if (logDirs.stream()
                .anyMatch(dir -> dataDir.startsWith(dir.toAbsolutePath().normalize()))) {
            throw new ConfigException(PREFIX + DATA_DIR + ": " + dataDir + " is in a log dir, where Kafka allows only"
                    + " partitions; choose a directory outside the log dirs");
        }
        if ((socket(dataDir) + SidecarMemory.PATH_SUFFIX).getBytes(UTF_8).length > Address.MAX_SOCKET_PATH) {
            throw new ConfigException("the path " + dataDir + " is too long for the sidecar's sockets; set " + PREFIX
                    + DATA_DIR + " to a shorter one");
        }
    }

    private static String socket(Path dataDir) {
        return dataDir.resolve("coldlog.sock").toString();
    }

    /** Returns the program beside the plugin's jar, or else its bare name, which is then looked up on the PATH. */
    private static String findProgram() {
        try {
            var jar = SidecarCommand.class.getProtectionDomain().getCodeSource().getLocation();
            Path beside = Path.of(jar.toURI()).resolveSibling(PROGRAM);
            return Files.exists(beside) ? beside.toString() : PROGRAM;
        } catch (URISyntaxException e) {
            throw new IllegalStateException("cannot locate the coldlog plugin's jar", e);
        }
    }
}
