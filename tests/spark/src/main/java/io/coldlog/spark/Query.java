package io.coldlog.spark;

import org.apache.spark.sql.SparkSession;

/** Runs each argument as a statement, and prints the last one's rows as lines of JSON. {@code SET} configures Spark. */
public final class Query {
    private Query() {}

    public static void main(String[] statements) {
        SparkSession spark = SparkSession.builder()
                .master("local[2]")
                .config("spark.driver.host", "127.0.0.1")
                .config("spark.driver.bindAddress", "127.0.0.1")
                .config("spark.ui.enabled", false)
                .config("spark.sql.session.timeZone", "UTC")
                .config("spark.sql.extensions", "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions")
                .config("spark.sql.shuffle.partitions", 2)
                .getOrCreate();
        try {
            int last = statements.length - 1;
            for (int i = 0; i < last; i++) {
                spark.sql(statements[i]);
            }
            spark.sql(statements[last]).toJSON().collectAsList().forEach(System.out::println);
        } finally {
            spark.stop();
        }
    }
}
