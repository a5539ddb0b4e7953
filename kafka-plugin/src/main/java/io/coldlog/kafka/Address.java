package io.coldlog.kafka;

import java.net.URI;
import java.net.URISyntaxException;
import java.nio.charset.StandardCharsets;
import org.apache.kafka.common.config.ConfigException;

/** Where the sidecar listens. */
sealed interface Address {
    /** The size of {@code sun_path} on Linux, less its terminator. */
    int MAX_SOCKET_PATH = 107;

    record Unix(String path) implements Address {
        @Override
        public String toString() {
            return "unix:" + path;
        }
    }

    record Tcp(String host, int port) implements Address {
        @Override
        public String toString() {
            return host + ":" + port;
        }
    }

    /** {@code prefix} is that of the settings, for errors. */
    static Address parse(String prefix, Object setting) {
        String text = setting == null ? "" : setting.toString().strip();
        if (text.startsWith("unix:")) {
            String path = text.replaceFirst("^unix:(//(?=/))?", "");
            if (path.isEmpty() || path.getBytes(StandardCharsets.UTF_8).length > MAX_SOCKET_PATH) {
                throw invalid(prefix, setting, "a socket's path has 1 to " + MAX_SOCKET_PATH + " bytes");
            }
            return new Unix(path);
        }
        String expected = "expected the sidecar's address, as HOST:PORT or unix:PATH";
        try {
            URI uri = new URI("//" + text);
            Tcp tcp = new Tcp(uri.getHost(), uri.getPort());
            if (tcp.port() < 1 || tcp.port() > 65535 || !tcp.toString().equals(text)) {
                throw invalid(prefix, setting, expected);
            }
            return tcp;
        } catch (URISyntaxException e) {
            throw invalid(prefix, setting, expected);
        }
    }

    private static ConfigException invalid(String prefix, Object setting, String why) {
        return new ConfigException(prefix + "address", setting, why);
    }
}
