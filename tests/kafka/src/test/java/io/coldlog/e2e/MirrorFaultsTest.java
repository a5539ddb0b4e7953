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

/** Kills and rivals, as in apache/iceberg#16282, and lost replies, as in apache/iceberg#12792. */
class MirrorFaultsTest extends MirrorTest {
    /** The catalog's, to the commits that were meddled with. */
    private final List<Integer> statuses = new CopyOnWriteArrayList<>();

    private CatalogProxy proxy;
    private Topic topic;
    private Table table;

    @BeforeEach
    void startProxy() throws Exception {
        proxy = new CatalogProxy();
        topic = newTopic();
        table = table(Kind.REST, topic);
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
                    pass(commit);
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
        Rows.assertSame(expected, table.rows());
    }

    @Test
    void ofTwoMirrorsThatCommitTheSameRecordsOneLoses() throws Exception {
        for (int round = 0; round < 2; round++) {
            var both = new CyclicBarrier(2);
            List<Mirror> rivals = new ArrayList<>();
            statuses.clear();
            while (rivals.size() < both.getParties()) {
                proxy.atNextCommit(commit -> {
                    both.await(Await.PATIENCE.toSeconds(), SECONDS);
                    // One at a time, so that only the commit's own requirements can refuse it.
                    synchronized (both) {
                        return pass(commit);
                    }
                });
                rivals.add(once(proxy.catalog(), topic));
            }
            for (Mirror rival : rivals) {
                rival.awaitExit(0);
            }
            assertEquals(List.of(200, 409), statuses);
            Rows.assertSame(expected, table.rows());
            produce(topic, 200);
        }
    }

    @Test
    void twoMirrorsOnOneSqliteFileThatAreKilledInTurnRepeatNothing() throws Exception {
        Table inSqlite = table(Kind.SQLITE, topic);
        Mirror[] rivals = {follow(inSqlite.catalog(), topic), follow(inSqlite.catalog(), topic)};
        for (int round = 0; round < 10; round++) {
            var before = Dirs.files(warehouse());
            produce(topic, 200);
            rivals[round % 2].await("a new file", () -> !before.containsAll(Dirs.files(warehouse())));
            rivals[round % 2].kill();
            rivals[round % 2] = follow(inSqlite.catalog(), topic);
        }
        produce(topic, 200);
        awaitExpected(rivals[0], inSqlite);
    }

    @Test
    void aCommitWhoseReplyIsLostIsNeitherRepeatedNorDeleted() throws Exception {
        for (int round = 1; round <= 2; round++) {
            proxy.atNextCommit(commit -> {
                pass(commit);
                return Reply.GATEWAY_TIMEOUT;
            });
            catchUp(proxy.catalog(), topic);
            Rows.assertSame(expected, table.rows());
            assertEquals(round, table.operations().size());
            produce(topic, 200);
        }
        assertEquals(List.of(200, 200), statuses);
    }

    @Test
    void aCommitThatTakesEffectAfterItsTimeoutIsNeitherRepeatedNorDeleted() throws Exception {
        proxy.atNextCommit(late -> {
            proxy.atNextCommit(retry -> {
                pass(late);
                return pass(retry);
            });
            return Reply.GATEWAY_TIMEOUT;
        });
        catchUp(proxy.catalog(), topic);
        assertEquals(List.of(200, 409), statuses);
        Rows.assertSame(expected, table.rows());
    }

    private Reply pass(Callable<Reply> commit) throws Exception {
        Reply reply = commit.call();
        statuses.add(reply.status());
        return reply;
    }
}
