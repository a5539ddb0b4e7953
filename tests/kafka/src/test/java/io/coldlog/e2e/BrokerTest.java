package io.coldlog.e2e;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Stack;
import io.coldlog.harness.Topic;
import java.util.Map;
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

    @BeforeEach
    void use(Stack shared) {
        stack = shared;
        broker = shared.broker();
        archive = shared.archive();
    }

    Topic topic(String name) throws Exception {
        return Topic.create(broker, name, Map.of());
    }
}
