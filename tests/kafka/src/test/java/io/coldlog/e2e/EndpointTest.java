package io.coldlog.e2e;

import static java.util.stream.Collectors.joining;
import static java.util.stream.Collectors.toMap;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Endpoint;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.TestInfo;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.api.io.TempDir;

/** A base class for tests that read a shared archive with no broker running. Each uses its own endpoints and groups. */
@ExtendWith(ArchiveFixture.Shared.class)
abstract class EndpointTest {
    @TempDir
    Path dir;

    ArchiveFixture fixture;
    /** The shared archive, with a configuration that this test can change. */
    Archive archive;

    private final List<Endpoint> endpoints = new ArrayList<>();
    private Path log;

    @BeforeEach
    void use(ArchiveFixture shared, TestInfo test) throws Exception {
        fixture = shared;
        archive = shared.stack().archive().onAnotherMachine(dir);
        log = shared.stack().logs().resolve(test.getTestMethod().orElseThrow().getName() + ".log");
    }

    @AfterEach
    void killEndpoints() {
        endpoints.forEach(Endpoint::close);
    }

    Endpoint startEndpoint() throws Exception {
        return newEndpoint().start();
    }

    List<Endpoint> startTwoNodes() throws Exception {
        List<Endpoint> nodes = List.of(newEndpoint(), newEndpoint());
        for (Endpoint node : nodes) {
            node.start("--nodes", nodes.stream().map(Endpoint::address).collect(joining(",")));
        }
        return nodes;
    }

    private Endpoint newEndpoint() throws IOException {
        Endpoint endpoint = new Endpoint(archive, Files.createTempDirectory(dir, "endpoint"), log);
        endpoints.add(endpoint);
        return endpoint;
    }

    /** Writes a user's token file, and returns the user's TOML table. */
    String user(String name, String password) throws IOException {
        Files.writeString(dir.resolve(name + ".token"), password);
        return "[clients.%s]\nrole = 'replay'\ntoken_file = '%<s.token'\n".formatted(name);
    }

    /** Returns the settings of a Java client that connects to the endpoint. */
    static Map<String, String> at(Endpoint endpoint) {
        return Map.of("bootstrap.servers", endpoint.address());
    }

    static Map<String, String> with(Map<String, String> settings, Map<String, String> more) {
        Map<String, String> all = new HashMap<>(settings);
        all.putAll(more);
        return all;
    }

    static KafkaConsumer<byte[], byte[]> consumer(Map<String, String> settings) {
        return new KafkaConsumer<>(new HashMap<>(settings), new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    static Admin admin(Map<String, String> settings) {
        return Admin.create(new HashMap<String, Object>(settings));
    }

    static Map<TopicPartition, Long> committed(Map<String, String> settings, String group) throws Exception {
        try (Admin admin = admin(settings)) {
            var offsets = admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata();
            return offsets.get().entrySet().stream()
                    .collect(toMap(Map.Entry::getKey, each -> each.getValue().offset()));
        }
    }
}
