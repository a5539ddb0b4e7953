package io.coldlog.harness;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.security.GeneralSecurityException;
import java.security.MessageDigest;
import java.time.ZoneOffset;
import java.time.ZonedDateTime;
import java.time.format.DateTimeFormatter;
import java.util.HexFormat;
import java.util.List;
import java.util.UUID;
import java.util.regex.Pattern;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;

/** A store under a new prefix in the S3 bucket that scripts/with-servers provides. */
final class S3Store implements Store {
    private static final Pattern KEY = Pattern.compile("<Key>([^<]*)</Key>");
    private static final String SIGNED_HEADERS = "host;x-amz-date";

    private final URI endpoint = URI.create(Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT"));
    private final String bucket = Project.requireEnv("COLDLOG_TEST_S3_BUCKET");
    private final String region = Project.requireEnv("AWS_REGION");
    private final String accessKey = Project.requireEnv("AWS_ACCESS_KEY_ID");
    private final String secretKey = Project.requireEnv("AWS_SECRET_ACCESS_KEY");
    private final String root = "kafka-" + UUID.randomUUID();
    private final HttpClient http = HttpClient.newBuilder()
            .version(HttpClient.Version.HTTP_1_1)
            .proxy(HttpClient.Builder.NO_PROXY)
            .build();

    @Override
    public String config() {
        return "url = 's3://%s/%s'\nendpoint = '%s'\nregion = '%s'".formatted(bucket, root, endpoint, region);
    }

    @Override
    public List<String> keys(String prefix) throws Exception {
        String query = "list-type=2&prefix=" + URLEncoder.encode(root + "/" + prefix, UTF_8);
        var response = http.send(signedGet("/" + bucket, query), BodyHandlers.ofString());
        if (!response.body().contains("<IsTruncated>false</IsTruncated>")) {
            throw new IOException("expected one whole page of keys, got " + response.body());
        }
        return KEY.matcher(response.body())
                .results()
                .map(key -> key.group(1).substring(root.length() + 1))
                .toList();
    }

    /** Signs a GET with AWS Signature Version 4. One listing request does not justify an SDK dependency. */
    private HttpRequest signedGet(String path, String query) throws GeneralSecurityException {
        String time = DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmss'Z'").format(ZonedDateTime.now(ZoneOffset.UTC));
        String scope = time.substring(0, 8) + "/" + region + "/s3/aws4_request";
        String headers = "host:" + endpoint.getAuthority() + "\nx-amz-date:" + time + "\n";
        String request = String.join("\n", "GET", path, query, headers, SIGNED_HEADERS, sha256(""));
        byte[] key = ("AWS4" + secretKey).getBytes(UTF_8);
        for (String part : scope.split("/")) {
            key = hmac(key, part);
        }
        byte[] signature = hmac(key, String.join("\n", "AWS4-HMAC-SHA256", time, scope, sha256(request)));
        return HttpRequest.newBuilder(endpoint.resolve(path + "?" + query))
                .timeout(Await.TIMEOUT)
                .header("x-amz-date", time)
                .header(
                        "Authorization",
                        "AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s"
                                .formatted(
                                        accessKey,
                                        scope,
                                        SIGNED_HEADERS,
                                        HexFormat.of().formatHex(signature)))
                .build();
    }

    private static String sha256(String text) throws GeneralSecurityException {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(UTF_8)));
    }

    private static byte[] hmac(byte[] key, String text) throws GeneralSecurityException {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(UTF_8));
    }
}
