package io.coldlog.harness;

/** Records that can be made again from their number, so that checking them takes no memory. */
public interface Records {
    Entry get(long number, long offset);
}
