package io.coldlog.bench;

import io.coldlog.harness.Dirs;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;

/** Another storage plugin to compare with, run with Kafka's metadata manager. */
final class PeerBackend implements Backend {
    private final String name;
    private final Path jars;
    private final Path cache;
    private final Properties properties = new Properties();

    PeerBackend(BenchEnvironment environment, Options.Peer peer) throws IOException {
        jars = peer.jars();
        if (!Files.isDirectory(jars)) {
            throw new IOException(jars + " is not a directory of jars");
        }
        name = peer.name();
        cache = environment.dir.resolve("peer-cache");
        try (var in = Files.newBufferedReader(peer.settings())) {
            properties.load(in);
        }
    }

    @Override
    public String name() {
        return name;
    }

    @Override
    public Map<String, String> start(String endpoint) throws IOException {
        Map<String, String> variables = Map.of(
                "endpoint", endpoint,
                "bucket", Project.requireEnv("COLDLOG_TEST_S3_BUCKET"),
                "region", Project.requireEnv("AWS_REGION"),
                "access_key", Project.requireEnv("AWS_ACCESS_KEY_ID"),
                "secret_key", Project.requireEnv("AWS_SECRET_ACCESS_KEY"),
                "cache", Files.createDirectories(cache).toString());
        Map<String, String> settings = new HashMap<>(Map.of("remote.log.storage.manager.class.path", jars + "/*"));
        for (String key : properties.stringPropertyNames()) {
            String value = properties.getProperty(key);
            for (var variable : variables.entrySet()) {
                value = value.replace("${" + variable.getKey() + "}", variable.getValue());
            }
            settings.put(key, value);
        }
        return settings;
    }

    @Override
    public void stop() throws IOException {
        Dirs.delete(cache);
    }
}
