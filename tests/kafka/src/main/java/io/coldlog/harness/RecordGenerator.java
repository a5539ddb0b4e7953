package io.coldlog.harness;

/** Generates records from their sequence number, so that tests can check records without keeping them in memory. */
public interface RecordGenerator {
    /** Returns the record with this sequence number, placed at {@code offset}. */
    Entry get(long number, long offset);
}
