package io.coldlog.kafka;

import static java.util.stream.Collectors.toList;

import java.io.FileInputStream;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Properties;
import java.util.stream.Stream;
import javax.management.MalformedObjectNameException;
import javax.management.ObjectName;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The broker's log directories, and the id of the cluster that the broker belongs to. */
final class LogDirs {
    final List<Path> paths;
    final Optional<String> clusterId;

    LogDirs(List<Path> paths, Optional<String> clusterId) {
        this.paths = paths;
        this.clusterId = clusterId;
    }

    private static final Logger LOG = LoggerFactory.getLogger(LogDirs.class);

    /**
     * Finds the log directories and the cluster id. Kafka passes no log directory to a storage manager, and only the
     * first to a metadata manager, but it registers a JMX gauge for each before it configures either. The
     * {@code log.dirs} setting is for brokers that filter those gauges out of JMX.
     */
    static LogDirs find(String prefix, Map<String, ?> configs) {
        List<Path> paths = split(configs.get("log.dirs"));
        if (paths.isEmpty()) {
            paths = fromJmx();
        }
        if (paths.isEmpty()) {
            paths = split(configs.get("log.dir"));
        }
        if (paths.isEmpty()) {
            LOG.warn(
                    "Cannot find the broker's log dirs in JMX, so a restart would lose the deletes that are pending,"
                            + " and log start offsets are not reported to the sidecar. Set {}log.dirs to the broker's"
                            + " log.dirs.",
                    prefix);
        }
        Optional<String> clusterId = Stream.concat(
                        Stream.ofNullable(configs.get("cluster.id")).map(Object::toString),
                        paths.stream().flatMap(dir -> readClusterId(dir).stream()))
                .filter(id -> id.matches("\\p{Print}+")) // A gRPC header can carry only printable ASCII.
                .findFirst();
        return new LogDirs(paths, clusterId);
    }

    private static List<Path> split(Object setting) {
        return Stream.of(Objects.toString(setting, "").split(","))
                .map(String::strip)
                .filter(path -> !path.isEmpty())
                .map(Path::of)
                .collect(toList());
    }

    private static List<Path> fromJmx() {
        ObjectName gauges;
        try {
            gauges = new ObjectName("kafka.log:name=LogDirectoryOffline,logDirectory=*,*");
        } catch (MalformedObjectNameException e) {
            throw new IllegalStateException(e);
        }
        return ManagementFactory.getPlatformMBeanServer().queryNames(gauges, null).stream()
                .map(gauge -> gauge.getKeyProperty("logDirectory"))
                .map(path -> Path.of(path.startsWith("\"") ? ObjectName.unquote(path) : path))
                .sorted()
                .collect(toList());
    }

    private static Optional<String> readClusterId(Path dir) {
        Properties meta = new Properties();
        try (var file = new FileInputStream(dir.resolve("meta.properties").toFile())) {
            meta.load(file);
        } catch (IOException | IllegalArgumentException e) {
            LOG.warn("Cannot read the cluster id from the log dir {}: {}", dir, e.toString());
        }
        return Optional.ofNullable(meta.getProperty("cluster.id"));
    }
}
