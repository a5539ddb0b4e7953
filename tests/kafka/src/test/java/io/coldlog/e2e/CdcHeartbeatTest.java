package io.coldlog.e2e;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonPrimitive;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.Ports;
import java.io.IOException;
import java.net.Proxy;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.Callable;
import org.junit.jupiter.api.Test;

/** Tests that the mirror uses Debezium's heartbeats to distinguish an idle source from a dead one. */
class CdcHeartbeatTest extends CdcTest {
    /** A time that spans several heartbeats. */
    private static final int SILENCE_THRESHOLD_S = 4;

    @Test
    void silenceStaysShortWhileDebeziumIdlesAndGrowsOnceItIsKilled() throws Exception {
        debezium.start();
        String http = Ports.reserve();
        Mirror mirror = mirror("--interval=200ms", "--apply-interval=200ms", "--http", http, "--name", database.name());
        awaitApplied(mirror);
        long lastChange = System.nanoTime();
        Callable<Boolean> isIdle = () -> System.nanoTime() - lastChange > 2e9 * SILENCE_THRESHOLD_S;

        mirror.await("a heartbeat in the metrics", () -> isIdle.call() && silenceInMetrics(http) < SILENCE_THRESHOLD_S);
        mirror.await("a heartbeat in the status", () -> silenceInStatus() < SILENCE_THRESHOLD_S);
        debezium.kill();
        mirror.await("silence in the metrics", () -> silenceInMetrics(http) > SILENCE_THRESHOLD_S);
        mirror.await("silence in the status", () -> silenceInStatus() > SILENCE_THRESHOLD_S);
    }

    /** Returns the source's silence in seconds according to the metrics, or NaN if it is not reported yet. */
    private double silenceInMetrics(String address) throws IOException {
        String name = "coldlog_mirror_source_silence_seconds{table=\"%s\"} ".formatted(qualified("meta_log"));
        var connection = URI.create("http://" + address + "/metrics").toURL().openConnection(Proxy.NO_PROXY);
        try (var page = connection.getInputStream()) {
            return new String(page.readAllBytes(), StandardCharsets.UTF_8)
                    .lines()
                    .filter(line -> line.startsWith(name))
                    .mapToDouble(line -> Double.parseDouble(line.substring(name.length())))
                    .findFirst()
                    .orElse(Double.NaN);
        }
    }

    /**
     * Returns the source's silence in seconds according to {@code coldlog status}, or NaN if it is not reported yet.
     */
    private double silenceInStatus() throws Exception {
        for (JsonElement mirror : archive.status().getAsJsonArray("mirrors")) {
            for (JsonElement each : mirror.getAsJsonObject().getAsJsonArray("tables")) {
                JsonObject table = each.getAsJsonObject();
                JsonElement silence = table.get("source_silence_ms");
                if (table.get("table").getAsString().equals(qualified("meta_log"))
                        && silence instanceof JsonPrimitive) {
                    return silence.getAsDouble() / 1e3;
                }
            }
        }
        return Double.NaN;
    }
}
