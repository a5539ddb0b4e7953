package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import io.coldlog.harness.Await;
import io.coldlog.harness.Replay;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.errors.GroupAuthorizationException;
import org.apache.kafka.common.errors.SaslAuthenticationException;
import org.apache.kafka.common.errors.TopicAuthorizationException;
import org.apache.kafka.common.security.plain.PlainLoginModule;
import org.apache.kafka.common.security.scram.ScramLoginModule;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests TLS, authentication and authorization on the replay endpoint, with the Java consumer. */
class EndpointAccessTest extends EndpointTest {
    private static final String PASSWORD = "secret-of-the-analyst";
    private static final String BY_CERTIFICATE = """
            client_ca = "clients.pem"
            [clients.backfill]
            role = "replay"
            certificate_name = "backfill.test"
            topics = ["pay*"]
            """;

    private static TlsIdentity server;
    private static TlsIdentity backfill;
    private static TlsIdentity stranger;

    @BeforeAll
    static void makeIdentities(@TempDir Path stores) throws Exception {
        server = TlsIdentity.make(stores, "server", "ip:127.0.0.1", "EC", false);
        backfill = TlsIdentity.make(stores, "backfill", "dns:backfill.test", "EC", false);
        stranger = TlsIdentity.make(stores, "stranger", "dns:stranger.test", "EC", false);
    }

    @Test
    void tlsAloneLetsAnyoneRead() throws Exception {
        fixture.payments().assertReplayed(startWithTls(""));
    }

    @Test
    void aCertificateIdentifiesItsClient() throws Exception {
        Files.writeString(dir.resolve("clients.pem"), backfill.certificate() + stranger.certificate());
        Map<String, String> tls = startWithTls(BY_CERTIFICATE);
        GroupMember.assertReadsWholeTopic(with(tls, presenting(backfill)), "by-certificate", fixture.payments());
        assertEquals(Set.of("payments"), topics(with(tls, presenting(backfill))));
        assertGetsNothing(with(tls, presenting(stranger)));
        assertGetsNothing(tls);
    }

    @ParameterizedTest
    @ValueSource(strings = {"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"})
    void onlyTheRightPasswordLogsIn(String mechanism) throws Exception {
        var tls = with(startWithTls(user("analyst", PASSWORD)), Map.of("security.protocol", "SASL_SSL"));
        GroupMember.assertReadsWholeTopic(
                with(tls, login(mechanism, "analyst", PASSWORD)), "by-" + mechanism, fixture.payments());
        for (var wrong : List.of(login(mechanism, "analyst", PASSWORD + "x"), login(mechanism, "nobody", PASSWORD))) {
            assertThrows(SaslAuthenticationException.class, () -> topics(with(tls, wrong)));
        }
    }

    @Test
    void aUserReadsOnlyItsTopicsInItsGroups() throws Exception {
        archive.configure(user("analyst", PASSWORD) + "topics = ['pay*']\ngroups = ['analyst-*']\n");
        Map<String, String> anonymous = at(startEndpoint());
        var analyst = with(
                with(anonymous, Map.of("security.protocol", "SASL_PLAINTEXT")),
                login("SCRAM-SHA-256", "analyst", PASSWORD));
        GroupMember.assertReadsWholeTopic(analyst, "analyst-1", fixture.payments());
        assertEquals(Set.of("payments"), topics(analyst));

        try (var consumer = Replay.consumer(fixture.orders().partitions().get(0).topic(), 0, analyst)) {
            var error = assertThrows(TopicAuthorizationException.class, () -> consumer.poll(Await.TIMEOUT));
            assertEquals(Set.of("orders"), error.unauthorizedTopics());
        }
        assertThrows(
                GroupAuthorizationException.class,
                () -> GroupMember.assertReadsWholeTopic(analyst, "billing", fixture.payments()));
        assertGetsNothing(anonymous);
    }

    /**
     * Starts an endpoint with TLS, and returns the settings of a client that trusts it. {@code more} is appended to
     * the {@code [tls]} table.
     */
    private Map<String, String> startWithTls(String more) throws Exception {
        Files.writeString(dir.resolve("server.pem"), server.certificate());
        Files.writeString(dir.resolve("server.key"), server.key());
        archive.configure("[tls]\ncertificate = 'server.pem'\nprivate_key = 'server.key'\n" + more);
        return with(
                at(startEndpoint()),
                Map.of(
                        "security.protocol", "SSL",
                        "ssl.truststore.type", "PEM",
                        "ssl.truststore.certificates", server.certificate()));
    }

    private static Map<String, String> presenting(TlsIdentity identity) {
        return Map.of(
                "ssl.keystore.type", "PEM",
                "ssl.keystore.certificate.chain", identity.certificate(),
                "ssl.keystore.key", identity.key());
    }

    private static Map<String, String> login(String mechanism, String user, String password) {
        Class<?> module = mechanism.equals("PLAIN") ? PlainLoginModule.class : ScramLoginModule.class;
        String jaas = "%s required username=\"%s\" password=\"%s\";".formatted(module.getName(), user, password);
        return Map.of("sasl.mechanism", mechanism, "sasl.jaas.config", jaas);
    }

    private static Set<String> topics(Map<String, String> settings) {
        try (var consumer = consumer(settings)) {
            return consumer.listTopics().keySet();
        }
    }

    /** Kafka's protocol has no error for a client that does not log in, so the client reconnects until it times out. */
    private static void assertGetsNothing(Map<String, String> settings) {
        try (var consumer = consumer(settings)) {
            assertThrows(KafkaException.class, () -> consumer.listTopics(Duration.ofSeconds(2)));
        }
    }
}
