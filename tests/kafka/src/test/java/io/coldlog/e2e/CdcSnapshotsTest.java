package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Bank;
import io.coldlog.harness.Mirror;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Snapshots that come after the stream has begun. */
class CdcSnapshotsTest extends CdcTest {
    @ParameterizedTest
    @ValueSource(strings = {"blocking", "incremental"})
    void oneThatIsAskedForDuringWritesFillsInTheOldRows(String type) throws Exception {
        Bank.create(database);
        database.execute("CREATE TABLE untouched (id int PRIMARY KEY)");
        acceptSignals();
        debezium.set("snapshot.mode", "no_data");
        debezium.set("incremental.snapshot.chunk.size", "50");
        debezium.start();
        database.execute("INSERT INTO untouched VALUES (1)");
        Tellers tellers = startTellers();
        tellers.awaitCommits(20);
        // A checked source would stop it until the blocking snapshot.
        Mirror mirror = mirror("--interval=500ms", "--apply-interval=500ms", "--unchecked-source");
        awaitApplied(mirror);

        tellers.awaitCommits(10);
        // Only the snapshot brings the first customers, and it takes the tables in this order.
        askForSnapshot(type, "accounts", "transfers", "customers");
        mirror.await(
                "the snapshot",
                () -> table("customers").rows("id <= " + Bank.ACCOUNTS, "id").size() >= Bank.ACCOUNTS);
        tellers.awaitCommits(20);
        tellers.stop();
        awaitApplied(mirror);
        assertMirrored(Bank.TABLES);
        assertMirrored(List.of("untouched"));
    }

    @Test
    void oneAfterALostSlotRemovesTheRowsDeletedInBetween() throws Exception {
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
