package io.coldlog.harness;

import com.google.gson.Gson;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** One Python process with PyIceberg, which loads a table afresh for each request. */
public final class PyIceberg implements AutoCloseable {
    public static final String EVERY_ROW = "true";

    private final Path log;
    private Child process;

    /** Starts nothing yet. */
    public PyIceberg(Path log) {
        this.log = log;
    }

    public Table table(Catalog catalog, String name) {
        return new Table(this, catalog, name);
    }

    /** Runs SQL in DuckDB, over the tables of a namespace as PyIceberg reads them now. */
    public List<Row> query(Catalog catalog, String namespace, String sql) throws Exception {
        return Row.all(ask("query", catalog, namespace, sql));
    }

    /** The same at these snapshots. A table that has none among them is empty. */
    public List<Row> query(Catalog catalog, String namespace, String sql, Map<String, Long> snapshots)
            throws Exception {
        return Row.all(ask("query", catalog, namespace, sql, snapshots));
    }

    private JsonElement ask(String action, Catalog catalog, String name, Object... arguments) throws Exception {
        var properties = catalog.pyIcebergProperties();
        var request = Map.of("action", action, "properties", properties, "table", name, "arguments", arguments);
        return JsonParser.parseString(running().ask(new Gson().toJson(request)));
    }

    /** tests/python/tables.py has what each request does. */
    public record Table(PyIceberg python, Catalog catalog, String name) {
        public List<JsonObject> rows() throws Exception {
            return rows(EVERY_ROW, "*");
        }

        public List<JsonObject> rows(String where, String... columns) throws Exception {
            return ask("rows", where, columns).getAsJsonArray().asList().stream()
                    .map(JsonElement::getAsJsonObject)
                    .toList();
        }

        public List<Row> exactRows() throws Exception {
            return Row.all(ask("exact_rows"));
        }

        /** Of each column. */
        public Row types() throws Exception {
            return Row.of(ask("types"));
        }

        /** The kind of each delete file. */
        public List<String> deletes() throws Exception {
            return texts(ask("deletes"));
        }

        /** The same, of every snapshot that is kept. */
        public List<String> deletesEver() throws Exception {
            return texts(ask("deletes_ever"));
        }

        /** 0 if there is no such table yet. */
        public long count() throws Exception {
            return ask("count").getAsLong();
        }

        public List<String> files(String where) throws Exception {
            return texts(ask("files", where));
        }

        /** Of each snapshot that is kept. */
        public List<String> operations() throws Exception {
            return texts(ask("operations"));
        }

        /** Returns the number of manifests that then hold only deletions. */
        public int compact() throws Exception {
            return ask("compact").getAsInt();
        }

        public void expire() throws Exception {
            ask("expire");
        }

        private JsonElement ask(String action, Object... arguments) throws Exception {
            return python.ask(action, catalog, name, arguments);
        }

        private static List<String> texts(JsonElement array) {
            return array.getAsJsonArray().asList().stream()
                    .map(JsonElement::getAsString)
                    .toList();
        }
    }

    /** An error ends the process, which must not fail the tests that follow. */
    private Child running() throws IOException {
        if (process == null || !process.isAlive()) {
            String script = Project.testFile("python/tables.py").toString();
            var builder = new ProcessBuilder(Project.server("COLDLOG_TEST_PYICEBERG"), "-B", script);
            process = Child.answering("PyIceberg", builder, log);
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
