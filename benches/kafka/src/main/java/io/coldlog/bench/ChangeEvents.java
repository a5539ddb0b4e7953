package io.coldlog.bench;

import io.coldlog.harness.Broker;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Produces the events that Debezium would send for a table {@code accounts}, as JSON without schemas, but much faster
 * than Debezium.
 */
final class ChangeEvents implements AutoCloseable {
    private static final int LSN_STEP = 100;

    private final String prefix;
    private final KafkaProducer<String, String> producer;
    private final AtomicReference<Exception> failure = new AtomicReference<>();
    private final long start = System.currentTimeMillis();
    private long lsn = 1_000_000;
    private long txId = 1_000;
    /** The position of the last commit, as it is written in {@code source.sequence}. */
    private String lastCommit = "null";

    ChangeEvents(Broker broker, String prefix) throws Exception {
        this.prefix = prefix;
        var topics = List.of(
                new NewTopic(prefix + ".public.accounts", 1, (short) 1),
                new NewTopic(prefix + ".transaction", 1, (short) 1));
        broker.admin().createTopics(topics).all().get();
        Map<String, Object> settings =
                Map.of("bootstrap.servers", broker.bootstrap(), "compression.type", "lz4", "batch.size", 256 << 10);
        producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
    }

    /** Sends a snapshot of rows with ids from 0 and a balance of 0. */
    void snapshot(int rows) throws Exception {
        for (int id = 0; id < rows; id++) {
            change("r", id, 0, id == 0 ? "first" : id == rows - 1 ? "last" : "true", start, "null");
        }
        flush();
    }

    /** Sends one transaction that sets the balance of these rows. */
    void update(int[] ids, int balance) throws Exception {
        long now = System.currentTimeMillis();
        txId++;
        lsn += LSN_STEP;
        boundary("BEGIN", now, "null", "null");
        for (int i = 1; i <= ids.length; i++) {
            String transaction = "{\"id\":\"%s:%s\",\"total_order\":%s,\"data_collection_order\":%3$s}";
            change("u", ids[i - 1], balance, "false", now, transaction.formatted(txId, lsn, i));
            lsn += LSN_STEP;
        }
        String tables = "[{\"data_collection\":\"public.accounts\",\"event_count\":" + ids.length + "}]";
        boundary("END", now, String.valueOf(ids.length), tables);
        lastCommit = "\\\"" + lsn + "\\\"";
        flush();
    }

    /** Sends one change event. It concatenates strings, since formatting would be slower than the mirror. */
    private void change(String op, int id, int balance, String snapshot, long time, String transaction) {
        String after = "{\"id\":" + id + ",\"owner\":\"customer " + Integer.toHexString(id * 0x9e3779b9)
                + "\",\"branch\":" + id % 1000 + ",\"balance\":" + balance + "}";
        String source = "{\"connector\":\"postgresql\",\"name\":\"" + prefix + "\",\"ts_ms\":" + time
                + ",\"snapshot\":\"" + snapshot + "\",\"db\":\"" + prefix + "\",\"sequence\":\"[" + lastCommit
                + ",\\\"" + lsn + "\\\"]\",\"ts_us\":" + time * 1000
                + ",\"schema\":\"public\",\"table\":\"accounts\",\"txId\":" + txId + ",\"lsn\":" + lsn + "}";
        String value = "{\"before\":null,\"after\":" + after + ",\"source\":" + source + ",\"transaction\":"
                + transaction + ",\"op\":\"" + op + "\",\"ts_ms\":" + time + "}";
        send("public.accounts", "{\"id\":" + id + "}", value);
    }

    private void boundary(String status, long time, String count, String tables) {
        String id = "\"id\":\"" + txId + ":" + lsn + "\"";
        String value = "{\"status\":\"%s\",%s,\"event_count\":%s,\"data_collections\":%s,\"ts_ms\":%s}";
        send("transaction", "{" + id + "}", value.formatted(status, id, count, tables, time));
    }

    private void send(String topic, String key, String value) {
        producer.send(
                new ProducerRecord<>(prefix + "." + topic, key, value),
                (sent, error) -> failure.compareAndSet(null, error));
    }

    private void flush() throws Exception {
        producer.flush();
        if (failure.get() != null) {
            throw failure.get();
        }
    }

    @Override
    public void close() {
        producer.close();
    }
}
