package io.coldlog.harness;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.List;
import java.util.SplittableRandom;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;

/** Generates records with random values of a fixed size. */
public final class SampleGenerator implements RecordGenerator {
    /** The time between two records. */
    public static final long STEP_MS = 10;

    /** The first timestamp is a day old, so that a short local retention applies immediately. */
    private final long firstTimestamp =
            System.currentTimeMillis() - Duration.ofDays(1).toMillis();

    private final long seed;
    private final int valueBytes;

    public SampleGenerator(String seed, int valueBytes) {
        this.seed = (long) seed.hashCode() << 32;
        this.valueBytes = valueBytes;
    }

    /** Returns a record. Most values are text that compresses by about half, and some are binary, empty or null. */
    @Override
    public Entry get(long number, long offset) {
        byte[] value = new byte[valueBytes];
        new SplittableRandom(seed + number).nextBytes(value);
        if (number % 10 != 3) {
            for (int i = 0; i < value.length; i++) {
                value[i] = (byte) ('a' + (value[i] & 15));
            }
        }
        if (number % 100 == 42) {
            value = number % 200 == 42 ? null : new byte[0];
        }
        byte[] key = number % 7 == 6 ? null : ("키-" + number).getBytes(UTF_8);
        List<Header> headers = number % 5 == 1
                ? List.of(new RecordHeader("trace", new byte[] {-1, (byte) number}), new RecordHeader("trace", null))
                : List.of();
        return Entry.of(offset, firstTimestamp + number * STEP_MS, key, value, headers);
    }
}
