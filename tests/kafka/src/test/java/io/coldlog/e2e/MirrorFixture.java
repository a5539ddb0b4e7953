package io.coldlog.e2e;

import io.coldlog.harness.Broker;
import io.coldlog.harness.Connect;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.Ports;
import io.coldlog.harness.Project;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.nio.file.Files;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.security.plain.PlainLoginModule;
import org.apache.kafka.common.security.scram.ScramLoginModule;
import org.junit.jupiter.api.extension.ExtensionContext;
import org.junit.jupiter.api.extension.ExtensionContext.Namespace;
import org.junit.jupiter.api.extension.ParameterContext;
import org.junit.jupiter.api.extension.ParameterResolver;

/**
 * The servers and data that the mirror's tests share. They have their own broker, because killed mirrors leave problems
 * in {@code coldlog status}.
 *
 * @param orders a topic that only the archive holds, with a transactional partition and a zstd one, over several
 *     days
 * @param securedAddress a listener with TLS and SASL, on which {@link #USER} can log in with PLAIN
 */
record MirrorFixture(
        SingleBrokerStack stack,
        PyIceberg python,
        Connect connect,
        ExpectedTopic orders,
        String securedAddress,
        TlsIdentity identity)
        implements AutoCloseable {
    static final String USER = "mirror";
    static final String PASSWORD = "secret-of-the-mirror";

    /** Gives every test the same fixture, which JUnit closes after the last test. */
    static final class Shared implements ParameterResolver {
        @Override
        public boolean supportsParameter(ParameterContext parameter, ExtensionContext context) {
            return parameter.getParameter().getType() == MirrorFixture.class;
        }

        @Override
        public MirrorFixture resolveParameter(ParameterContext parameter, ExtensionContext context) {
            var store = context.getRoot().getStore(Namespace.GLOBAL);
            return store.computeIfAbsent(
                    MirrorFixture.class,
                    key -> SharedStack.make("mirror-" + Project.kafkaVersion(), MirrorFixture::start),
                    MirrorFixture.class);
        }
    }

    private static MirrorFixture start(SingleBrokerStack stack) throws Exception {
        TlsIdentity identity =
                TlsIdentity.make(Files.createDirectories(stack.logs()), "broker", "ip:127.0.0.1", "EC", false);
        String address = Ports.reserve();
        Map<String, String> settings = new HashMap<>(Broker.coldlogSettings("unix:" + stack.socket()));
        settings.putAll(securedListener(address, identity));
        // The archive is always in S3, since a mirror reaches its tables' bucket with the archive's store settings.
        stack.start(Project.kafkaVersion(), "s3", settings);
        var python = new PyIceberg(stack.logs().resolve("pyiceberg.log"));
        return new MirrorFixture(stack, python, new Connect(stack), tierOrders(stack.broker()), address, identity);
    }

    private static Map<String, String> securedListener(String address, TlsIdentity identity) {
        String prefix = "listener.name.secured.";
        String plain = "%s required user_%s=\"%s\";".formatted(PlainLoginModule.class.getName(), USER, PASSWORD);
        String scram = ScramLoginModule.class.getName() + " required;";
        return Map.ofEntries(
                Map.entry("listeners", "SECURED://" + address),
                Map.entry(
                        "listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SECURED:SASL_SSL"),
                Map.entry(prefix + "ssl.keystore.type", "PEM"),
                Map.entry(prefix + "ssl.keystore.certificate.chain", identity.certificate()),
                Map.entry(prefix + "ssl.keystore.key", identity.key()),
                Map.entry(prefix + "sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512"),
                Map.entry(prefix + "plain.sasl.jaas.config", plain),
                Map.entry(prefix + "scram-sha-256.sasl.jaas.config", scram),
                Map.entry(prefix + "scram-sha-512.sasl.jaas.config", scram));
    }

    private static ExpectedTopic tierOrders(Broker broker) throws Exception {
        Topic first = Topic.create(broker, "orders", Map.of());
        List<Topic> partitions = List.of(first, first.expand(broker));
        Transactions.write(first, settings -> new Workload(first, overDays(), settings));
        try (var workload = new Workload(partitions.get(1), overDays(), Map.of("compression.type", "zstd"))) {
            workload.send(3_000);
        }
        // Read the expected records from the broker's own disk, so that they do not depend on coldlog.
        ExpectedTopic committed = ExpectedTopic.read(partitions, "read_committed");
        Topic.offloadExistingRecords(partitions);
        return committed;
    }

    private static OrderGenerator overDays() {
        return new OrderGenerator(Duration.ofDays(6), Duration.ofSeconds(90));
    }

    @Override
    public void close() throws IOException {
        connect.close();
        python.close();
        stack.close();
    }
}
