package io.coldlog.e2e;

import static java.util.stream.Collectors.toSet;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Await;
import io.coldlog.harness.Bank;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Debezium;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.Row;
import io.coldlog.harness.Topic;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.junit.jupiter.api.Test;

/**
 * Tests that concurrent transfers stay consistent from PostgreSQL through Debezium and a tiered broker to a REST
 * catalog, while Debezium and the mirror are killed.
 */
class CdcBankTest extends CdcTest {
    /** A query that checks the bank's invariants. Its format arguments are a query for each of {@link Bank#TABLES}. */
    private static final String AUDIT = """
            WITH c AS (%s), a AS (%s), t AS (%s) SELECT
              (SELECT sum(balance) FROM a) AS total,
              (SELECT count(*) - count(DISTINCT id) FROM a) AS repeated,
              (SELECT count(*) FROM a WHERE customer NOT IN (SELECT id FROM c))
                + (SELECT count(*) FROM c WHERE id NOT IN (SELECT customer FROM a))
                + (SELECT count(*) FROM t WHERE payer NOT IN (SELECT id FROM a) OR payee NOT IN (SELECT id FROM a))
                AS dangling
            """;

    private static final Map<String, String> CONSISTENT = Map.of("total", Bank.TOTAL, "repeated", "0", "dangling", "0");

    @Test
    void everyBatchIsConsistentAndTheEndEqualsTheSource() throws Exception {
        catalog = Catalog.rest();
        Bank.create(database);
        enableSignals();
        debezium.set("topic.creation.default.remote.storage.enable", "true");
        debezium.set("topic.creation.default.retention.ms", "-1");
        BankWorkload bankWorkload = startBankWorkload();
        bankWorkload.awaitCommits(20);
        debezium.start();
        bankWorkload.awaitCommits(50);
        Await.until("Debezium to send a transaction", () -> sent("transaction") > 0);
        debezium.stop();
        leaveOnlyInTheArchive();

        debezium.start();
        bankWorkload.awaitCommits(10);
        Mirror mirror = follow();
        awaitApplied(mirror);
        database.execute("ALTER TABLE accounts ADD COLUMN opened date");
        bankWorkload.onOpening("UPDATE accounts SET opened = date '2024-01-01' + id WHERE id = %1$s;");
        bankWorkload.awaitCommits(20);
        awaitLogged(mirror);

        bankWorkload.awaitCommits(10);
        debezium.kill();
        mirror.kill();
        mirror = follow();
        // The snapshot's rows will be newer than the transactions that follow them in the topic.
        requestSnapshot("blocking", "accounts");
        bankWorkload.awaitCommits(20);
        debezium.start();
        awaitApplied(mirror);
        mirror.kill();
        bankWorkload.awaitCommits(10);
        killMirrorBeforeCommitReply();
        mirror = follow();
        awaitApplied(mirror);
        mirror.kill();

        mirror = mirror("--interval=1s", NEVER_APPLY);
        awaitLogged(mirror);
        bankWorkload.awaitCommits(50);
        bankWorkload.stop();
        awaitLogged(mirror);
        mirror.kill();
        assertNotEquals(source("transfers").size(), table("transfers").count(), "nothing is left to apply");
        assertLive(Bank.TABLES);

        catchUp();
        assertMirrored(Bank.TABLES);
        assertLive(Bank.TABLES);
        // Check every snapshot, since table maintenance may have left the latest with no delete files.
        assertEquals(Set.of("POSITION_DELETES"), Set.copyOf(table("accounts").deletesInAllSnapshots()));
        assertTrue(operations("accounts").contains("t"), "there was no second snapshot");
        assertDuplicatesWereDropped();
        auditEveryBatch();
    }

    private Mirror follow() throws Exception {
        return mirror("--interval=1s", "--apply-interval=2s");
    }

    private void killMirrorBeforeCommitReply() throws Exception {
        try (var proxy = new CatalogProxy()) {
            var killed = new CountDownLatch(1);
            catalog = proxy.catalog();
            var mirrorToKill = new CompletableFuture<Mirror>();
            proxy.atNextCommit(commit -> {
                var reply = commit.call();
                mirrorToKill.get().kill();
                killed.countDown();
                return reply;
            });
            mirrorToKill.complete(follow());
            Await.until("a commit", () -> killed.getCount() == 0);
        }
        catalog = Catalog.rest();
    }

    private void leaveOnlyInTheArchive() throws Exception {
        List<String> topics = List.of("public.customers", "public.accounts", "public.transfers", "transaction");
        for (String topic : topics) {
            partitions(topic).get(0).startOffload();
        }
        for (String topic : topics) {
            Topic.offloadExistingRecords(partitions(topic));
            assertNotEquals(List.of(), archive.segments(qualified(topic)));
        }
    }

    private List<Topic> partitions(String topic) {
        return IntStream.range(0, Debezium.PARTITIONS)
                .mapToObj(number -> new Topic(broker, qualified(topic), number))
                .toList();
    }

    private long sent(String topic) throws Exception {
        if (!broker.admin().listTopics().names().get().contains(qualified(topic))) {
            return 0;
        }
        long records = 0;
        for (Topic partition : partitions(topic)) {
            records += partition.offset(OffsetSpec.latest());
        }
        return records;
    }

    /** Checks deduplication. Each transfer is inserted once and never updated, and each delete has a tombstone. */
    private void assertDuplicatesWereDropped() throws Exception {
        List<Row> changes = changes("transfers");
        Set<String> distinct =
                changes.stream().map(row -> row.get("cdc_op") + row.get("id")).collect(toSet());
        assertEquals(distinct.size(), changes.size());
        long tombstones =
                changes.stream().filter(row -> row.get("cdc_op").equals("d")).count();
        assertTrue(sent("public.transfers") > changes.size() + tombstones, "Debezium sent nothing twice");
    }

    private void auditEveryBatch() throws Exception {
        List<String> states = new ArrayList<>();
        List<String> views = new ArrayList<>();
        for (String table : Bank.TABLES) {
            states.add("FROM " + qualified(table));
            views.add(liveView(table, "duckdb"));
        }
        boolean isApplied = false;
        long lsn = 0;
        for (Batch batch : batches()) {
            assertTrue(batch.row().number("lsn") >= lsn, batch::toString);
            lsn = batch.row().number("lsn");
            isApplied |= batch.isApply();
            audit(views, batch, CONSISTENT);
            audit(states, batch, isApplied ? CONSISTENT : Map.of("repeated", "0", "dangling", "0"));
        }
        assertEquals(
                Set.of("log", "apply"),
                batches().stream().map(batch -> batch.row().get("kind")).collect(toSet()));
    }

    private void audit(List<String> tables, Batch batch, Map<String, String> expected) throws Exception {
        List<Row> found = query(AUDIT.formatted(tables.toArray()), batch.snapshots());
        assertEquals(expected, found.get(0).columns(), batch::toString);
    }
}
