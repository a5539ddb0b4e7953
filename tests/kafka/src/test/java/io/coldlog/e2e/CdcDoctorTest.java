package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.sun.net.httpserver.BasicAuthenticator;
import com.sun.net.httpserver.HttpServer;
import io.coldlog.harness.Archive.Outcome;
import java.net.InetSocketAddress;
import java.net.Proxy;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Tests that {@code coldlog doctor} reports each problem of a CDC source, and passes after the remedy it prints. */
class CdcDoctorTest extends CdcTest {
    @BeforeEach
    void createSlotAndStoppedConnector() throws Exception {
        database.execute(
                "CREATE PUBLICATION dbz_publication FOR TABLE marks",
                "SELECT pg_create_logical_replication_slot('%s', 'pgoutput')".formatted(database.name()));
        debezium.keepStopped();
        debezium.start();
    }

    @Test
    void reportsProblemsWithTablesAndTheirPublication() throws Exception {
        assertHealthy();
        database.execute("""
                CREATE TABLE "Some rows" (id int PRIMARY KEY);
                CREATE TABLE narrow (id int PRIMARY KEY, n int);
                CREATE TABLE absent (id int PRIMARY KEY);
                CREATE TABLE coded (id int PRIMARY KEY, code int NOT NULL UNIQUE);
                ALTER TABLE coded REPLICA IDENTITY USING INDEX coded_code_key;
                CREATE TABLE custom (id int PRIMARY KEY, code int NOT NULL);
                CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY);
                CREATE TABLE parent (id int PRIMARY KEY);
                CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
                ALTER PUBLICATION dbz_publication
                  ADD TABLE "Some rows" WHERE (id > 1), narrow (id), coded, custom, parent;
                ALTER PUBLICATION dbz_publication SET (publish = 'insert, update')""");
        debezium.set("message.key.columns", "public.custom:code");
        applySuggestedFixes(diagnose(
                "public.Some rows has a row filter",
                "column n of public.narrow is not in the publication's column list",
                "public.absent is not in the publication",
                "public.coded has a replica identity that lacks",
                "public.custom has a replica identity that lacks",
                "public.scratch is unlogged",
                "public.parent has the rows of tables that inherit from it",
                "leaves out some kinds of change"));
        assertHealthy();
    }

    @Test
    void noRemedyMakesPostgresRefuseUpdates() throws Exception {
        database.execute("""
                CREATE TABLE derived (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED, a float8[]);
                CREATE TABLE computed (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) VIRTUAL, a float8[]);
                CREATE TABLE listed (id int PRIMARY KEY, n int, twice int, a float8[]);
                CREATE TABLE keyless (id int, n int);
                CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, n int);
                CREATE TABLE whole (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) VIRTUAL);
                ALTER TABLE whole REPLICA IDENTITY FULL;
                ALTER PUBLICATION dbz_publication ADD TABLE derived, computed, listed (id, n, a)""");
        configure("[[tables]]\ntopics = ['%s']\ndrop = ['twice']".formatted(qualified("*")));
        applySuggestedFixes(diagnose(
                "column a of public.derived",
                "column a of public.computed",
                "column a of public.listed",
                "give it a primary key"));
        for (String table : List.of("derived", "computed", "listed", "keyless", "deferred", "whole")) {
            database.execute("INSERT INTO %1$s (id, n) VALUES (1, 1); UPDATE %1$s SET n = 2".formatted(table));
        }
        String left = diagnose("column a of public.computed", "public.keyless");
        assertFalse(left.contains("public.derived") || left.contains("public.listed"), left);
    }

