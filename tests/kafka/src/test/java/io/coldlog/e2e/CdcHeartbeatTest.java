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

/** Debezium's heartbeats tell a quiet source from a dead one. */
class CdcHeartbeatTest extends CdcTest {
    /** Several heartbeats. */
    private static final int LONG_SECONDS = 4;

    @Test
    void silenceStaysShortWhileDebeziumIdlesAndGrowsOnceItIsKilled() throws Exception {
        debezium.start();
        String http = Ports.reserve();
        Mirror mirror = mirror("--interval=200ms", "--apply-interval=200ms", "--http", http, "--name", database.name());
        awaitApplied(mirror);
        long lastChange = System.nanoTime();
        Callable<Boolean> isIdle = () -> System.nanoTime() - lastChange > 2e9 * LONG_SECONDS;

        mirror.await("a heartbeat in the metrics", () -> isIdle.call() && inMetrics(http) < LONG_SECONDS);
        mirror.await("a heartbeat in the status", () -> inStatus() < LONG_SECONDS);
        debezium.kill();
        mirror.await("silence in the metrics", () -> inMetrics(http) > LONG_SECONDS);
        mirror.await("silence in the status", () -> inStatus() > LONG_SECONDS);
    }

    /** In seconds, or NaN while there is none. */
    private double inMetrics(String address) throws IOException {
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

    /** The same. */
    private double inStatus() throws Exception {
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
