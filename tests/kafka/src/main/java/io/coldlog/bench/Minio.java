package io.coldlog.bench;

import io.coldlog.harness.Await;
import io.coldlog.harness.Child;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** The store that scripts/bench provides. Traffic is by its own count, so it is counted alike for everyone. */
final class Minio {
    static final String NEAR = Project.server("COLDLOG_TEST_S3_ENDPOINT");
    static final String FAR = Project.server("COLDLOG_BENCH_FAR_ENDPOINT");
    /** While this file exists, the far store has a slow tail. */
    static final Path SLOW_TAIL = Path.of(Project.server("COLDLOG_BENCH_SLOW_TAIL"));
    /** The bucket, as rclone names it. */
    static final String REMOTE = ":s3:" + Project.server("COLDLOG_TEST_S3_BUCKET");

    private static final long QUIET_MS = 300;
    private static final HttpClient HTTP =
            HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();

    record Traffic(double gets, double sentBytes) {
        Traffic since(Traffic before) {
            return new Traffic(gets - before.gets, sentBytes - before.sentBytes);
        }
    }

    private Minio() {}

    /** Once downloads have stopped, so that read-ahead which nobody used is counted too. */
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
        var request = HttpRequest.newBuilder(URI.create(NEAR + "/minio/metrics/v3/api/requests"));
        var reply = HTTP.send(request.timeout(Await.PATIENCE).build(), BodyHandlers.ofString());
        if (reply.statusCode() != 200) {
            throw new IOException("MinIO's metrics gave status " + reply.statusCode());
        }
        return reply.body();
    }

    private static double sum(String page, String series) {
        return page.lines()
                .filter(line -> line.startsWith(series))
                .mapToDouble(line -> Double.parseDouble(line.substring(line.lastIndexOf(' '))))
                .sum();
    }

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
                        NEAR,
                        "RCLONE_S3_ACCESS_KEY_ID",
                        Project.server("AWS_ACCESS_KEY_ID"),
                        "RCLONE_S3_SECRET_ACCESS_KEY",
                        Project.server("AWS_SECRET_ACCESS_KEY"),
                        "AWS_EC2_METADATA_DISABLED",
                        "true"));
        new Child("rclone", builder, Project.logs("bench").resolve("rclone.log")).awaitSuccess();
    }
}
