package io.coldlog.harness;

import java.nio.file.Path;
import java.sql.SQLException;
import java.util.HashMap;
import java.util.Map;

/** A database's connector. Its slot and the prefix of its topics have the database's name. */
public final class Debezium {
    public static final int PARTITIONS = 3;

    private static final String JSON = "org.apache.kafka.connect.json.JsonConverter";
    private static final Map<String, String> DEFAULTS = Map.ofEntries(
            Map.entry("connector.class", "io.debezium.connector.postgresql.PostgresConnector"),
            Map.entry("plugin.name", "pgoutput"),
            Map.entry("provide.transaction.metadata", "true"),
            Map.entry("heartbeat.interval.ms", "1000"),
            Map.entry("poll.interval.ms", "50"),
            // The default fails when the slot is lost.
            Map.entry("snapshot.mode", "when_needed"),
            // The default skips truncation.
            Map.entry("skipped.operations", "none"),
            // The default sends null for a value that it cannot convert.
            Map.entry("event.converting.failure.handling.mode", "fail"),
            Map.entry("key.converter", JSON),
            Map.entry("value.converter", JSON),
            Map.entry("value.converter.replace.null.with.default", "false"),
            Map.entry("topic.creation.default.replication.factor", "1"),
            Map.entry("topic.creation.default.partitions", String.valueOf(PARTITIONS)));

    private final Connect connect;
    private final Database database;
    private final Map<String, String> settings = new HashMap<>(DEFAULTS);
    private boolean isRunning;
    private boolean isKeptStopped;

    /** Starts nothing yet. */
    public Debezium(Connect connect, Database database) {
        this.connect = connect;
        this.database = database;
        settings.putAll(database.debeziumSettings());
        settings.put("topic.prefix", database.name());
        settings.put("slot.name", database.name());
    }

    /** From its next start. */
    public void set(String name, String value) {
        settings.put(name, value);
    }

    /** From its next start. */
    public void unset(String name) {
        settings.remove(name);
    }

    /** A mirror's {@code [[sources]]}, which ends inside {@code [sources.database]}. Its files go in {@code dir}. */
    public String sourceConfig(Path dir) throws Exception {
        return "[[sources]]\nprefix = '%s'\n[sources.connect]\nurl = '%s'\n[sources.database]\n%s"
                .formatted(database.name(), connect.url(), database.readOnlyConfig(dir));
    }

    /** For keys and values alike. */
    public void setForConverters(String suffix, String value) {
        set("key.converter" + suffix, value);
        set("value.converter" + suffix, value);
    }

    /** From now on, a start only gives Connect the settings. */
    public void keepStopped() {
        isKeptStopped = true;
    }

    /** Returns once any snapshot is read, and it follows the log. */
    public void start() throws Exception {
        if (isKeptStopped) {
            connect.addStopped(database.name(), settings);
            isRunning = true;
            return;
        }
        connect.add(database.name(), settings);
        isRunning = true;
        connect.await(database.name(), "Debezium to stream", () -> hasSlot("state IN ('catchup', 'streaming')"));
    }

    /** Saves its offsets. */
    public void stop() throws Exception {
        if (isRunning) {
            connect.remove(database.name());
            awaitGone();
        }
    }

    /** SIGKILL. It will send again all that it has sent since it was last stopped. */
    public void kill() throws Exception {
        connect.kill();
        awaitGone();
    }

    /** Stops it first. */
    public void dropSlot() throws Exception {
        stop();
        database.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
                + " WHERE database = current_database()");
    }

    private void awaitGone() throws Exception {
        isRunning = false;
        Await.until("Debezium to let go of its slot", () -> !hasSlot("active"));
    }

    private boolean hasSlot(String condition) throws SQLException {
        String slots = "SELECT FROM pg_replication_slots LEFT JOIN pg_stat_replication ON pid = active_pid";
        return !database.query(slots + " WHERE database = current_database() AND " + condition)
                .isEmpty();
    }
}
