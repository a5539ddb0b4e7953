package io.coldlog.e2e;

import static io.coldlog.e2e.TransactionsTest.READ_COMMITTED;
import static java.util.stream.Collectors.counting;
import static java.util.stream.Collectors.groupingBy;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;

/**
 * Transactional producers that keep writing through any fault. It records each transaction's outcome, and checks what
 * consumers read against those outcomes.
 */
final class TransactionalWorkload {
    private static final int RECORDS_PER_PARTITION = 10;
    private static final int VALUE_BYTES = 1024;

    private enum Outcome {
        COMMITTED,
        ABORTED,
        /** The commit was requested, but no reply arrived. */
        UNKNOWN
    }

    private record Transaction(int producer, int number) {}

    private final List<Topic> partitions;
    private final Map<String, String> settings;
    private final Map<Transaction, Outcome> outcomes = new ConcurrentHashMap<>();

    TransactionalWorkload(List<Topic> partitions, Map<String, String> settings) {
        this.partitions = partitions;
        this.settings = settings;
    }

    Void produce(int id, BooleanSupplier isRunning) throws InterruptedException {
        Map<String, String> producerSettings = new HashMap<>(settings);
        producerSettings.putAll(Map.of(
                "transactional.id", "chaos-" + id, "request.timeout.ms", "10000", "delivery.timeout.ms", "30000"));
        for (int number = 0; ; ) {
            try (var workload = new Workload(partitions.get(0), producerSettings)) {
                // This also ends the transaction that a failure left open.
                workload.producer().initTransactions();
                while (isRunning.getAsBoolean()) {
                    transact(workload.producer(), new Transaction(id, number++));
                    Thread.sleep(100);
                }
                return null;
            } catch (KafkaException e) {
                if (Thread.interrupted()) {
                    throw new InterruptedException();
                }
                System.out.println("producer " + id + " starts again after " + e);
            }
        }
    }

    private void transact(Producer<byte[], byte[]> producer, Transaction transaction) {
        outcomes.put(transaction, Outcome.ABORTED);
        producer.beginTransaction();
        for (Topic partition : partitions) {
            for (int i = 0; i < RECORDS_PER_PARTITION; i++) {
                producer.send(new ProducerRecord<>(partition.name(), partition.number(), null, value(transaction, i)));
            }
        }
        producer.flush();
        if (transaction.number() % 5 == 4) {
            producer.abortTransaction();
        } else {
            outcomes.put(transaction, Outcome.UNKNOWN);
            producer.commitTransaction();
            outcomes.put(transaction, Outcome.COMMITTED);
        }
    }

    private static byte[] value(Transaction transaction, int index) {
        byte[] value = new byte[VALUE_BYTES];
        new SplittableRandom(transaction.hashCode() * 31L + index).nextBytes(value);
        return ByteBuffer.wrap(value)
                .putInt(transaction.producer())
                .putInt(transaction.number())
                .putInt(index)
                .array();
    }

    /**
     * Reads a partition from offset 0, checks that each record comes once and in order, and counts them by transaction.
     */
    Map<?, Integer> read(Topic partition) {
        Map<String, String> committed = new HashMap<>(settings);
        committed.putAll(READ_COMMITTED);
        Map<Transaction, Integer> seen = new HashMap<>();
        Map<Integer, Integer> latest = new HashMap<>();
        Replay.forEach(partition, 0, committed, record -> {
            ByteBuffer fields = ByteBuffer.wrap(record.valueBytes());
            var transaction = new Transaction(fields.getInt(), fields.getInt());
            String where = partition.partition() + " at " + record.offset() + ": " + transaction;
            assertNotEquals(Outcome.ABORTED, outcomes.get(transaction), where);
            assertEquals(
                    transaction.number(), latest.merge(transaction.producer(), transaction.number(), Math::max), where);
            assertArrayEquals(
                    value(transaction, seen.merge(transaction, 1, Integer::sum) - 1), record.valueBytes(), where);
        });
        return seen;
    }

    /** Checks every partition after all transactions have ended, and returns a summary. */
    String assertAllRecords() {
        Map<?, Integer> seen = read(partitions.get(0));
        for (Topic partition : partitions.subList(1, partitions.size())) {
            assertTrue(seen.equals(read(partition)), partition.partition() + " has other transactions");
        }
        outcomes.forEach((transaction, outcome) -> {
            if (outcome == Outcome.COMMITTED || seen.containsKey(transaction)) {
                assertEquals(RECORDS_PER_PARTITION, seen.get(transaction), transaction::toString);
            }
        });
        assertFalse(seen.isEmpty());
        return "%d records read once and in order; transactions: %s"
                .formatted(
                        seen.size() * RECORDS_PER_PARTITION * partitions.size(),
                        outcomes.values().stream().collect(groupingBy(outcome -> outcome, counting())));
    }
}
