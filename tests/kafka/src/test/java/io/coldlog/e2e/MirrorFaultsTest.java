package io.coldlog.e2e;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.e2e.CatalogProxy.Reply;
import io.coldlog.harness.Await;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Mirror;
import io.coldlog.harness.PyIceberg.Table;
import io.coldlog.harness.Topic;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CyclicBarrier;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/**
 * Tests that the mirror writes each record once despite kills and competing mirrors (as in apache/iceberg#16282) and
 * lost commit replies (as in apache/iceberg#12792).
 */
class MirrorFaultsTest extends MirrorTest {
    /** The HTTP statuses that the catalog returned for the intercepted commits. */
    private final List<Integer> statuses = new CopyOnWriteArrayList<>();

    private CatalogProxy proxy;
    private Topic topic;
    private Table table;

    @BeforeEach
    void startProxy() throws Exception {
        proxy = new CatalogProxy();
        topic = newTopic();
        table = table(CatalogKind.REST, topic);
        produce(topic, 200);
    }

    @AfterEach
    void stopProxy() {
        proxy.close();
    }

    @Test
    void aKillJustBeforeOrAfterACommitRepeatsNothing() throws Exception {
        for (boolean isApplied : List.of(true, false, true, true, false)) {
            var reached = new CompletableFuture<Void>();
            var killed = new CompletableFuture<Reply>();
            proxy.atNextCommit(commit -> {
                if (isApplied) {
                    forward(commit);
                }
                reached.complete(null);
                return killed.get();
            });
            Mirror mirror = follow(proxy.catalog(), topic);
            mirror.await("a commit", reached::isDone);
            mirror.kill();
            killed.complete(Reply.GATEWAY_TIMEOUT);
            produce(topic, 200);
        }
        assertEquals(List.of(200, 200, 200), statuses);
        catchUp(table.catalog(), topic);
        RowFormat.assertSame(expected, table.rows());
    }

    @Test
    void ofTwoMirrorsThatCommitTheSameRecordsOneLoses() throws Exception {
        for (int round = 0; round < 2; round++) {
            var both = new CyclicBarrier(2);
            List<Mirror> competitors = new ArrayList<>();
            statuses.clear();
            while (competitors.size() < both.getParties()) {
                proxy.atNextCommit(commit -> {
                    both.await(Await.TIMEOUT.toSeconds(), SECONDS);
                    // Forward one commit at a time, so that only a commit's own requirements can reject it.
                    synchronized (both) {
                        return forward(commit);
                    }
                });
                competitors.add(once(proxy.catalog(), topic));
            }
            for (Mirror competitor : competitors) {
                competitor.awaitExit(0);
            }
            assertEquals(List.of(200, 409), statuses);
            RowFormat.assertSame(expected, table.rows());
            produce(topic, 200);
        }
    }

    @Test
    void twoMirrorsOnOneSqliteFileThatAreKilledInTurnRepeatNothing() throws Exception {
        Table inSqlite = table(CatalogKind.SQLITE, topic);
        Mirror[] competitors = {follow(inSqlite.catalog(), topic), follow(inSqlite.catalog(), topic)};
        for (int round = 0; round < 10; round++) {
            var before = Dirs.files(warehouse());
            produce(topic, 200);
            competitors[round % 2].await("a new file", () -> !before.containsAll(Dirs.files(warehouse())));
            competitors[round % 2].kill();
            competitors[round % 2] = follow(inSqlite.catalog(), topic);
        }
        produce(topic, 200);
        awaitExpected(competitors[0], inSqlite);
    }

    @Test
    void aCommitWhoseReplyIsLostIsNeitherRepeatedNorDeleted() throws Exception {
        for (int round = 1; round <= 2; round++) {
            proxy.atNextCommit(commit -> {
                forward(commit);
                return Reply.GATEWAY_TIMEOUT;
            });
            catchUp(proxy.catalog(), topic);
            RowFormat.assertSame(expected, table.rows());
            assertEquals(round, table.operations().size());
            produce(topic, 200);
        }
        assertEquals(List.of(200, 200), statuses);
    }

    @Test
    void aCommitThatTakesEffectAfterItsTimeoutIsNeitherRepeatedNorDeleted() throws Exception {
        proxy.atNextCommit(late -> {
            proxy.atNextCommit(retry -> {
                forward(late);
                return forward(retry);
            });
            return Reply.GATEWAY_TIMEOUT;
        });
        catchUp(proxy.catalog(), topic);
        assertEquals(List.of(200, 409), statuses);
        RowFormat.assertSame(expected, table.rows());
    }

    private Reply forward(Callable<Reply> commit) throws Exception {
        Reply reply = commit.call();
        statuses.add(reply.status());
        return reply;
    }
}
