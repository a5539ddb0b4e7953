package io.coldlog.iceberg;

import java.net.InetSocketAddress;
import java.util.Map;
import java.util.Objects;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.server.Server;

/**
 * Runs Iceberg's REST servlet over a JDBC catalog, with tables in the bucket that scripts/with-servers provides. The
 * argument is a directory for the database. Iceberg's ready-made server is not used, since it listens on every
 * interface.
 */
public final class RestCatalog {
    /** The prefix is not ASCII, so that every test shows that such a location works. */
    private static final String WAREHOUSE_PREFIX = "almacén";

    private RestCatalog() {}

    public static void main(String[] args) throws Exception {
        JdbcCatalog catalog = new JdbcCatalog();
        catalog.initialize(
                "rest",
                Map.ofEntries(
                        Map.entry("uri", "jdbc:sqlite:" + args[0] + "/catalog.db"),
                        // SQLite has one writer at a time.
                        Map.entry("clients", "1"),
                        Map.entry("jdbc.strict-mode", "true"),
                        // The first schema version does not support views.
                        Map.entry("jdbc.schema-version", "V1"),
                        Map.entry("warehouse", "s3://" + variable("COLDLOG_TEST_S3_BUCKET") + "/" + WAREHOUSE_PREFIX),
                        Map.entry("io-impl", "org.apache.iceberg.aws.s3.S3FileIO"),
                        // The default client factory also needs the SDKs for KMS, Glue and DynamoDB.
                        Map.entry(
                                "s3.client-factory-impl", "org.apache.iceberg.aws.s3.DefaultS3FileIOAwsClientFactory"),
                        Map.entry("http-client.type", "urlconnection"),
                        Map.entry("client.region", variable("AWS_REGION")),
                        Map.entry("s3.endpoint", variable("COLDLOG_TEST_S3_ENDPOINT")),
                        Map.entry("s3.path-style-access", "true"),
                        Map.entry("s3.access-key-id", variable("AWS_ACCESS_KEY_ID")),
                        Map.entry("s3.secret-access-key", variable("AWS_SECRET_ACCESS_KEY"))));
        var context = new ServletContextHandler();
        context.addServlet(new RESTCatalogServlet(new RESTCatalogAdapter(catalog)), "/*");
        Server server = new Server(new InetSocketAddress("127.0.0.1", 0));
        server.setHandler(context);
        server.start();
        System.out.println("ready http://127.0.0.1:" + server.getURI().getPort() + "/");
        server.join();
    }

    private static String variable(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set: start minio first");
    }
}
