package io.coldlog.e2e;

import com.google.gson.JsonObject;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.Orders;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.TestInfo;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.api.io.TempDir;

/** Tests that take turns on one broker and one REST catalog, each with tables of its own. */
@ExtendWith(Lakeside.Shared.class)
abstract class MirrorTest {
    enum Kind {
        SQLITE,
        REST
    }

    private static final AtomicInteger TOPICS = new AtomicInteger();

    @TempDir
    Path dir;

    Lakeside shared;
    Broker broker;
    /** With a configuration that is this test's to change. */
    Archive archive;
    /** What {@link #produce} has written. */
    final List<JsonObject> expected = new ArrayList<>();

    private final List<Mirror> mirrors = new ArrayList<>();
    private Path log;

    @BeforeEach
    void use(Lakeside lakeside, TestInfo test) throws Exception {
        shared = lakeside;
        broker = shared.stack().broker();
        archive = shared.stack().archive().elsewhere(dir);
        log = shared.stack().logs().resolve(test.getTestMethod().orElseThrow().getName() + ".log");
    }

    @AfterEach
    void killMirrors() {
        mirrors.forEach(Mirror::kill);
    }

    Catalog catalog(Kind kind) {
        return kind == Kind.REST ? Catalog.rest() : Catalog.sqlite(dir, warehouse());
    }

    /** The SQLite catalog's. */
    Path warehouse() {
        return dir.resolve("entrepôt 倉庫");
    }

    Topic newTopic() throws Exception {
        return Topic.create(broker, "topic" + TOPICS.incrementAndGet(), Map.of());
    }

    /** The one that a topic goes to by default. */
    Table table(Kind kind, Topic topic) {
        return shared.python().table(catalog(kind), "kafka." + topic.name());
    }

    /** Mirrors {@link Lakeside#orders}, to a table whose name is outside ASCII. */
    Table mirrorOrders(Kind kind, Rows format) throws Exception {
        String name = "販売.pedidos_año_" + TOPICS.incrementAndGet();
        archive.configure("[[tables]]\ntopics = ['orders']\nname = '%s'\nformat = '%s'".formatted(name, format));
        start(catalog(kind), "--once").awaitExit(0);
        return shared.python().table(catalog(kind), name);
    }

    void produce(Topic topic, int count) throws Exception {
        produce(topic, Orders.ofYesterday(), count);
    }

    void produce(Topic topic, Orders orders, int count) throws Exception {
        expected.addAll(Rows.JSON.of(topic, Workload.produce(topic, orders, count)));
    }

    Mirror start(Catalog catalog, String... args) throws IOException {
        mirrors.add(new Mirror(archive, catalog.command("mirror", args), dir, log));
        return mirrors.get(mirrors.size() - 1);
    }

    /** As JSON, from the archive and the broker, with no rest to speak of. */
    Mirror follow(Catalog catalog, Topic topic) throws IOException {
        return start(catalog, topic.name(), "--format=json", "--brokers", broker.bootstrap(), "--interval=200ms");
    }

    /** The same, up to the present. */
    Mirror once(Catalog catalog, Topic topic) throws IOException {
        return start(catalog, topic.name(), "--format=json", "--brokers", broker.bootstrap(), "--once");
    }

    void catchUp(Catalog catalog, Topic topic) throws Exception {
        once(catalog, topic).awaitExit(0);
    }

    /** Waits until the table has as many rows as {@link #expected}, and checks that they are those. */
    void awaitExpected(Mirror mirror, Table table) throws Exception {
        mirror.await(expected.size() + " rows", () -> table.count() >= expected.size());
        Rows.assertSame(expected, table.rows());
    }
}
