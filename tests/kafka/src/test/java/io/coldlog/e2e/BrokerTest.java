package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Broker;
import io.coldlog.harness.SingleBrokerStack;
import io.coldlog.harness.Topic;
import java.io.IOException;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.extension.ExtendWith;

/** A base class for tests that share one broker and sidecar. Each test uses its own topics. */
@ExtendWith(SharedStack.class)
abstract class BrokerTest {
    /** The number of 1 KiB records that fill at least three segments, even when compressed. */
    static final int RECORDS = 5_000;

    SingleBrokerStack stack;
    Broker broker;
    Archive archive;
    /** The length of the broker's application log when the test began. */
    int mark;

    @BeforeEach
    void use(SingleBrokerStack shared) throws IOException {
        stack = shared;
        broker = shared.broker();
        archive = shared.archive();
        mark = broker.logMark();
    }

    /** Checks the broker's log, because retries by the broker and the consumer would hide an occasional failure. */
    @AfterEach
    void assertNoPluginCallFailed() throws IOException {
        List<String> failures = failedCalls(broker, mark);
        assertTrue(failures.isEmpty() || expectsFailedCalls(), failures::toString);
    }

    static List<String> failedCalls(Broker broker, int mark) throws IOException {
        return broker.logSince(mark)
                .lines()
                .filter(line -> line.matches(".*cannot (copy|read|delete) .*segment.*"))
                .toList();
    }

    boolean expectsFailedCalls() {
        return false;
    }

    Topic topic(String name) throws Exception {
        return Topic.create(broker, name, Map.of());
    }
}
