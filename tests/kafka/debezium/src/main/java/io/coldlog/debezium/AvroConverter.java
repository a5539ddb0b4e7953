package io.coldlog.debezium;

import io.apicurio.registry.utils.converter.avro.AvroData;
import java.io.ByteArrayOutputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.EncoderFactory;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaAndValue;
import org.apache.kafka.connect.errors.DataException;
import org.apache.kafka.connect.storage.Converter;

/**
 * A Connect converter that writes Apicurio's Avro mapping in Confluent's wire format. Instead of using a registry, it
 * writes each schema to a file named after its id, in the directory that the {@code folder} setting names.
 */
public final class AvroConverter implements Converter {
    private final AvroData avro = new AvroData(100);
    private Path folder;

    @Override
    public void configure(Map<String, ?> settings, boolean isKey) {
        folder = Path.of((String) settings.get("folder"));
    }

    @Override
    public byte[] fromConnectData(String topic, Schema schema, Object value) {
        if (value == null) {
            return null;
        }
        var avroSchema = avro.fromConnectSchema(schema);
        var bytes = new ByteArrayOutputStream();
        try (var out = new DataOutputStream(bytes)) {
            out.writeByte(0);
            out.writeInt(register(avroSchema.toString()));
            new GenericDatumWriter<>(avroSchema)
                    .write(
                            avro.fromConnectData(schema, value),
                            EncoderFactory.get().directBinaryEncoder(out, null));
        } catch (IOException e) {
            throw new DataException(e);
        }
        return bytes.toByteArray();
    }

    private int register(String schema) throws IOException {
        int id = schema.hashCode() & Integer.MAX_VALUE;
        Path file = folder.resolve(String.valueOf(id));
        if (!Files.exists(file)) {
            Files.writeString(file, schema);
        }
        return id;
    }

    @Override
    public SchemaAndValue toConnectData(String topic, byte[] value) {
        throw new DataException("this converter is for sources only");
    }
}
