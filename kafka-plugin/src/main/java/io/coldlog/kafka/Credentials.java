package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.Metadata;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import java.io.FileInputStream;
import java.io.IOException;
import java.security.GeneralSecurityException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The TLS certificates and token that authenticate the plugin and the sidecar to each other. They are read from files,
 * and no message from this class quotes the contents of those files.
 */
final class Credentials {
    private static final Logger LOG = LoggerFactory.getLogger(Credentials.class);
    private static final String CA = "tls.ca.file";
    private static final String CERTIFICATE = "tls.certificate.file";
    private static final String KEY = "tls.key.file";
    private static final String TOKEN = "token.file";
    private static final List<String> SETTINGS = List.of(CA, CERTIFICATE, KEY, TOKEN);

    private static final int MAX_FILE_BYTES = 1 << 20;
    private static final long RELOAD_INTERVAL_NS = SECONDS.toNanos(1);
    private static final Metadata.Key<String> AUTHORIZATION =
            Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER);

    private final String prefix;
    private final Map<String, String> paths = new HashMap<>();
    private final ReloadableSslContext tls = new ReloadableSslContext();
    private volatile String token;
    private Map<String, String> tlsTexts = Map.of();
    private long readAtNs = System.nanoTime();
    private String lastError;

    Credentials(String prefix, Map<String, ?> configs, Address address) {
        this.prefix = prefix;
        configs.forEach((name, value) -> {
            String path = value == null ? "" : value.toString().strip();
            if (SETTINGS.contains(name) && !path.isEmpty()) {
                paths.put(name, path);
            } else if (!SETTINGS.contains(name) && name.matches("(?i)(tls|ssl|token).*")) {
                // If a misspelt CA setting were ignored, the token would be sent unencrypted.
                throw invalid(name, "no such setting; the choices are " + String.join(", ", SETTINGS));
            }
        });
        if (address instanceof Address.Unix && !paths.isEmpty()) {
            throw invalid(
                    paths.keySet().iterator().next(),
                    "applies only to a HOST:PORT address; a Unix socket needs no credential");
        }
        requireWith(CERTIFICATE, KEY);
        requireWith(KEY, CERTIFICATE);
        requireWith(CERTIFICATE, CA);
        load();
        if (token != null && !paths.containsKey(CA)) {
            LOG.warn("{} is not set, so the token is sent to {} unencrypted", prefix + CA, address);
        }
    }

    /** Enables TLS on the channel if a CA is configured, and plaintext otherwise. */
    NettyChannelBuilder configureTls(NettyChannelBuilder channel) {
        return paths.containsKey(CA) ? channel.useTransportSecurity().sslContext(tls) : channel.usePlaintext();
    }

    /** Returns new call headers, which carry the token if one is configured. */
    Metadata headers() {
        Metadata headers = new Metadata();
        if (token != null) {
            headers.put(AUTHORIZATION, "Bearer " + token);
        }
        return headers;
    }

    /**
     * Reloads the files, at most once a second. Returns true if the TLS files changed, which needs a new connection.
     */
    synchronized boolean refresh() {
        if (System.nanoTime() - readAtNs < RELOAD_INTERVAL_NS) {
            return false;
        }
        readAtNs = System.nanoTime();
        Map<String, String> before = tlsTexts;
        try {
            load();
            lastError = null;
        } catch (ConfigException e) {
            if (!e.getMessage().equals(lastError)) {
                LOG.warn("Keeping the credentials that were last read: {}", e.getMessage());
            }
            lastError = e.getMessage();
        }
        return !before.equals(tlsTexts);
    }

    /** Loads all of the files or none, since a certificate and its key are seldom replaced at the same instant. */
    private void load() {
        Map<String, String> texts = new HashMap<>();
        paths.keySet().forEach(setting -> texts.put(setting, read(setting)));
        String newToken = texts.remove(TOKEN);
        if (newToken != null && !newToken.matches("\\p{Graph}{16,4096}")) {
            throw invalid(TOKEN, paths.get(TOKEN) + ": it should hold 16 to 4096 ASCII characters with no spaces");
        }
        if (!texts.equals(tlsTexts)) {
            var issuers = parse(CA, () -> Pem.certificates(texts.get(CA)));
            var chain = parse(CERTIFICATE, () -> Pem.certificates(texts.get(CERTIFICATE)));
            var key = parse(KEY, () -> Pem.privateKey(texts.get(KEY), chain[0].getPublicKey()));
            tls.use(parse(CA, () -> ReloadableSslContext.context(issuers, key, chain)));
            tlsTexts = texts;
            LOG.info("Read the TLS certificates for the coldlog sidecar");
        }
        token = newToken;
    }

    private String read(String setting) {
        // Unlike a channel, a FileInputStream does not fail on a thread that the broker has interrupted.
        try (var file = new FileInputStream(paths.get(setting))) {
            return new String(file.readNBytes(MAX_FILE_BYTES), UTF_8)
                    .replace("\uFEFF", "")
                    .strip();
        } catch (IOException e) {
            throw invalid(setting, e.getMessage());
        }
    }

    private interface Parser<T> {
        T parse() throws GeneralSecurityException, IOException;
    }

    /** Returns null for a setting that is absent. */
    private <T> T parse(String setting, Parser<T> parser) {
        try {
            return paths.containsKey(setting) ? parser.parse() : null;
        } catch (GeneralSecurityException | IOException e) {
            throw invalid(setting, paths.get(setting) + ": " + e.getMessage());
        }
    }

    private void requireWith(String setting, String needed) {
        if (paths.containsKey(setting) && !paths.containsKey(needed)) {
            throw invalid(setting, "it needs " + prefix + needed + " too");
        }
    }

    private ConfigException invalid(String setting, String reason) {
        return new ConfigException(prefix + setting + ": " + reason);
    }
}
