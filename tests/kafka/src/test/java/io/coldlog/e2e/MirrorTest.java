package io.coldlog.e2e;

import com.google.gson.JsonObject;
import io.coldlog.harness.Archive;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.OrderGenerator;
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

/** A base class for tests that share one broker and one REST catalog. Each test uses its own tables. */
@ExtendWith(MirrorFixture.Shared.class)
abstract class MirrorTest {
    enum CatalogKind {
        SQLITE,
        REST
    }

    private static final AtomicInteger TOPICS = new AtomicInteger();

    @TempDir
    Path dir;

    MirrorFixture shared;
    Broker broker;
    /** The shared archive, with a configuration that this test can change. */
    Archive archive;
    /** The rows expected for the records that {@link #produce} has written. */
    final List<JsonObject> expected = new ArrayList<>();

    private final List<Mirror> mirrors = new ArrayList<>();
    private Path log;

    @BeforeEach
    void use(MirrorFixture fixture, TestInfo test) throws Exception {
        shared = fixture;
        broker = shared.stack().broker();
        archive = shared.stack().archive().onAnotherMachine(dir);
        log = shared.stack().logs().resolve(test.getTestMethod().orElseThrow().getName() + ".log");
    }

    @AfterEach
    void killMirrors() {
        mirrors.forEach(Mirror::kill);
    }

    Catalog catalog(CatalogKind kind) {
        return kind == CatalogKind.REST ? Catalog.rest() : Catalog.sqlite(dir, warehouse());
    }

    /** Returns the SQLite catalog's warehouse directory. */
    Path warehouse() {
        return dir.resolve("entrepôt 倉庫");
    }

    Topic newTopic() throws Exception {
        return Topic.create(broker, "topic" + TOPICS.incrementAndGet(), Map.of());
    }

    /** Returns the table that a topic is mirrored to by default. */
    Table table(CatalogKind kind, Topic topic) {
        return shared.python().table(catalog(kind), "kafka." + topic.name());
    }

    /** Mirrors {@link MirrorFixture#orders}, to a table whose name is outside ASCII. */
    Table mirrorOrders(CatalogKind kind, RowFormat format) throws Exception {
        String name = "販売.pedidos_año_" + TOPICS.incrementAndGet();
        archive.configure("[[tables]]\ntopics = ['orders']\nname = '%s'\nformat = '%s'".formatted(name, format));
        start(catalog(kind), "--once").awaitExit(0);
        return shared.python().table(catalog(kind), name);
    }

    void produce(Topic topic, int count) throws Exception {
        produce(topic, OrderGenerator.ofYesterday(), count);
    }

    void produce(Topic topic, OrderGenerator orders, int count) throws Exception {
        expected.addAll(RowFormat.JSON.of(topic, Workload.produce(topic, orders, count)));
    }

    Mirror start(Catalog catalog, String... args) throws IOException {
        mirrors.add(new Mirror(archive, catalog.command("mirror", args), dir, log));
        return mirrors.get(mirrors.size() - 1);
    }

    /** Starts a mirror that follows the topic as JSON, from the archive and the broker, and commits every 200 ms. */
    Mirror follow(Catalog catalog, Topic topic) throws IOException {
        return start(catalog, topic.name(), "--format=json", "--brokers", broker.bootstrap(), "--interval=200ms");
    }

    /** Starts a mirror that copies the topic as JSON up to its current end, and then exits. */
    Mirror once(Catalog catalog, Topic topic) throws IOException {
        return start(catalog, topic.name(), "--format=json", "--brokers", broker.bootstrap(), "--once");
    }

    void catchUp(Catalog catalog, Topic topic) throws Exception {
        once(catalog, topic).awaitExit(0);
    }

    /** Waits until the table has as many rows as {@link #expected}, and checks that they are those. */
    void awaitExpected(Mirror mirror, Table table) throws Exception {
        mirror.await(expected.size() + " rows", () -> table.count() >= expected.size());
        RowFormat.assertSame(expected, table.rows());
    }
}
