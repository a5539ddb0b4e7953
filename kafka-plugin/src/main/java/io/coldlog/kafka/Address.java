package io.coldlog.kafka;

import java.net.URI;
import java.net.URISyntaxException;
import java.nio.charset.StandardCharsets;
import org.apache.kafka.common.config.ConfigException;

/** The address that the sidecar listens on: a Unix socket, or a TCP host and port. */
interface Address {
    /** The size of {@code sun_path} on Linux, less its terminator. */
    int MAX_SOCKET_PATH = 107;

    /** The path of a Unix socket, written as {@code unix:PATH}. */
    final class Unix implements Address {
        final String path;

        Unix(String path) {
            this.path = path;
        }

        @Override
        public String toString() {
            return "unix:" + path;
        }
    }

    /** A TCP address, written as {@code HOST:PORT}. */
    final class Tcp implements Address {
        final String host;
        final int port;

        Tcp(String host, int port) {
            this.host = host;
            this.port = port;
        }

        @Override
        public String toString() {
            return host + ":" + port;
        }
    }

    /** Parses the {@code address} setting. Errors name the setting with {@code prefix} in front. */
    static Address parse(String prefix, Object setting) {
        String text = setting == null ? "" : setting.toString().strip();
        if (text.startsWith("unix:")) {
            String path = text.replaceFirst("^unix:(//(?=/))?", "");
            if (path.isEmpty() || path.getBytes(StandardCharsets.UTF_8).length > MAX_SOCKET_PATH) {
                throw invalid(prefix, setting, "a socket path must be 1 to " + MAX_SOCKET_PATH + " bytes long");
            }
            return new Unix(path);
        }
        String expected = "expected the sidecar's address, as HOST:PORT or unix:PATH";
        try {
            URI uri = new URI("//" + text);
            Tcp tcp = new Tcp(uri.getHost(), uri.getPort());
            if (tcp.port < 1 || tcp.port > 65535 || !tcp.toString().equals(text)) {
                throw invalid(prefix, setting, expected);
            }
            return tcp;
        } catch (URISyntaxException e) {
            throw invalid(prefix, setting, expected);
        }
    }

    private static ConfigException invalid(String prefix, Object setting, String reason) {
        return new ConfigException(prefix + "address", setting, reason);
    }
}
