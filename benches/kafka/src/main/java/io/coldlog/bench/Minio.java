package io.coldlog.bench;

import io.coldlog.harness.Await;
import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/**
 * The MinIO server that scripts/bench provides. Traffic is read from MinIO's metrics, so it is counted the same way for
 * every backend.
 */
final class Minio {
    /** MinIO's own endpoint, on loopback. */
    static final String LOW_LATENCY = Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT");
    /** The endpoint of a proxy that delays each request and limits each connection's bandwidth. */
    static final String HIGH_LATENCY = Project.requireEnv("COLDLOG_BENCH_FAR_ENDPOINT");
    /** While this file exists, the proxy stalls a small share of GET requests. */
    static final Path SLOW_TAIL = Path.of(Project.requireEnv("COLDLOG_BENCH_SLOW_TAIL"));
    /** The bucket's name in rclone's syntax. */
    static final String REMOTE = ":s3:" + Project.requireEnv("COLDLOG_TEST_S3_BUCKET");

    private static final long QUIET_MS = 300;
    private static final HttpClient HTTP =
            HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();

    record Traffic(double gets, double sentBytes) {
        Traffic since(Traffic before) {
            return new Traffic(gets - before.gets, sentBytes - before.sentBytes);
        }
    }

    private Minio() {}

    /** Returns the total traffic after downloads have stopped, so that unused read-ahead is counted too. */
    static Traffic traffic() throws Exception {
        Traffic[] last = {trafficNow()};
        Await.until("the downloads to stop", () -> {
            Thread.sleep(QUIET_MS);
            Traffic before = last[0];
            last[0] = trafficNow();
            return last[0].since(before).sentBytes() < Backlog.MIB / 8;
        });
        return last[0];
    }

    static double receivedBytes() throws IOException, InterruptedException {
        return sum(metrics(), "minio_api_requests_traffic_received_bytes{");
    }

    private static Traffic trafficNow() throws IOException, InterruptedException {
        String page = metrics();
        return new Traffic(
                sum(page, "minio_api_requests_total{name=\"GetObject\""),
                sum(page, "minio_api_requests_traffic_sent_bytes{"));
    }

    private static String metrics() throws IOException, InterruptedException {
        var request = HttpRequest.newBuilder(URI.create(LOW_LATENCY + "/minio/metrics/v3/api/requests"));
        var reply = HTTP.send(request.timeout(Await.TIMEOUT).build(), BodyHandlers.ofString());
        if (reply.statusCode() != 200) {
            throw new IOException("MinIO's metrics endpoint returned status " + reply.statusCode());
        }
        return reply.body();
    }

    private static double sum(String page, String series) {
        return page.lines()
                .filter(line -> line.startsWith(series))
                .mapToDouble(line -> Double.parseDouble(line.substring(line.lastIndexOf(' '))))
                .sum();
    }

    /** Deletes every object in the bucket. */
    static void empty() throws IOException, InterruptedException {
        rclone(List.of("delete", REMOTE));
    }

    static void rclone(List<String> args) throws IOException, InterruptedException {
        ProcessBuilder builder = new ProcessBuilder(System.getProperty("bench.rclone"), "--config=");
        builder.command().addAll(args);
        builder.environment().keySet().removeIf(name -> name.startsWith("RCLONE_"));
        builder.environment()
                .putAll(Map.of(
                        "RCLONE_S3_PROVIDER",
                        "Minio",
                        "RCLONE_S3_ENDPOINT",
                        LOW_LATENCY,
                        "RCLONE_S3_ACCESS_KEY_ID",
                        Project.requireEnv("AWS_ACCESS_KEY_ID"),
                        "RCLONE_S3_SECRET_ACCESS_KEY",
                        Project.requireEnv("AWS_SECRET_ACCESS_KEY"),
                        "AWS_EC2_METADATA_DISABLED",
                        "true"));
        new ChildProcess("rclone", builder, Project.logs("bench").resolve("rclone.log")).awaitSuccess();
    }
}
