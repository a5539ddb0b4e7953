package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Endpoint;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Tests the replay endpoint with Kafka's command-line tools, kcat and kafka-python. */
class EndpointClientsTest extends EndpointTest {
    private static final String EVERY_FIELD = """
            print.timestamp=true
            print.partition=true
            print.offset=true
            print.headers=true
            print.key=true
            line.separator=%s
            """.formatted(ClientOutputFormat.END);

    private ExternalClients clients;

    @BeforeEach
    void createClients() {
        clients = new ExternalClients(dir);
    }

    @Test
    void theConsoleConsumerResumesAndTheGroupsToolShowsItsLag() throws Exception {
        Endpoint endpoint = startEndpoint();
        ExpectedTopic payments = fixture.payments();
        int first = 1_000;
        String output = console(endpoint, payments, first, "--group", "console");
        assertEquals(payments.count() - first, lag(endpoint, "console", payments));

        output += console(endpoint, payments, payments.count() - first, "--group", "console");
        ClientOutputFormat.CONSOLE_CONSUMER.assertSame(payments, output);
        assertEquals(0, lag(endpoint, "console", payments));
    }

    @Test
    void theConsoleConsumerLeavesOutWhatWasAborted() throws Exception {
        ExpectedTopic orders = fixture.committedOrders();
        ClientOutputFormat.CONSOLE_CONSUMER.assertSame(orders, console(startEndpoint(), orders, orders.count()));
    }

    @Test
    void kcatReadsToTheEndAtBothIsolationLevels() throws Exception {
        Endpoint endpoint = startEndpoint();
        for (ExpectedTopic topic : fixture.allTopics()) {
            ClientOutputFormat.KCAT.assertSame(topic, kcat(endpoint, topic, "-C", "-t", topic.topic()));
        }
    }

    @Test
    void kcatReadsInAGroupFromTwoNodes() throws Exception {
        Endpoint endpoint = startTwoNodes().get(0);
        ExpectedTopic payments = fixture.payments();
        String[] inGroup = {"-X", "auto.offset.reset=earliest", "-G", "kcat", payments.topic()};
        ClientOutputFormat.KCAT.assertSame(payments, kcat(endpoint, payments, inGroup));
        assertEquals(payments.ends(), committed(at(endpoint), "kcat"));
        assertEquals("", kcat(endpoint, payments, inGroup));
    }

    @Test
    void kcatLogsIn() throws Exception {
        archive.configure(user("analyst", "secret-of-the-analyst"));
        Endpoint endpoint = startEndpoint();
        for (String mechanism : List.of("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")) {
            String options = "-C -t payments -X security.protocol=SASL_PLAINTEXT -X sasl.username=analyst"
                    + " -X sasl.password=secret-of-the-analyst -X sasl.mechanism=" + mechanism;
            ClientOutputFormat.KCAT.assertSame(
                    fixture.payments(), kcat(endpoint, fixture.payments(), options.split(" ")));
        }
    }

    @Test
    void kafkaPythonReadsAssignedPartitions() throws Exception {
        ExpectedTopic orders = fixture.orders();
        ClientOutputFormat.HEX.assertSame(
                orders, clients.kafkaPython(startEndpoint().address(), orders.topic(), orders.isolation()));
    }

    @Test
    void kafkaPythonReadsWhatWasCommittedInAGroup() throws Exception {
        Endpoint endpoint = startEndpoint();
        ExpectedTopic orders = fixture.committedOrders();
        ClientOutputFormat.HEX.assertSame(
                orders, clients.kafkaPython(endpoint.address(), orders.topic(), orders.isolation(), "python"));
        assertEquals(orders.ends(), committed(at(endpoint), "python"));
    }

    private String console(Endpoint endpoint, ExpectedTopic topic, int records, String... options) throws Exception {
        Path format = Files.writeString(dir.resolve("formatter.properties"), EVERY_FIELD);
        List<String> args = new ArrayList<>(List.of(options));
        args.addAll(List.of("--bootstrap-server", endpoint.address(), "--topic", topic.topic(), "--from-beginning"));
        args.addAll(List.of("--isolation-level", topic.isolation(), "--max-messages", String.valueOf(records)));
        args.addAll(List.of("--formatter-config", format.toString()));
        return clients.kafkaTool("consumer.ConsoleConsumer", args);
    }

    /** Returns the sum of the LAG column of {@code kafka-consumer-groups --describe}. */
    private long lag(Endpoint endpoint, String group, ExpectedTopic topic) throws Exception {
        String table = clients.kafkaTool(
                "consumer.group.ConsumerGroupCommand",
                List.of("--bootstrap-server", endpoint.address(), "--describe", "--group", group));
        List<List<String>> rows =
                table.lines().map(line -> List.of(line.split(" +"))).toList();
        List<String> header = rows.stream()
                .filter(row -> row.contains("LAG"))
                .findFirst()
                .orElseThrow(() -> new AssertionError(table));
        List<Long> lags = rows.stream()
                .filter(row -> row.contains(topic.topic()))
                .map(row -> Long.valueOf(row.get(header.indexOf("LAG"))))
                .toList();
        assertEquals(topic.partitions().size(), lags.size(), table);
        return lags.stream().mapToLong(Long::longValue).sum();
    }

    private String kcat(Endpoint endpoint, ExpectedTopic topic, String... options) throws Exception {
        List<String> args =
                new ArrayList<>(List.of("-b", endpoint.address(), "-e", "-f", ClientOutputFormat.KCAT_FORMAT));
        args.addAll(List.of("-X", "isolation.level=" + topic.isolation(), "-X", "check.crcs=true"));
        args.addAll(List.of(options));
        return clients.kcat(args);
    }
}
