package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests how {@link Caller} classifies stacks. The end-to-end tests check the method names against real brokers. */
class CallerTest {
    private static final String DELETE = "kafka.log.remote.RemoteLogManager.deleteRemoteLogPartition";
    private static final String APPLY_DELTA = "kafka.server.ReplicaManager.applyDelta";

    @Test
    void aTopicDeletionIsRecognisedOnlyInsideApplyDelta() {
        assertEquals(Caller.TOPIC_DELETION, Caller.of(List.of(DELETE, APPLY_DELTA)));
        assertEquals(Caller.TIERING_DISABLED, Caller.of(List.of(DELETE, "kafka.server.TopicConfigHandler.update")));
        assertEquals(Caller.TIERING_DISABLED, Caller.of(List.of(DELETE)));
    }

    @Test
    void aReplicaThatStartsFromTheTierIsRecognised() {
        assertEquals(Caller.REPLICA_FETCHER, Caller.of(List.of("kafka.server.TierStateMachine.start")));
    }

    @Test
    void aStackThatIsNotRecognisedDeletesNoPartition() {
        assertEquals(Caller.TIERING_POOL, Caller.of(List.of(APPLY_DELTA)));
        assertEquals(Caller.TIERING_POOL, Caller.current());
    }
}
