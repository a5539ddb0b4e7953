package io.coldlog.bench;

import io.coldlog.harness.OrderGenerator;
import java.nio.ByteBuffer;
import java.util.Random;
import org.apache.kafka.common.utils.Bytes;

/**
 * The kinds of values in a backlog. A value is a slice of a pool, chosen by its partition and offset, so a consumer can
 * verify it. Neighboring values do not overlap, and the pool is larger than a block that coldlog compresses.
 */
enum RecordValues {
    /** Random bytes, which do not compress. */
    NOISE,
    /** The text of JSON orders. */
    JSON;

    static final int BYTES = 1024;
    private static final int POOL_BYTES = 4 << 20;
    private static final byte[] NOISE_POOL = noise();
    private static final byte[] JSON_POOL = orders();

    ByteBuffer value(int partition, long offset) {
        int at = (int) ((offset * 1031 + partition * 524_287L) % (POOL_BYTES - BYTES));
        return ByteBuffer.wrap(this == NOISE ? NOISE_POOL : JSON_POOL, at, BYTES);
    }

    byte[] array(int partition, long offset) {
        byte[] value = new byte[BYTES];
        value(partition, offset).get(value);
        return value;
    }

    private static byte[] noise() {
        byte[] pool = new byte[POOL_BYTES];
        new Random(0).nextBytes(pool);
        return pool;
    }

    private static byte[] orders() {
        OrderGenerator orders = OrderGenerator.ofYesterday();
        ByteBuffer pool = ByteBuffer.allocate(POOL_BYTES);
        for (long number = 0; pool.hasRemaining(); number++) {
            Bytes order = orders.get(number, number).value();
            if (order != null) {
                pool.put(order.get(), 0, Math.min(order.get().length, pool.remaining()));
            }
        }
        return pool.array();
    }
}
