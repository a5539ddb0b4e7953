package io.coldlog.harness;

import java.util.Iterator;
import java.util.List;

/**
 * Compares records with the expected ones as they arrive, and reports the first difference instead of two huge lists.
 */
final class RecordComparison {
    private final String reader;
    private final Iterator<Entry> expected;

    RecordComparison(String reader, List<Entry> expected) {
        if (expected.isEmpty()) {
            throw new IllegalArgumentException("no records to compare");
        }
        this.reader = reader;
        this.expected = expected.iterator();
    }

    void next(Entry actual) {
        Entry wanted = expected.hasNext() ? expected.next() : null;
        if (!actual.equals(wanted)) {
            throw new AssertionError("%s gave%n  %.500s%ninstead of%n  %.500s"
                    .formatted(reader, actual, wanted == null ? "the end" : wanted));
        }
    }

    void end() {
        if (expected.hasNext()) {
            throw new AssertionError(
                    reader + " ended before offset " + expected.next().offset());
        }
    }
}
