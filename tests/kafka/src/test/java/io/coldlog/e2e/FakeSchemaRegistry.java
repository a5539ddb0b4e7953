package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;

/** A fake schema registry that serves the schema files written by the Avro converter in tests/kafka/debezium. */
final class FakeSchemaRegistry implements AutoCloseable {
    private final HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
    private final Path folder;

    FakeSchemaRegistry(Path folder) throws IOException {
        this.folder = Files.createDirectories(folder);
        server.createContext("/schemas/ids/", this::serve);
        server.start();
    }

    Path folder() {
        return folder;
    }

    String url() {
        return "http://127.0.0.1:" + server.getAddress().getPort();
    }

    private void serve(HttpExchange exchange) throws IOException {
        try (exchange) {
            Path file =
                    folder.resolve(Path.of(exchange.getRequestURI().getPath()).getFileName());
            byte[] body =
                    new Gson().toJson(Map.of("schema", Files.readString(file))).getBytes(UTF_8);
            exchange.sendResponseHeaders(200, body.length);
            exchange.getResponseBody().write(body);
        }
    }

    @Override
    public void close() {
        server.stop(0);
    }
}
