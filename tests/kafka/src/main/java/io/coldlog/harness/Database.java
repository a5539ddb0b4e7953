package io.coldlog.harness;

import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/** A database in the PostgreSQL server that scripts/with-servers provides. */
public record Database(String name) {
    private static final String USER = "coldlog";
    private static final String READER = "reader";
    private static final Database MAINTENANCE = new Database("postgres");

    public static Database create(String name) throws SQLException {
        MAINTENANCE.execute("CREATE DATABASE " + name);
        return new Database(name);
    }

    public Connection connect() throws SQLException {
        String url = "jdbc:postgresql://%s/%s?socketTimeout=%d".formatted(address(), name, Await.TIMEOUT.toSeconds());
        return DriverManager.getConnection(url, USER, password());
    }

    /** Runs each string of SQL as one transaction. */
    public void execute(String... transactions) throws SQLException {
        try (var connection = connect();
                var statement = connection.createStatement()) {
            for (String transaction : transactions) {
                statement.execute(transaction);
            }
        }
    }

    /** Runs a query and returns its rows. */
    public List<Row> query(String sql) throws SQLException {
        try (var connection = connect();
                var statement = connection.createStatement();
                var found = statement.executeQuery("SELECT to_json(found) FROM (" + sql + ") found")) {
            List<Row> rows = new ArrayList<>();
            while (found.next()) {
                rows.add(Row.of(JsonParser.parseString(found.getString(1))));
            }
            return rows;
        }
    }

    /**
     * Returns the body of {@code [sources.database]} for a read-only login, and writes its credentials to
     * {@code dir}.
     */
    String readOnlyConfig(Path dir) throws IOException, SQLException {
        if (query("SELECT FROM pg_roles WHERE rolname = '%s'".formatted(READER)).isEmpty()) {
            execute("CREATE ROLE %s LOGIN PASSWORD '%s' IN ROLE pg_read_all_data".formatted(READER, password()));
        }
        Path login = Files.writeString(dir.resolve("database.login"), READER + ":" + password());
        return "url = 'postgresql://%s/%s'\ncredentials_file = '%s'\n".formatted(address(), name, login);
    }

    Map<String, String> debeziumSettings() {
        String[] address = address().split(":");
        return Map.of(
                "database.hostname",
                address[0],
                "database.port",
                address[1],
                "database.user",
                USER,
                "database.password",
                password(),
                "database.dbname",
                name);
    }

    private static String address() {
        return Project.requireEnv("COLDLOG_TEST_POSTGRES");
    }

    private static String password() {
        return Project.requireEnv("COLDLOG_TEST_POSTGRES_PASSWORD");
    }
}
