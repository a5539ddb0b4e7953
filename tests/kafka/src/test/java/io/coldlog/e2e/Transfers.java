package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.harness.Await;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.Random;
import java.util.Set;
import java.util.TreeSet;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * A bank that moves money in transactions, each of which writes a debit to one topic and a credit to another. Every
 * fifth transaction is aborted. A record's key names its transfer, and its value begins with the amount.
 */
final class Transfers implements AutoCloseable {
    static final String DEBITS = "debits";
    static final String CREDITS = "credits";
    static final int PARTITIONS = 2;
    /** Makes records large, so that segments close within seconds. */
    private static final String PADDING = " " + "x".repeat(20_000);

    /** A record of a committed transfer. */
    record Posting(String transfer, TopicPartition partition, long offset) {}

    private record Acknowledged(Posting posting, long atMs) {}

    private final Queue<Acknowledged> acknowledged = new ConcurrentLinkedQueue<>();
    private final Set<String> aborted = ConcurrentHashMap.newKeySet();
    private final List<KafkaProducer<String, String>> producers = new ArrayList<>();
    private final List<Thread> threads = new ArrayList<>();
    private final AtomicBoolean isStopping = new AtomicBoolean();

    /** Starts tellers that run until they are stopped, or until the cluster fails. */
    Transfers(String bootstrap, String name, int tellers) {
        for (int i = 0; i < tellers; i++) {
            String teller = name + "-" + i;
            var producer = new KafkaProducer<>(
                    Map.<String, Object>of("bootstrap.servers", bootstrap, "transactional.id", teller, "linger.ms", 0),
                    new StringSerializer(),
                    new StringSerializer());
            producers.add(producer);
            threads.add(new Thread(() -> run(producer, teller), teller));
        }
        threads.forEach(Thread::start);
    }

    private void run(KafkaProducer<String, String> producer, String teller) {
        var random = new Random(teller.hashCode());
        try {
            producer.initTransactions();
            for (int number = 0; !isStopping.get(); number++) {
                String transfer = teller + "/" + number;
                int amount = 1 + random.nextInt(100);
                producer.beginTransaction();
                List<Posting> postings = new ArrayList<>();
                for (String topic : List.of(DEBITS, CREDITS)) {
                    var partition = new TopicPartition(topic, random.nextInt(PARTITIONS));
                    String value = (topic.equals(DEBITS) ? -amount : amount) + PADDING;
                    var sent = producer.send(new ProducerRecord<>(topic, partition.partition(), transfer, value));
                    postings.add(new Posting(transfer, partition, sent.get().offset()));
                }
                if (number % 5 == 4) {
                    aborted.add(transfer);
                    producer.abortTransaction();
                    continue;
                }
                producer.commitTransaction();
                long nowMs = System.currentTimeMillis();
                postings.forEach(posting -> acknowledged.add(new Acknowledged(posting, nowMs)));
            }
        } catch (KafkaException | IllegalStateException | InterruptedException | ExecutionException e) {
            // The tests kill the cluster under the tellers.
        }
    }

    /** Returns the postings whose commit was acknowledged before the given time. */
    List<Posting> acknowledgedBefore(long timeMs) {
        return acknowledged.stream()
                .filter(each -> each.atMs() < timeMs)
                .map(Acknowledged::posting)
                .toList();
    }

    /** Lets each teller end its transaction. */
    void finish() throws InterruptedException {
        isStopping.set(true);
        for (Thread thread : threads) {
            thread.join(Await.TIMEOUT.toMillis());
        }
    }

    /** Reads all committed postings, and checks that the balances sum to zero and that no transfer is split. */
    Set<Posting> readAndCheck(String bootstrap) throws Exception {
        Map<String, Object> settings =
                Map.of("bootstrap.servers", bootstrap, "isolation.level", "read_committed", "fetch.max.wait.ms", 100);
        Set<Posting> postings = new HashSet<>();
        Map<String, Integer> balances = new HashMap<>();
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            List<TopicPartition> partitions = new ArrayList<>();
            for (int i = 0; i < 2 * PARTITIONS; i++) {
                partitions.add(new TopicPartition(i < PARTITIONS ? DEBITS : CREDITS, i % PARTITIONS));
            }
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            var ends = consumer.endOffsets(partitions);
            Await.until("the end of the postings, " + ends, () -> {
                for (var records = consumer.poll(Duration.ofMillis(200));
                        !records.isEmpty();
                        records = consumer.poll(Duration.ofMillis(200))) {
                    for (var record : records) {
                        var partition = new TopicPartition(record.topic(), record.partition());
                        postings.add(new Posting(record.key(), partition, record.offset()));
                        balances.merge(
                                record.key(), Integer.parseInt(record.value().split(" ")[0]), Integer::sum);
                    }
                }
                return partitions.stream().allMatch(partition -> consumer.position(partition) >= ends.get(partition));
            });
        }
        Set<String> wrong = new TreeSet<>(balances.keySet());
        wrong.removeIf(transfer -> balances.get(transfer) == 0 && !aborted.contains(transfer));
        assertEquals(Set.of(), wrong, "transfers that are split, or were aborted");
        assertEquals(2 * balances.size(), postings.size());
        return postings;
    }

    @Override
    public void close() {
        isStopping.set(true);
        threads.forEach(Thread::interrupt);
        producers.forEach(producer -> producer.close(Duration.ZERO));
    }
}
