package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonElement;
import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Await;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.OrderGenerator;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.file.Files;
import java.util.List;
import org.apache.kafka.clients.admin.ScramCredentialInfo;
import org.apache.kafka.clients.admin.ScramMechanism;
import org.apache.kafka.clients.admin.UserScramCredentialUpsertion;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests a mirror that reads from brokers as well as from the archive. */
class MirrorLiveTest extends MirrorTest {
    private Topic topic;

    @BeforeEach
    void writeSome() throws Exception {
        topic = newTopic();
        produce(topic, 300);
    }

    @Test
    void theMirrorSwitchesFromTheArchiveToTheBrokerAndBackAfterAPause() throws Exception {
        Table table = table(CatalogKind.REST, topic);
        archive.configure("[control]\ninterval = '200ms'");
        Topic.offloadExistingRecords(List.of(topic));
        produce(topic, 300);
        Mirror mirror = follow(table.catalog(), topic);
        awaitExpected(mirror, table);
        produce(topic, 300);
        awaitExpected(mirror, table);
        assertEquals(300, archivedEnd());

        archive.run("pause", "--mirror", topic.name());
        mirror.await("the pause", () -> isPaused(table));
        var beforePause = List.copyOf(expected);
        produce(topic, 300);
        Topic.offloadExistingRecords(List.of(topic));
        produce(topic, 300);
        RowFormat.assertSame(beforePause, table.rows());
        // Kill the sidecar so that the broker cannot serve tiered records, and the mirror has to read the archive.
        shared.stack().sidecar().kill();
        try {
            archive.run("resume", "--mirror", topic.name());
            awaitExpected(mirror, table);
        } finally {
            shared.stack().startSidecar();
        }
        assertEquals(1_200, archivedEnd());
    }

    private long archivedEnd() throws Exception {
        return archive.segments(topic.name()).stream()
                .mapToLong(Segment::endOffset)
                .max()
                .orElseThrow();
    }

    private boolean isPaused(Table table) throws Exception {
        return archive.status().getAsJsonArray("mirrors").asList().stream()
                .flatMap(mirror -> mirror.getAsJsonObject().getAsJsonArray("tables").asList().stream())
                .map(JsonElement::getAsJsonObject)
                .anyMatch(each -> each.get("table").getAsString().equals(table.name())
                        && each.get("state").getAsString().equals("paused"));
    }

    @Test
    void theMirrorHidesAbortedAndOpenTransactionsAndFindsANewPartition() throws Exception {
        Table table = table(CatalogKind.SQLITE, topic);
        try (Workload workload = Transactions.transactional(
                topic.name(), settings -> new Workload(topic, OrderGenerator.ofYesterday(), settings))) {
            var producer = workload.producer();
            producer.beginTransaction();
            workload.send(100);
            producer.abortTransaction();
            producer.beginTransaction();
            expected.addAll(RowFormat.JSON.of(topic, workload.send(100)));
            producer.commitTransaction();
            producer.beginTransaction();
            List<Entry> open = workload.send(100);
            Mirror mirror = follow(table.catalog(), topic);
            awaitExpected(mirror, table);

            // These rows also show that the mirror has polled again.
            produce(topic.expand(broker), 100);
            awaitExpected(mirror, table);

            producer.commitTransaction();
            expected.addAll(RowFormat.JSON.of(topic, open));
            producer.beginTransaction();
            workload.send(100);
            awaitExpected(mirror, table);

            // These records follow the open transaction, so they appear only after it ends.
            produce(topic, 100);
            producer.abortTransaction();
            awaitExpected(mirror, table);
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"})
    void onlyTheRightPasswordLogsInOverTls(String mechanism) throws Exception {
        if (mechanism.startsWith("SCRAM")) {
            addScramUser(ScramMechanism.fromMechanismName(mechanism));
        }
        Files.writeString(dir.resolve("ca.pem"), shared.identity().certificate());
        archive.configure("""
                [brokers]
                bootstrap = ['%s']
                ca_file = 'ca.pem'
                mechanism = '%s'
                credentials_file = 'login'
                """.formatted(shared.securedAddress(), mechanism));
        Table table = table(CatalogKind.SQLITE, topic);
        String[] once = table.catalog()
                .command("mirror", topic.name(), "--format=json", "--once")
                .toArray(String[]::new);

        Files.writeString(dir.resolve("login"), MirrorFixture.USER + ":" + MirrorFixture.PASSWORD + "x");
        String errors = archive.failure(once);
        assertTrue(errors.contains("Authentication failed"), errors);

        Files.writeString(dir.resolve("login"), MirrorFixture.USER + ":" + MirrorFixture.PASSWORD);
        archive.run(once);
        RowFormat.assertSame(expected, table.rows());
    }

    private void addScramUser(ScramMechanism mechanism) throws Exception {
        var credential = new ScramCredentialInfo(mechanism, 4096);
        var user = new UserScramCredentialUpsertion(MirrorFixture.USER, credential, MirrorFixture.PASSWORD);
        broker.admin().alterUserScramCredentials(List.of(user)).all().get();
        Await.until("the broker to know the user", () -> {
            var known = broker.admin().describeUserScramCredentials().all().get();
            return known.containsKey(MirrorFixture.USER)
                    && known.get(MirrorFixture.USER).credentialInfos().contains(credential);
        });
    }
}
