package io.coldlog.harness;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;

/**
 * An Iceberg catalog, with the settings that coldlog, PyIceberg and Spark each need to reach it.
 *
 * @param warehouse the location of new tables, or null if the catalog chooses it
 */
public record Catalog(String url, String warehouse) {
    private static final String SQLITE = "sqlite:///";

    /** Returns the REST catalog that scripts/with-servers provides, with its tables in MinIO. */
    public static Catalog rest() {
        return new Catalog(Project.requireEnv("COLDLOG_TEST_ICEBERG_URL"), null);
    }

    /** Returns a SQLite catalog in {@code dir}, with its tables in a local directory. */
    public static Catalog sqlite(Path dir, Path warehouse) {
        return new Catalog(SQLITE + dir.resolve("catalog.db"), warehouse.toString());
    }

    /** Returns a SQLite catalog in {@code dir}, with its tables in MinIO. */
    public static Catalog sqliteOverMinio(Path dir) {
        String warehouse = "s3://" + Project.requireEnv("COLDLOG_TEST_S3_BUCKET") + "/warehouse-" + UUID.randomUUID();
        return new Catalog(SQLITE + dir.resolve("catalog.db"), warehouse);
    }

    /** Returns the arguments of a {@code coldlog} command, including the flags that select this catalog. */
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

    /** Returns Spark SQL that selects this catalog, followed by {@code statements}. */
    public List<String> inSpark(String... statements) {
        Map<String, String> properties = minio();
        properties.put("s3.path-style-access", "true");
        properties.put("io-impl", "org.apache.iceberg.io.ResolvingFileIO");
        properties.putAll(
                url.startsWith(SQLITE)
                        ? Map.of("type", "jdbc", "uri", url.replace(SQLITE, "jdbc:sqlite:"), "warehouse", warehouse)
                        : Map.of("type", "rest", "uri", url));
        // The catalog must be named coldlog, since a SQLite catalog stores its tables under that name.
        List<String> all =
                new ArrayList<>(List.of("SET spark.sql.catalog.coldlog=org.apache.iceberg.spark.SparkCatalog"));
        properties.forEach((name, value) -> all.add("SET `spark.sql.catalog.coldlog.%s`=`%s`".formatted(name, value)));
        all.add("USE coldlog");
        all.addAll(List.of(statements));
        return all;
    }

    private static Map<String, String> minio() {
        return new HashMap<>(Map.of(
                "s3.endpoint", Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT"),
                "client.region", Project.requireEnv("AWS_REGION"),
                "s3.access-key-id", Project.requireEnv("AWS_ACCESS_KEY_ID"),
                "s3.secret-access-key", Project.requireEnv("AWS_SECRET_ACCESS_KEY")));
    }
}
