package io.coldlog.harness;

import java.nio.file.Path;
import java.sql.SQLException;
import java.util.HashMap;
import java.util.Map;

/** The Debezium connector for one database. Its replication slot and topic prefix are named after the database. */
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

    /** Creates the connector's settings without starting it. */
    public Debezium(Connect connect, Database database) {
        this.connect = connect;
        this.database = database;
        settings.putAll(database.debeziumSettings());
        settings.put("topic.prefix", database.name());
        settings.put("slot.name", database.name());
    }

    /** Changes a setting from the connector's next start. */
    public void set(String name, String value) {
        settings.put(name, value);
    }

    /** Removes a setting from the connector's next start. */
    public void unset(String name) {
        settings.remove(name);
    }

    /**
     * Returns a mirror's {@code [[sources]]} TOML for this connector, and writes the credentials to {@code dir}. The
     * text ends inside {@code [sources.database]}, so a caller can append keys to that table.
     */
    public String sourceConfig(Path dir) throws Exception {
        return "[[sources]]\nprefix = '%s'\n[sources.connect]\nurl = '%s'\n[sources.database]\n%s"
                .formatted(database.name(), connect.url(), database.readOnlyConfig(dir));
    }

    /** Sets the same option on the key converter and the value converter. */
    public void setForConverters(String suffix, String value) {
        set("key.converter" + suffix, value);
        set("value.converter" + suffix, value);
    }

    /** Makes {@link #start} register the connector's settings without running it. */
    public void keepStopped() {
        isKeptStopped = true;
    }

    /** Starts the connector, and waits until it has finished any snapshot and is streaming changes. */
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

    /** Stops the connector gracefully, which saves its offsets. */
    public void stop() throws Exception {
        if (isRunning) {
            connect.remove(database.name());
            awaitSlotReleased();
        }
    }

    /** Kills the worker with SIGKILL. The connector will resend everything since it last stopped gracefully. */
    public void kill() throws Exception {
        connect.kill();
        awaitSlotReleased();
    }

    /** Stops the connector and drops its replication slot. */
    public void dropSlot() throws Exception {
        stop();
        database.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
                + " WHERE database = current_database()");
    }

    private void awaitSlotReleased() throws Exception {
        isRunning = false;
        Await.until("Debezium to release its slot", () -> !hasSlot("active"));
    }

    private boolean hasSlot(String condition) throws SQLException {
        String slots = "SELECT FROM pg_replication_slots LEFT JOIN pg_stat_replication ON pid = active_pid";
        return !database.query(slots + " WHERE database = current_database() AND " + condition)
                .isEmpty();
    }
}
