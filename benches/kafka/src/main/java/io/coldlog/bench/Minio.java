package io.coldlog.bench;

import static java.util.stream.Collectors.toMap;

import io.coldlog.harness.Await;
import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** The MinIO server that scripts/bench provides. */
final class Minio {
    /** MinIO's own endpoint, on loopback. */
    static final String LOW_LATENCY = Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT");
    /** A proxy that delays each request and limits each connection's bandwidth. It has no files of its own. */
    static final FarStore PROXY = new FarStore(LOW_LATENCY);

    static final String HIGH_LATENCY = PROXY.endpoint();
    /** The bucket's name in rclone's syntax. */
    static final String REMOTE = ":s3:" + Project.requireEnv("COLDLOG_TEST_S3_BUCKET");

    private static final HttpClient HTTP =
            HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();

    private Minio() {}

    static double receivedBytes() throws IOException, InterruptedException {
        return sum(metrics(), "minio_api_requests_traffic_received_bytes{");
    }

    /** Returns the downloads so far, from MinIO's metrics. */
    static Traffic traffic() throws IOException, InterruptedException {
        String page = metrics();
        return new Traffic(
                sum(page, "minio_api_requests_total{name=\"GetObject\""),
                sum(page, "minio_api_requests_traffic_sent_bytes{"),
                0);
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

    /** Returns the size of every object in the bucket, by key. */
    static Map<String, Long> objects() throws IOException, InterruptedException {
        Path listing = Project.logs("bench").resolve("objects.txt");
        rclone(List.of("lsf", "--recursive", "--files-only", "--format=sp", REMOTE), Redirect.to(listing.toFile()));
        return Files.readAllLines(listing).stream()
                .map(line -> line.split(";", 2))
                .collect(toMap(fields -> fields[1], fields -> Long.parseLong(fields[0])));
    }

    /** Downloads objects to the paths in {@code dir} that their keys name. */
    static void download(List<String> keys, Path dir) throws IOException, InterruptedException {
        Path list = Files.write(Project.logs("bench").resolve("downloads.txt"), keys);
        rclone(List.of("copy", "--files-from-raw=" + list, "--ignore-checksum", REMOTE, dir.toString()));
    }

    static void rclone(List<String> args) throws IOException, InterruptedException {
        rclone(args, Redirect.PIPE);
    }

    private static void rclone(List<String> args, Redirect output) throws IOException, InterruptedException {
        ProcessBuilder builder =
                new ProcessBuilder(System.getProperty("bench.rclone"), "--config=").redirectOutput(output);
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
