package io.coldlog.harness;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.time.Instant;
import java.util.HexFormat;
import java.util.List;
import java.util.SplittableRandom;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;

/**
 * Generates a shop's orders as JSON values of about 330 bytes, mixed with tombstones and null keys. Order ids are
 * unique and ascending.
 */
public final class OrderGenerator implements RecordGenerator {
    private static final List<String> CITIES = List.of("Lisboa", "Zürich", "東京", "Nairobi", "São Paulo", "Oslo");
    private static final List<String> STATUSES = List.of("placed", "paid", "packed", "shipped", "returned");
    private static final List<String> NOTES = List.of(
            "Leave it with the neighbour if nobody answers",
            "Ring twice; the bell says \\\"Ferreira\\\"",
            "A gift, so please leave out the invoice",
            "Deliveries go to the back door after six");
    private static final AtomicLong INSTANCES = new AtomicLong();

    private final long seed = INSTANCES.incrementAndGet() << 32;
    private final long firstMs;
    private final long stepMs;
    private final String moreFields;

    /** Creates a generator whose first record is {@code age} old, and each later record is {@code step} newer. */
    public OrderGenerator(Duration age, Duration step) {
        this(Instant.now().minus(age).toEpochMilli(), step.toMillis(), "");
    }

    private OrderGenerator(long firstMs, long stepMs, String moreFields) {
        this.firstMs = firstMs;
        this.stepMs = stepMs;
        this.moreFields = moreFields;
    }

    /** Returns a generator whose records all have one timestamp, and so fall in one table partition. */
    public static OrderGenerator ofYesterday() {
        return new OrderGenerator(Duration.ofDays(1), Duration.ZERO);
    }

    /** Returns a generator of new orders with the same timestamps and one more JSON member. */
    public OrderGenerator with(String member) {
        return new OrderGenerator(firstMs, stepMs, moreFields + "," + member);
    }

    @Override
    public Entry get(long number, long offset) {
        var random = new SplittableRandom(seed + number);
        String customer = "customer-" + random.nextInt(100_000);
        // The id is longer than the 16 characters that Iceberg keeps of a column bound.
        String id = HexFormat.of().toHexDigits(seed + number).substring(4) + "-" + Long.toHexString(random.nextLong());
        String json = "{\"id\":\"" + id
                + "\",\"customer\":\"" + customer
                + "\",\"status\":\"" + pick(STATUSES, random)
                + "\",\"sku\":\"SKU-" + random.nextInt(5_000)
                + "\",\"quantity\":" + random.nextInt(1, 10)
                + ",\"price\":" + random.nextInt(1, 500) + "." + random.nextInt(10, 100)
                + ",\"express\":" + random.nextBoolean()
                + ",\"placed_ms\":" + (firstMs + number * stepMs - random.nextInt(1_000))
                + ",\"note\":\"" + pick(NOTES, random)
                + "\",\"address\":{\"street\":\"" + random.nextInt(1, 300) + " Harbour Road"
                + "\",\"city\":\"" + pick(CITIES, random)
                + "\",\"postcode\":\"P" + random.nextInt(10_000, 100_000)
                + "\"}" + moreFields + "}";
        List<Header> headers = number % 5 == 1
                ? List.of(new RecordHeader("trace", new byte[] {-1, (byte) number}), new RecordHeader("trace", null))
                : List.of();
        byte[] key = number % 7 == 6 ? null : customer.getBytes(UTF_8);
        byte[] value = number % 100 == 42 ? null : json.getBytes(UTF_8);
        return Entry.of(offset, firstMs + number * stepMs, key, value, headers);
    }

    private static String pick(List<String> choices, SplittableRandom random) {
        return choices.get(random.nextInt(choices.size()));
    }
}
