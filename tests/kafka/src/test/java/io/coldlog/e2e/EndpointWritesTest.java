package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.ClusterAuthorizationException;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.errors.TransactionalIdAuthorizationException;
import org.apache.kafka.common.serialization.StringSerializer;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/**
 * Tests that the replay endpoint refuses writes with errors that clients do not retry. A retry would end in a timeout.
 */
class EndpointWritesTest extends EndpointTest {
    private static final ProducerRecord<String, String> RECORD = new ProducerRecord<>("orders", "new");

    private Map<String, String> settings;

    @BeforeEach
    void start() throws Exception {
        settings = at(startEndpoint());
    }

    @Test
    void theDefaultProducerFails() {
        try (var producer = producer(Map.of())) {
            assertFails(
                    ClusterAuthorizationException.class,
                    () -> producer.send(RECORD).get());
        }
    }

    @Test
    void aProducerWithoutIdempotenceFails() {
        try (var producer = producer(Map.of("enable.idempotence", "false"))) {
            assertFails(
                    PolicyViolationException.class, () -> producer.send(RECORD).get());
        }
    }

    @Test
    void aTransactionalProducerFails() {
        try (var producer = producer(Map.of("transactional.id", "writer"))) {
            assertFails(TransactionalIdAuthorizationException.class, producer::initTransactions);
        }
    }

    @Test
    void anAdminChangesNothing() {
        var orders = new ConfigResource(ConfigResource.Type.TOPIC, "orders");
        var shorten = new AlterConfigOp(new ConfigEntry("retention.ms", "1"), AlterConfigOp.OpType.SET);
        try (Admin admin = admin(settings)) {
            List<KafkaFuture<Void>> writes = List.of(
                    admin.createTopics(List.of(new NewTopic("new", 1, (short) 1)))
                            .all(),
                    admin.deleteTopics(List.of("orders")).all(),
                    admin.createPartitions(Map.of("orders", NewPartitions.increaseTo(9)))
                            .all(),
                    admin.deleteRecords(Map.of(fixture.orders().ids().get(0), RecordsToDelete.beforeOffset(10)))
                            .all(),
                    admin.incrementalAlterConfigs(Map.of(orders, List.of(shorten)))
                            .all());
            writes.forEach(write -> assertFails(PolicyViolationException.class, write::get));
        }
        fixture.orders().assertReplayed(settings);
    }

    private KafkaProducer<String, String> producer(Map<String, String> more) {
        return new KafkaProducer<>(new HashMap<>(with(settings, more)), new StringSerializer(), new StringSerializer());
    }

    private static void assertFails(Class<? extends Exception> expected, Executable write) {
        Throwable cause = assertThrows(Exception.class, write);
        while (cause.getCause() != null) {
            cause = cause.getCause();
        }
        assertInstanceOf(expected, cause);
    }
}