    @Test
    void reportsUnsafeConnectorSettings() throws Exception {
        database.execute("ALTER TABLE marks ADD amount numeric(9, 2), ADD at timestamp");
        debezium.set("transforms", "unwrap");
        debezium.set("transforms.unwrap.type", "io.debezium.transforms.ExtractNewRecordState");
        debezium.set("snapshot.include.collection.list", "public.marks");
        debezium.set("snapshot.mode", "initial_only");
        debezium.set("errors.tolerance", "all");
        debezium.set("event.processing.failure.handling.mode", "warn");
        debezium.set("event.converting.failure.handling.mode", "warn");
        debezium.set("unavailable.value.placeholder", "unchanged");
        debezium.set("decimal.handling.mode", "double");
        debezium.set("time.precision.mode", "connect");
        applySuggestedFixes(diagnose(
                "has transforms",
                "leaves tables out of its snapshots",
                "sends no changes",
                "skips records that it cannot send",
                "skips changes that it cannot process",
                "sends null for a value that it cannot convert",
                "marks unchanged values",
                "column amount of public.marks is rounded to a double",
                "column at of public.marks is cut to milliseconds"));
        assertHealthy();

        debezium.set("snapshot.mode", "no_data");
        debezium.set("message.prefix.exclude.list", "coldlog.*");
        applySuggestedFixes(diagnose("takes no snapshot when it starts from a new slot", "that a table was dropped"));
        assertHealthy();
        debezium.set("table.include.list", "public\\.\\w+\\b");
        diagnose("has \\b in table.include.list");
        debezium.set("table.include.list", "public\\.\\w+");

        debezium.set("plugin.name", "decoderbufs");
        applySuggestedFixes(diagnose("does not use pgoutput"));
        debezium.set("slot.name", "unmade");
        diagnose("the database has no replication slot unmade");
    }

    @Test
    void reportsWrongUnitsForTimesWithNoSchema() throws Exception {
        database.execute("ALTER TABLE marks ADD opens time(3), ADD at timestamp(3)");
        String rule = "[[tables]]\ntopics = ['%s']\nschema = { opens = 'time', at = 'timestamp(%s)' }";
        configure(rule.formatted(qualified("public.marks"), "us"));
        // Without this setting the worker's converter is used, and the REST API does not show whether it writes
        // schemas.
        debezium.unset("value.converter");
        applySuggestedFixes(diagnose(
                "column opens of public.marks comes as a count of milliseconds",
                "column at of public.marks comes as a count of milliseconds",
                "timestamp(ms)"));
        assertHealthy();

        configure(rule.formatted(qualified("public.marks"), "ms"));
        diagnose("column at of public.marks comes as a count of microseconds", "timestamp(us)");
    }

    @Test
    void reportsAFailedLoginToKafkaConnect() throws Exception {
        String connect = shared.connect().url();
        HttpServer proxy = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
        var context = proxy.createContext("/", exchange -> {
            var url = URI.create(connect + exchange.getRequestURI()).toURL();
            try (exchange;
                    var reply = url.openConnection(Proxy.NO_PROXY).getInputStream()) {
                exchange.sendResponseHeaders(200, 0);
                reply.transferTo(exchange.getResponseBody());
            }
        });
        context.setAuthenticator(new BasicAuthenticator("connect") {
            @Override
            public boolean checkCredentials(String user, String password) {
                return user.equals("mirror") && password.equals("hush:right");
            }
        });
        proxy.start();
        try {
            Path login = Files.writeString(dir.resolve("connect.login"), "mirror:hush:wrong");
            String guarded = "http://127.0.0.1:%d'\ncredentials_file = '%s"
                    .formatted(proxy.getAddress().getPort(), login);
            archive.configure(debezium.sourceConfig(dir).replace(connect, guarded));
            assertFalse(diagnose("401", "credentials_file in [sources.connect]").contains("hush"));

            Files.writeString(login, "mirror:hush:right");
            assertHealthy();
        } finally {
            proxy.stop(0);
        }
    }

    /**
     * Applies the connector's current settings, checks that doctor fails with all of the texts, and returns its report.
     */
    private String diagnose(String... texts) throws Exception {
        debezium.stop();
        debezium.start();
        Outcome outcome = archive.attempt(List.of("doctor"));
        String report = (outcome.output() + outcome.errors()).replaceAll("\\s+", " ");
        assertEquals(1, outcome.exitCode(), report);
        assertEquals(
                List.of(),
                List.of(texts).stream().filter(text -> !report.contains(text)).toList(),
                report);
        return report;
    }

    private void assertHealthy() throws Exception {
        Outcome outcome = archive.attempt(List.of("doctor"));
        assertEquals(0, outcome.exitCode(), outcome::toString);
        assertTrue(outcome.output().contains("the database and the connector can be mirrored"), outcome::toString);
    }
}
