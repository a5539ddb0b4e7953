package io.coldlog.harness;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.util.Base64;
import java.util.List;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;
import org.apache.kafka.common.utils.Bytes;

/** A Kafka record, in a form that compares equal whichever client read it. The key and the value may be null. */
public record Entry(long offset, long timestamp, Bytes key, Bytes value, List<Header> headers) {
    public static Entry of(long offset, long timestamp, byte[] key, byte[] value, List<Header> headers) {
        return new Entry(offset, timestamp, wrap(key), wrap(value), headers);
    }

    public static Entry of(ConsumerRecord<byte[], byte[]> record) {
        return of(
                record.offset(),
                record.timestamp(),
                record.key(),
                record.value(),
                List.of(record.headers().toArray()));
    }

    /** Parses a line of {@code coldlog cat}'s output. */
    static Entry fromJson(String line) {
        JsonObject record = JsonParser.parseString(line).getAsJsonObject();
        List<Header> headers = record.getAsJsonArray("headers").asList().stream()
                .map(JsonElement::getAsJsonObject)
                .<Header>map(header -> new RecordHeader(header.get("key").getAsString(), bytes(header.get("value"))))
                .toList();
        return of(
                record.get("offset").getAsLong(),
                record.get("timestamp").getAsLong(),
                bytes(record.get("key")),
                bytes(record.get("value")),
                headers);
    }

    private static byte[] bytes(JsonElement field) {
        if (field.isJsonObject()) {
            return Base64.getDecoder()
                    .decode(field.getAsJsonObject().get("base64").getAsString());
        }
        return field.isJsonNull() ? null : field.getAsString().getBytes(UTF_8);
    }

    private static Bytes wrap(byte[] bytes) {
        return bytes == null ? null : Bytes.wrap(bytes);
    }

    public byte[] keyBytes() {
        return key == null ? null : key.get();
    }

    public byte[] valueBytes() {
        return value == null ? null : value.get();
    }
}
