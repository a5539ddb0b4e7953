package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Stack;
import io.coldlog.harness.Topic;
import java.io.IOException;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.extension.ExtendWith;

/** Tests that take turns on one broker, each with topics of its own. */
@ExtendWith(SharedStack.class)
abstract class BrokerTest {
    /** Records of 1 KiB: enough for at least three segments, even when compressed. */
    static final int RECORDS = 5_000;

    Stack stack;
    Broker broker;
    Archive archive;
    /** Where the broker's log stood when the test began. */
    int mark;

    @BeforeEach
    void use(Stack shared) throws IOException {
        stack = shared;
        broker = shared.broker();
        archive = shared.archive();
        mark = broker.logMark();
    }

    /** The broker and the consumer both retry, which would hide a call that fails now and then. */
    @AfterEach
    void noCallFailed() throws IOException {
        List<String> failures = failedCalls(broker, mark);
        assertTrue(failures.isEmpty() || causesFailures(), failures::toString);
    }

    static List<String> failedCalls(Broker broker, int mark) throws IOException {
        return broker.logSince(mark)
                .lines()
                .filter(line -> line.matches(".*cannot (copy|read|delete) .*segment.*"))
                .toList();
    }

    boolean causesFailures() {
        return false;
    }

    Topic topic(String name) throws Exception {
        return Topic.create(broker, name, Map.of());
    }
}
