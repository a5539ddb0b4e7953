package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.coldlog.harness.Archive.Outcome;
import io.coldlog.harness.Bank;
import io.coldlog.harness.Mirror;
import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests {@code coldlog compare}, which compares a mirrored table with its source. */
class CdcCompareTest extends CdcTest {
    @Test
    void reportsDifferingRowsButNotChangesInFlight() throws Exception {
        Bank.create(database);
        database.execute(
                "CREATE TABLE parts (id int PRIMARY KEY, name text, weight real); CREATE TABLE notes (body text)",
                "INSERT INTO parts VALUES (1, 'nail', 0.1), (2, '', 2), (3, 'nut', 3), (4, 'bolt', 4)",
                "INSERT INTO notes VALUES ('a'), ('a'), ('b')");
        debezium.start();
        catchUp();
        assertEqualToSource("parts", "notes");

        BankWorkload bankWorkload = startBankWorkload();
        Mirror mirror = mirror("--interval=200ms", NEVER_APPLY);
        bankWorkload.awaitCommits(20);
        for (String table : Bank.TABLES) {
            Outcome outcome = compare(table, "--wait=100s");
            assertEquals(0, outcome.exitCode(), outcome::toString);
        }
        bankWorkload.stop();
        mirror.kill();

        database.execute(
                "UPDATE parts SET name = NULL WHERE id = 2; DELETE FROM parts WHERE id = 3",
                "INSERT INTO parts VALUES (5); INSERT INTO notes VALUES ('a')");
        assertDifferences(
                "parts",
                "{'key':'id=\"2\"','kind':'changed','columns':['name']}",
                "{'key':'id=\"3\"','kind':'extra','columns':[]}",
                "{'key':'id=\"5\"','kind':'missing','columns':[]}");
        assertDifferences("notes", "{'key':'body=\"a\"','kind':'missing','columns':[]}");
    }

    private void assertDifferences(String table, String... expected) throws Exception {
        Outcome outcome = compare(table, "--wait=0s", "--json");
        assertEquals(1, outcome.exitCode(), outcome::toString);
        JsonObject found = JsonParser.parseString(outcome.output()).getAsJsonObject();
        assertEquals(JsonParser.parseString(List.of(expected).toString()), found.get("differences"));
        assertEquals(expected.length, found.get("differing_rows").getAsInt());
    }
}
