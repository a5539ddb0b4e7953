package io.coldlog.e2e;

import static io.coldlog.harness.PyIceberg.ALL_ROWS;
import static java.util.stream.Collectors.joining;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.coldlog.harness.Bank;
import io.coldlog.harness.Catalog;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.Row;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Tests that Spark can read and compact a mirrored database's tables. {@code make test-spark} runs it. */
class CdcInSpark extends CdcTest {
    @BeforeEach
    void mirrorSomeTransfers() throws Exception {
        catalog = Catalog.rest();
        Bank.create(database);
        debezium.start();
        catchUp();
        database.execute("ALTER TABLE accounts ADD COLUMN opened date");
        transact();
        catchUp();
        assertNotEquals(List.of(), table("accounts").deletes());
    }

    @Test
    void sparkReadsTheStateTablesAndBothFormsOfTheLiveView() throws Exception {
        Map<String, List<Row>> expected = new HashMap<>();
        for (String table : Bank.TABLES) {
            expected.put("SELECT * FROM " + qualified(table), source(table));
        }
        Mirror mirror = mirror("--interval=500ms", NEVER_APPLY);
        awaitLogged(mirror);
        database.execute(
                "UPDATE accounts SET opened = '2024-02-29' WHERE id < 5",
                "TRUNCATE transfers; INSERT INTO transfers (payer, payee, amount) VALUES (1, 2, 0)",
                "DELETE FROM accounts WHERE id = 5");
        awaitLogged(mirror);
        mirror.kill();
        for (String table : Bank.TABLES) {
            expected.put("SELECT * FROM " + qualified(table + "_live"), source(table));
            expected.put(liveView(table, "spark"), source(table));
        }
        assertInSpark(expected);
    }

    @Test
    void theMirrorContinuesAfterSparkCompactsATable() throws Exception {
        Mirror mirror = mirror("--interval=500ms", "--apply-interval=500ms");
        transact();
        awaitApplied(mirror);
        String rewrite = "CALL system.rewrite_data_files(table => '%s', options => map('rewrite-all', 'true'))";
        List<String> before = table("accounts").files(ALL_ROWS);
        new ExternalClients(dir).spark(catalog.inSpark(rewrite.formatted(qualified("accounts"))));
        assertTrue(Collections.disjoint(before, table("accounts").files(ALL_ROWS)), "Spark left some files");

        transact();
        awaitApplied(mirror);
        mirror.kill();
        assertMirrored(Bank.TABLES);
        assertInSpark(Map.of("SELECT * FROM " + qualified("accounts"), source("accounts")));
    }

    private void transact() throws Exception {
        BankWorkload bankWorkload = startBankWorkload();
        bankWorkload.awaitCommits(50);
        bankWorkload.stop();
    }

    /** Checks the rows of each query. Runs them all in one statement, since Spark is slow to start. */
    private void assertInSpark(Map<String, List<Row>> expected) throws Exception {
        List<String> queries = List.copyOf(expected.keySet());
        String union = IntStream.range(0, queries.size())
                .mapToObj(i -> "SELECT %s AS query, to_json(struct(*)) AS found FROM (%s)".formatted(i, queries.get(i)))
                .collect(joining(" UNION ALL "));
        Map<String, List<Row>> found = new HashMap<>();
        queries.forEach(query -> found.put(query, new ArrayList<>()));
        for (JsonObject row : new ExternalClients(dir).spark(catalog.inSpark(union))) {
            found.get(queries.get(row.get("query").getAsInt()))
                    .add(Row.of(JsonParser.parseString(row.get("found").getAsString())));
        }
        queries.forEach(query -> assertSameRows(query, expected.get(query), found.get(query)));
    }
}
