package io.coldlog.harness;

import com.google.gson.Gson;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** Reads Iceberg tables through one long-lived PyIceberg process, which reloads the table for each request. */
public final class PyIceberg implements AutoCloseable {
    public static final String ALL_ROWS = "true";

    private final Path log;
    private ChildProcess process;

    /** Creates the client. The Python process starts on first use. */
    public PyIceberg(Path log) {
        this.log = log;
    }

    public Table table(Catalog catalog, String name) {
        return new Table(this, catalog, name);
    }

    /** Runs SQL in DuckDB, over the tables of a namespace as PyIceberg reads them now. */
    public List<Row> query(Catalog catalog, String namespace, String sql) throws Exception {
        return Row.all(request("query", catalog, namespace, sql));
    }

    /** Runs SQL in DuckDB over the given snapshots. A table that has no snapshot in the map is empty. */
    public List<Row> query(Catalog catalog, String namespace, String sql, Map<String, Long> snapshots)
            throws Exception {
        return Row.all(request("query", catalog, namespace, sql, snapshots));
    }

    private JsonElement request(String action, Catalog catalog, String name, Object... arguments) throws Exception {
        var properties = catalog.pyIcebergProperties();
        var message = Map.of("action", action, "properties", properties, "table", name, "arguments", arguments);
        return JsonParser.parseString(running().ask(new Gson().toJson(message)));
    }

    /** One Iceberg table. tests/python/tables.py implements each request. */
    public record Table(PyIceberg python, Catalog catalog, String name) {
        public List<JsonObject> rows() throws Exception {
            return rows(ALL_ROWS, "*");
        }

        public List<JsonObject> rows(String where, String... columns) throws Exception {
            return request("rows", where, columns).getAsJsonArray().asList().stream()
                    .map(JsonElement::getAsJsonObject)
                    .toList();
        }

        public List<Row> exactRows() throws Exception {
            return Row.all(request("exact_rows"));
        }

        /** Returns the Iceberg type of each column. */
        public Row types() throws Exception {
            return Row.of(request("types"));
        }

        /** Returns the kind of each delete file in the current snapshot. */
        public List<String> deletes() throws Exception {
            return texts(request("deletes"));
        }

        /** Returns the kind of each delete file in every retained snapshot. */
        public List<String> deletesInAllSnapshots() throws Exception {
            return texts(request("deletes_ever"));
        }

        /** Returns the number of rows, or 0 if the table does not exist yet. */
        public long count() throws Exception {
            return request("count").getAsLong();
        }

        /** Returns the data files that a scan with this filter would read. */
        public List<String> files(String where) throws Exception {
            return texts(request("files", where));
        }

        /** Returns the operation of each retained snapshot. */
        public List<String> operations() throws Exception {
            return texts(request("operations"));
        }

        /** Compacts the table, and returns the number of manifests that then hold only deletions. */
        public int compact() throws Exception {
            return request("compact").getAsInt();
        }

        public void expire() throws Exception {
            request("expire");
        }

        private JsonElement request(String action, Object... arguments) throws Exception {
            return python.request(action, catalog, name, arguments);
        }

        private static List<String> texts(JsonElement array) {
            return array.getAsJsonArray().asList().stream()
                    .map(JsonElement::getAsString)
                    .toList();
        }
    }

    /** Returns the Python process, and restarts it if an error ended it, so that later tests are unaffected. */
    private ChildProcess running() throws IOException {
        if (process == null || !process.isAlive()) {
            String script = Project.testFile("python/tables.py").toString();
            var builder = new ProcessBuilder(Project.requireEnv("COLDLOG_TEST_PYICEBERG"), "-B", script);
            process = ChildProcess.interactive("PyIceberg", builder, log);
        }
        return process;
    }

    @Override
    public void close() {
        if (process != null) {
            process.kill();
        }
    }
}
