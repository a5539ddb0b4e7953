package io.coldlog.harness;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;

/**
 * An Iceberg catalog, as each program is told of it.
 *
 * @param warehouse null if the catalog decides where tables go
 */
public record Catalog(String url, String warehouse) {
    private static final String SQLITE = "sqlite:///";

    /** The one that scripts/with-servers provides, with its tables in MinIO. */
    public static Catalog rest() {
        return new Catalog(Project.server("COLDLOG_TEST_ICEBERG_URL"), null);
    }

    public static Catalog sqlite(Path dir, Path warehouse) {
        return new Catalog(SQLITE + dir.resolve("catalog.db"), warehouse.toString());
    }

    public static Catalog sqliteOverMinio(Path dir) {
        String warehouse = "s3://" + Project.server("COLDLOG_TEST_S3_BUCKET") + "/warehouse-" + UUID.randomUUID();
        return new Catalog(SQLITE + dir.resolve("catalog.db"), warehouse);
    }

    /** A {@code coldlog} command line, with the flags that name this catalog. */
    public List<String> command(String command, String... args) {
        List<String> line = new ArrayList<>(List.of(command, "--catalog", url));
        if (warehouse != null) {
            line.addAll(List.of("--warehouse", warehouse));
        }
        line.addAll(List.of(args));
        return line;
    }

    Map<String, String> pyIcebergProperties() {
        Map<String, String> properties = minio();
        properties.put("uri", url);
        return properties;
    }

    /** Statements that make it Spark's current catalog, and then these. */
    public List<String> inSpark(String... statements) {
        Map<String, String> properties = minio();
        properties.put("s3.path-style-access", "true");
        properties.put("io-impl", "org.apache.iceberg.io.ResolvingFileIO");
        properties.putAll(
                url.startsWith(SQLITE)
                        ? Map.of("type", "jdbc", "uri", url.replace(SQLITE, "jdbc:sqlite:"), "warehouse", warehouse)
                        : Map.of("type", "rest", "uri", url));
        // A SQLite file holds its tables under this name.
        List<String> all =
                new ArrayList<>(List.of("SET spark.sql.catalog.coldlog=org.apache.iceberg.spark.SparkCatalog"));
        properties.forEach((name, value) -> all.add("SET `spark.sql.catalog.coldlog.%s`=`%s`".formatted(name, value)));
        all.add("USE coldlog");
        all.addAll(List.of(statements));
        return all;
    }

    private static Map<String, String> minio() {
        return new HashMap<>(Map.of(
                "s3.endpoint", Project.server("COLDLOG_TEST_S3_ENDPOINT"),
                "client.region", Project.server("AWS_REGION"),
                "s3.access-key-id", Project.server("AWS_ACCESS_KEY_ID"),
                "s3.secret-access-key", Project.server("AWS_SECRET_ACCESS_KEY")));
    }
}
