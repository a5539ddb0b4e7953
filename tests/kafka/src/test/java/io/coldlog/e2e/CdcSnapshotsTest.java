package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Bank;
import io.coldlog.harness.Mirror;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests Debezium snapshots that are taken after streaming has begun. */
class CdcSnapshotsTest extends CdcTest {
    @ParameterizedTest
    @ValueSource(strings = {"blocking", "incremental"})
    void aSnapshotDuringWritesBackfillsTheOldRows(String type) throws Exception {
        Bank.create(database);
        database.execute("CREATE TABLE untouched (id int PRIMARY KEY)");
        enableSignals();
        debezium.set("snapshot.mode", "no_data");
        debezium.set("incremental.snapshot.chunk.size", "50");
        debezium.start();
        database.execute("INSERT INTO untouched VALUES (1)");
        BankWorkload bankWorkload = startBankWorkload();
        bankWorkload.awaitCommits(20);
        // With source checks, the mirror would stop until the blocking snapshot.
        Mirror mirror = mirror("--interval=500ms", "--apply-interval=500ms", "--unchecked-source");
        awaitApplied(mirror);

        bankWorkload.awaitCommits(10);
        // The first customers arrive only with the snapshot, which reads the tables in this order.
        requestSnapshot(type, "accounts", "transfers", "customers");
        mirror.await(
                "the snapshot",
                () -> table("customers").rows("id <= " + Bank.ACCOUNTS, "id").size() >= Bank.ACCOUNTS);
        bankWorkload.awaitCommits(20);
        bankWorkload.stop();
        awaitApplied(mirror);
        assertMirrored(Bank.TABLES);
        assertMirrored(List.of("untouched"));
    }

    @Test
    void aBlockingSnapshotIsAppliedWithoutALaterChange() throws Exception {
        database.execute("CREATE TABLE parts (id int PRIMARY KEY); INSERT INTO parts VALUES (1), (2), (3)");
        enableSignals();
        debezium.start();
        catchUp();
        // Debezium may pause for the snapshot inside or after the signal's transaction, so try several times.
        for (int round = 1; round <= 6; round++) {
            // Each snapshot adds a truncation and three rows.
            long changes = 3 + 4 * round;
            requestSnapshot("blocking", "parts");
            // In every other round, the database's last change is made as the snapshot starts.
            int mark = round % 2 == 0 ? mark() : 0;
            awaitOutcome(
                    "snapshot " + round,
                    outcome -> outcome.exitCode() == 0
                            && table("parts_changes").count() == changes
                            && table("marks").count() >= mark);
            List<Batch> batches = batches();
            assertTrue(batches.get(batches.size() - 1).isApply());
        }
        assertMirrored(List.of("parts", "marks", "signals"));
    }

    @Test
    void aSnapshotThatInterruptsATransactionLetsAStoppedTableContinue() throws Exception {
        database.execute(
                "CREATE TABLE hours (id int PRIMARY KEY, closes time); CREATE TABLE parts (id int PRIMARY KEY)",
                "INSERT INTO hours VALUES (1, '18:00'); INSERT INTO parts VALUES (0)");
        enableSignals();
        debezium.start();
        catchUp();
        database.execute("INSERT INTO hours VALUES (2, '24:00')");
        awaitStop(List.of("24:00:00"));

        // Debezium pauses soon after the signal, which is in the middle of this transaction.
        database.execute("""
                DELETE FROM hours WHERE id = 2;
                INSERT INTO signals VALUES
                  ('1', 'execute-snapshot', '{"type": "blocking", "data-collections": ["public.hours"]}');
                INSERT INTO parts SELECT generate_series(1, 20000)""");
        // A later event in each partition shows that the transaction has no more, which otherwise takes a minute.
        database.execute("INSERT INTO hours SELECT id, '20:00' FROM generate_series(3, 50) id");
        recover();
        assertEqualToSource("hours", "parts");
    }

    @Test
    void aSnapshotAfterALostSlotRemovesTheRowsDeletedInBetween() throws Exception {
        database.execute(
                "CREATE TABLE parts (id int PRIMARY KEY, amount int); CREATE TABLE emptied (id int PRIMARY KEY)",
                "INSERT INTO parts VALUES (1, 1), (2, 2); INSERT INTO emptied VALUES (1)");
        debezium.start();
        database.execute("INSERT INTO parts VALUES (3, 3)");
        catchUp();
        assertMirrored(List.of("parts", "emptied"));

        debezium.dropSlot();
        database.execute("DELETE FROM parts WHERE id <> 2; UPDATE parts SET amount = 20; DELETE FROM emptied");
        debezium.start();
        database.execute("INSERT INTO parts VALUES (4, 4)");
        catchUp();
        assertMirrored(List.of("parts", "emptied", "marks"));
        assertEquals(List.of("r", "r", "c", "t", "r", "c"), operations("parts"));
    }
}
