package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.google.gson.JsonPrimitive;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import io.coldlog.harness.Await;
import io.coldlog.harness.Catalog;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.Queue;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** A proxy between mirrors and the real REST catalog, which injects faults into commits that add a snapshot. */
final class CatalogProxy implements AutoCloseable {
    record Reply(int status, byte[] body) {
        static final Reply GATEWAY_TIMEOUT = new Reply(504, "the catalog took too long".getBytes(UTF_8));
    }

    interface Fault {
        /** Returns the reply to a commit. Calling {@code commit} forwards the commit to the catalog. */
        Reply answer(Callable<Reply> commit) throws Exception;
    }

    private final Queue<Fault> faults = new ConcurrentLinkedQueue<>();
    private final ExecutorService threads = Executors.newCachedThreadPool();
    private final HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
    private final HttpClient client = HttpClient.newBuilder()
            .version(HttpClient.Version.HTTP_1_1)
            .proxy(HttpClient.Builder.NO_PROXY)
            .build();

    private volatile JsonPrimitive hidden;

    CatalogProxy() throws IOException {
        server.createContext("/", this::serve);
        server.setExecutor(threads);
        server.start();
    }

    Catalog catalog() {
        return new Catalog("http://127.0.0.1:" + server.getAddress().getPort(), null);
    }

    /** Queues a fault. Each fault applies to one commit, in the order they were queued. */
    void atNextCommit(Fault fault) {
        faults.add(fault);
    }

    /** Removes an endpoint from the configuration that the catalog advertises. */
    void hideEndpoint(String endpoint) {
        hidden = new JsonPrimitive(endpoint);
    }

    private Reply withoutHidden(Reply config) {
        JsonObject json = JsonParser.parseString(new String(config.body, UTF_8)).getAsJsonObject();
        json.getAsJsonArray("endpoints").remove(hidden);
        return new Reply(config.status, json.toString().getBytes(UTF_8));
    }

    private void serve(HttpExchange exchange) throws IOException {
        try (exchange) {
            byte[] body = exchange.getRequestBody().readAllBytes();
            var request = HttpRequest.newBuilder(URI.create(Catalog.rest().url() + exchange.getRequestURI()))
                    .method(exchange.getRequestMethod(), BodyPublishers.ofByteArray(body))
                    .header("Content-Type", "application/json")
                    .timeout(Await.TIMEOUT)
                    .build();
            Callable<Reply> forward = () -> {
                var response = client.send(request, BodyHandlers.ofByteArray());
                return new Reply(response.statusCode(), response.body());
            };
            Fault fault = new String(body, UTF_8).contains("\"add-snapshot\"") ? faults.poll() : null;
            Reply reply = fault == null ? forward.call() : fault.answer(forward);
            if (hidden != null && exchange.getRequestURI().getPath().equals("/v1/config")) {
                reply = withoutHidden(reply);
            }
            exchange.sendResponseHeaders(reply.status, reply.body.length == 0 ? -1 : reply.body.length);
            exchange.getResponseBody().write(reply.body);
        } catch (Exception e) {
            throw new IOException(e);
        }
    }

    @Override
    public void close() {
        server.stop(0);
        threads.shutdownNow();
    }
}
