package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests TLS, tokens and roles between the packaged plugin and the sidecar. */
class PluginAccessTest extends PackagedPluginTest {
    private static final String TOKEN = "secret-of-the-broker";
    private static final String ACCESS = """
            [tls]
            certificate = "server.pem"
            private_key = "server.key"
            client_ca = "clients.pem"
            [clients.by-token]
            role = "broker"
            token_file = "broker.token"
            [clients.by-certificate]
            role = "broker"
            certificate_name = "broker.test"
            [clients.reader]
            role = "read"
            certificate_name = "reader.test"
            """;

    private static TlsIdentity server;
    private static TlsIdentity nextServer;
    private static TlsIdentity broker;
    private static TlsIdentity reader;

    private String address;

    @BeforeAll
    static void makeIdentities(@TempDir Path stores) throws Exception {
        server = TlsIdentity.make(stores, "server", "ip:127.0.0.1", "RSA", false);
        nextServer = TlsIdentity.make(stores, "next", "ip:127.0.0.1", "RSA", false);
        broker = TlsIdentity.make(stores, "broker", "dns:broker.test", "RSA", true);
        reader = TlsIdentity.make(stores, "reader", "dns:reader.test", "EC", true);
    }

    @BeforeEach
    void startSidecar() throws Exception {
        write("server", server);
        write("clients.pem", broker.certificate() + reader.certificate());
        write("broker.token", TOKEN);
        archive.configure(ACCESS);
        write("ca.pem", server.certificate());
        write("my.token", "\uFEFF" + TOKEN + "\r\n");
        address = sidecar.start("127.0.0.1:0", List.of());
    }

    @Test
    void aRealBrokerTiersOverTlsAndKeepsItsTokenOutOfItsDebugLog() throws Exception {
        Map<String, String> settings = new HashMap<>(Broker.coldlogSettings(address));
        settings.put("rsm.config.tls.ca.file", dir.resolve("ca.pem").toString());
        settings.put("rsm.config.token.file", dir.resolve("my.token").toString());
        try (var kafka =
                new Broker(Project.kafkaVersion(), dir.resolve("broker"), dir.resolve("broker.log"), settings)) {
            kafka.logAtDebugLevel();
            kafka.start();
            sidecar.start(address, List.of());
            Topic topic = Topic.create(kafka, "secured", Map.of());
            List<Entry> sent = Workload.produce(topic, 2_000);
            topic.offload();
            Replay.assertAllRecords(topic, sent);

            String log = kafka.logSince(0);
            assertTrue(log.lines().anyMatch(line -> line.contains(" DEBUG ") && line.contains("io.coldlog.internal")));
            assertFalse(log.contains(TOKEN));
        }
    }

    @Test
    void aWrongTokenIsAClearErrorUntilItsFileIsFixed() throws Exception {
        write("my.token", "secret-of-nobody-at-all");
        configureWithToken();
        assertCopyFails("UNAUTHENTICATED: no client has this token");
        write("my.token", TOKEN);
        awaitCopy();
    }

    @Test
    void aWrongRoleIsAClearErrorUntilTheCertificateIsReplaced() throws Exception {
        configureWith(reader);
        assertCopyFails("client `reader` has the role `read`, and coldlog.v1.Segments/Copy needs `broker`");
        write("my", broker);
        awaitCopy();

        try (InputStream open = plugin.fetchLogSegment(segment, 0)) {
            assertEquals(LOG[0], open.read());
            write("my", reader);
            Await.until("the reader's role", () -> !copies());
            assertEquals(LOG.length - 1, open.readAllBytes().length);
        }
    }

    @Test
    void theSidecarHasToBeTrustedAndItsIssuerMayChange() throws Exception {
        write("server", nextServer);
        address = sidecar.start("127.0.0.1:0", List.of());
        configureWithToken();
        assertCopyFails("PKIX path");
        write("ca.pem", server.certificate() + nextServer.certificate());
        awaitCopy();
    }

    @Test
    void theSidecarsCertificateHasToNameItsAddress() throws Exception {
        write("server", broker);
        write("ca.pem", broker.certificate());
        address = sidecar.start("127.0.0.1:0", List.of());
        configureWithToken();
        assertCopyFails("No subject alternative names matching IP address 127.0.0.1");
    }

    @Test
    void aWrongSettingIsNamedAndNoSecretIsShown() throws Exception {
        write("my", new TlsIdentity(broker.certificate(), server.key()));
        write("spaced", "secret of the broker");
        assertRefused("tls.cafile: no such setting", Map.of("tls.cafile", "ca.pem"));
        assertRefused("absent (No such file", Map.of("token.file", "absent"));
        assertRefused("it should hold 16 to 4096", Map.of("token.file", "spaced"));
        assertRefused("my.key: it should hold certificates", Map.of("tls.ca.file", "my.key"));
        assertRefused("it needs rsm.config.tls.certificate.file", Map.of("tls.key.file", "my.key"));
        assertRefused("my.key: it is not the key of", certificateSettings());
        address = "unix:" + dir.resolve("s");
        assertRefused("a Unix socket needs no credential", Map.of("token.file", "my.token"));
    }

    private void assertRefused(String expected, Map<String, String> files) {
        String message =
                assertThrows(ConfigException.class, () -> configure(files)).getMessage();
        assertTrue(message.contains(expected) && !message.contains("secret") && !message.contains("MII"), message);
    }

    /** Asserts that a copy throws the plain exception, which tells Kafka that nothing was stored. */
    private void assertCopyFails(String expected) throws Exception {
        String message = assertThrowsExactly(RemoteStorageException.class, () -> copy(LOG))
                .getMessage();
        assertTrue(message.contains(expected), message);
        assertEquals(List.of(), archive.topics());
    }

    private void awaitCopy() throws Exception {
        Await.until("a copy with the new files", this::copies);
        assertArrayEquals(LOG, bytes(plugin.fetchLogSegment(segment, 0)));
    }

    private boolean copies() throws Exception {
        try {
            copy(LOG);
            return true;
        } catch (RemoteStorageException refused) {
            return false;
        }
    }

    private void configureWithToken() {
        configure(Map.of("tls.ca.file", "ca.pem", "token.file", "my.token"));
    }

    private void configureWith(TlsIdentity identity) throws IOException {
        write("my", identity);
        configure(certificateSettings());
    }

    private static Map<String, String> certificateSettings() {
        return Map.of("tls.ca.file", "ca.pem", "tls.certificate.file", "my.pem", "tls.key.file", "my.key");
    }

    private void configure(Map<String, String> files) {
        Map<String, String> settings = new HashMap<>(Map.of("address", address));
        files.forEach((name, file) -> settings.put(name, dir.resolve(file).toString()));
        plugin.configure(settings);
    }

    private void write(String name, TlsIdentity identity) throws IOException {
        write(name + ".pem", identity.certificate());
        write(name + ".key", identity.key());
    }

    private void write(String name, String text) throws IOException {
        Files.writeString(dir.resolve(name), text);
    }
}
