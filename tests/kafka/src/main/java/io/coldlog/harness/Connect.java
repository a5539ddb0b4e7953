package io.coldlog.harness;

import com.google.gson.Gson;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.Callable;

/**
 * A standalone Kafka Connect worker that runs as a child process. It starts on first use, and again after it is killed.
 */
public final class Connect implements AutoCloseable {
    /**
     * The worker's settings. Offsets are saved only when a connector stops, so tests know what is resent after a kill.
     */
    private static final String SETTINGS = """
            bootstrap.servers=%s
            listeners=%s
            offset.storage.file.filename=%s
            offset.flush.interval.ms=3600000
            key.converter=org.apache.kafka.connect.json.JsonConverter
            value.converter=org.apache.kafka.connect.json.JsonConverter
            plugin.discovery=service_load
            """;

    private final SingleBrokerStack stack;
    private final HttpClient client = HttpClient.newBuilder()
            .version(HttpClient.Version.HTTP_1_1)
            .proxy(HttpClient.Builder.NO_PROXY)
            .build();
    private ChildProcess process;
    private String url;

    public Connect(SingleBrokerStack stack) {
        this.stack = stack;
    }

    /** Returns the URL of the worker's REST API, which stays the same across restarts. */
    public String url() throws Exception {
        if (url == null) {
            url = "http://" + Ports.reserve();
        }
        return url;
    }

    void add(String connector, Map<String, String> settings) throws Exception {
        startIfNeeded();
        expect(201, send("PUT", "/connectors/" + connector + "/config", new Gson().toJson(settings)));
    }

    /** Adds a connector in the stopped state, so that it has settings but runs no task. */
    void addStopped(String connector, Map<String, String> settings) throws Exception {
        startIfNeeded();
        var request = Map.of("name", connector, "config", settings, "initial_state", "STOPPED");
        expect(201, send("POST", "/connectors", new Gson().toJson(request)));
    }

    /** Removes a connector gracefully, and keeps its offsets. */
    void remove(String connector) throws Exception {
        if (process.isAlive()) {
            expect(204, send("DELETE", "/connectors/" + connector, ""));
        }
    }

    /** Waits until the condition holds. Fails immediately if the connector fails. */
    void await(String connector, String what, Callable<Boolean> condition) throws Exception {
        process.await(what, () -> {
            String status =
                    send("GET", "/connectors/" + connector + "/status", "").body();
            if (status.contains("\"FAILED\"")) {
                throw new AssertionError(status);
            }
            return condition.call();
        });
    }

    private void startIfNeeded() throws Exception {
        if (process != null && process.isAlive()) {
            return;
        }
        Path dir = Files.createDirectories(stack.dir().resolve("connect"));
        Path config = Files.writeString(
                dir.resolve("worker.properties"),
                SETTINGS.formatted(stack.broker().bootstrap(), url(), dir.resolve("offsets")));
        var builder =
                new ProcessBuilder(Project.testFile("kafka/debezium/connect").toString(), config.toString());
        process = new ChildProcess("Kafka Connect", builder, stack.logs().resolve("connect.log"));
        process.await("Kafka Connect to start", () -> {
            try {
                return send("GET", "/health", "").statusCode() == 200;
            } catch (IOException notListening) {
                return false;
            }
        });
    }

    private HttpResponse<String> send(String method, String path, String body)
            throws IOException, InterruptedException {
        var request = HttpRequest.newBuilder(URI.create(url + path))
                .method(method, BodyPublishers.ofString(body))
                .header("Content-Type", "application/json")
                .timeout(Await.TIMEOUT)
                .build();
        return client.send(request, BodyHandlers.ofString());
    }

    private static void expect(int status, HttpResponse<String> response) {
        if (response.statusCode() != status) {
            throw new AssertionError(response + ": " + response.body());
        }
    }

    /** Kills the worker with SIGKILL. */
    public void kill() {
        if (process != null) {
            process.kill();
        }
    }

    @Override
    public void close() {
        kill();
    }
}
