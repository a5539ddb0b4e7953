package io.coldlog.e2e;

import io.coldlog.harness.Broker;
import io.coldlog.harness.Connect;
import io.coldlog.harness.Orders;
import io.coldlog.harness.Ports;
import io.coldlog.harness.Project;
import io.coldlog.harness.PyIceberg;
import io.coldlog.harness.Stack;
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
 * What the mirror's tests share. The broker is their own, since killed mirrors leave problems in {@code status}.
 *
 * @param orders a partition of transactions and one in zstd, over several days, that only the archive holds
 * @param securedAddress a listener with TLS and SASL, which knows {@link #USER} by PLAIN
 */
record Lakeside(Stack stack, PyIceberg python, Connect connect, Served orders, String securedAddress, Identity identity)
        implements AutoCloseable {
    static final String USER = "mirror";
    static final String PASSWORD = "secret-of-the-mirror";

    /** Gives every test that asks the same one, which JUnit closes after the last test. */
    static final class Shared implements ParameterResolver {
        @Override
        public boolean supportsParameter(ParameterContext parameter, ExtensionContext context) {
            return parameter.getParameter().getType() == Lakeside.class;
        }

        @Override
        public Lakeside resolveParameter(ParameterContext parameter, ExtensionContext context) {
            var store = context.getRoot().getStore(Namespace.GLOBAL);
            return store.computeIfAbsent(
                    Lakeside.class,
                    key -> SharedStack.make("mirror-" + Project.kafkaVersion(), Lakeside::start),
                    Lakeside.class);
        }
    }

    private static Lakeside start(Stack stack) throws Exception {
        Identity identity = Identity.make(Files.createDirectories(stack.logs()), "broker", "ip:127.0.0.1", "EC", false);
        String address = Ports.reserve();
        Map<String, String> settings = new HashMap<>(Broker.coldlogSettings("unix:" + stack.socket()));
        settings.putAll(securedListener(address, identity));
        // Always S3, since a mirror reaches its tables' bucket by the way to the archive's.
        stack.start(Project.kafkaVersion(), "s3", settings);
        var python = new PyIceberg(stack.logs().resolve("pyiceberg.log"));
        return new Lakeside(stack, python, new Connect(stack), tierOrders(stack.broker()), address, identity);
    }

    private static Map<String, String> securedListener(String address, Identity identity) {
        String own = "listener.name.secured.";
        String plain = "%s required user_%s=\"%s\";".formatted(PlainLoginModule.class.getName(), USER, PASSWORD);
        String scram = ScramLoginModule.class.getName() + " required;";
        return Map.ofEntries(
                Map.entry("listeners", "SECURED://" + address),
                Map.entry(
                        "listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SECURED:SASL_SSL"),
                Map.entry(own + "ssl.keystore.type", "PEM"),
                Map.entry(own + "ssl.keystore.certificate.chain", identity.certificate()),
                Map.entry(own + "ssl.keystore.key", identity.key()),
                Map.entry(own + "sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512"),
                Map.entry(own + "plain.sasl.jaas.config", plain),
                Map.entry(own + "scram-sha-256.sasl.jaas.config", scram),
                Map.entry(own + "scram-sha-512.sasl.jaas.config", scram));
    }

    private static Served tierOrders(Broker broker) throws Exception {
        Topic first = Topic.create(broker, "orders", Map.of());
        List<Topic> partitions = List.of(first, first.expand(broker));
        Transactions.write(first, settings -> new Workload(first, overDays(), settings));
        try (var workload = new Workload(partitions.get(1), overDays(), Map.of("compression.type", "zstd"))) {
            workload.send(3_000);
        }
        // From the broker's own disk, so coldlog has no part in what is expected of it.
        Served committed = Served.read(partitions, "read_committed");
        Topic.offloadSoFar(partitions);
        return committed;
    }

    private static Orders overDays() {
        return new Orders(Duration.ofDays(6), Duration.ofSeconds(90));
    }

    @Override
    public void close() throws IOException {
        connect.close();
        python.close();
        stack.close();
    }
}
