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

/** The files by which the plugin and the sidecar know each other. No message from here quotes what they hold. */
final class Credentials {
    private static final Logger LOG = LoggerFactory.getLogger(Credentials.class);
    private static final String CA = "tls.ca.file";
    private static final String CERTIFICATE = "tls.certificate.file";
    private static final String KEY = "tls.key.file";
    private static final String TOKEN = "token.file";
    private static final List<String> SETTINGS = List.of(CA, CERTIFICATE, KEY, TOKEN);

    private static final int MAX_FILE_BYTES = 1 << 20;
    private static final long REREAD_NS = SECONDS.toNanos(1);
    private static final Metadata.Key<String> AUTHORIZATION =
            Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER);

    private final String prefix;
    private final Map<String, String> paths = new HashMap<>();
    private final RenewableTls tls = new RenewableTls();
    private volatile String token;
    private Map<String, String> tlsTexts = Map.of();
    private long readAt = System.nanoTime();
    private String complaint;

    Credentials(String prefix, Map<String, ?> configs, Address address) {
        this.prefix = prefix;
        configs.forEach((name, value) -> {
            String path = value == null ? "" : value.toString().strip();
            if (SETTINGS.contains(name) && !path.isEmpty()) {
                paths.put(name, path);
            } else if (!SETTINGS.contains(name) && name.matches("(?i)(tls|ssl|token).*")) {
                // A misspelt CA would send the token in the clear.
                throw wrong(name, "no such setting; the choices are " + String.join(", ", SETTINGS));
            }
        });
        if (address instanceof Address.Unix && !paths.isEmpty()) {
            throw wrong(paths.keySet().iterator().next(), "it is for HOST:PORT; a Unix socket needs no credential");
        }
        requireWith(CERTIFICATE, KEY);
        requireWith(KEY, CERTIFICATE);
        requireWith(CERTIFICATE, CA);
        load();
        if (token != null && !paths.containsKey(CA)) {
            LOG.warn("With no {}, the token travels to {} unencrypted", prefix + CA, address);
        }
    }

    NettyChannelBuilder secure(NettyChannelBuilder channel) {
        return paths.containsKey(CA) ? channel.useTransportSecurity().sslContext(tls) : channel.usePlaintext();
    }

    Metadata headers() {
        Metadata headers = new Metadata();
        if (token != null) {
            headers.put(AUTHORIZATION, "Bearer " + token);
        }
        return headers;
    }

    /** Reads the files again, at most once a second. Returns true if it takes a new connection to use them. */
    synchronized boolean refresh() {
        if (System.nanoTime() - readAt < REREAD_NS) {
            return false;
        }
        readAt = System.nanoTime();
        Map<String, String> before = tlsTexts;
        try {
            load();
            complaint = null;
        } catch (ConfigException e) {
            if (!e.getMessage().equals(complaint)) {
                LOG.warn("Keeping the credentials that were last read: {}", e.getMessage());
            }
            complaint = e.getMessage();
        }
        return !before.equals(tlsTexts);
    }

    /** All or none, since a certificate and its key are seldom replaced in the same instant. */
    private void load() {
        Map<String, String> texts = new HashMap<>();
        paths.keySet().forEach(setting -> texts.put(setting, read(setting)));
        String newToken = texts.remove(TOKEN);
        if (newToken != null && !newToken.matches("\\p{Graph}{16,4096}")) {
            throw wrong(TOKEN, paths.get(TOKEN) + ": it should hold 16 to 4096 ASCII characters with no spaces");
        }
        if (!texts.equals(tlsTexts)) {
            var issuers = parse(CA, () -> Pem.certificates(texts.get(CA)));
            var chain = parse(CERTIFICATE, () -> Pem.certificates(texts.get(CERTIFICATE)));
            var key = parse(KEY, () -> Pem.privateKey(texts.get(KEY), chain[0].getPublicKey()));
            tls.use(parse(CA, () -> RenewableTls.context(issuers, key, chain)));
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
            throw wrong(setting, e.getMessage());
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
            throw wrong(setting, paths.get(setting) + ": " + e.getMessage());
        }
    }

    private void requireWith(String setting, String needed) {
        if (paths.containsKey(setting) && !paths.containsKey(needed)) {
            throw wrong(setting, "it needs " + prefix + needed + " too");
        }
    }

    private ConfigException wrong(String setting, String why) {
        return new ConfigException(prefix + setting + ": " + why);
    }
}
