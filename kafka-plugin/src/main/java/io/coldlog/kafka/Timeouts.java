package io.coldlog.kafka;

import java.time.Duration;

/** The plugin's timeouts. */
final class Timeouts {
    /** The wait for a connection before each call. */
    final Duration connect;
    /**
     * The deadline of a read or a delete; longer than the sidecar's four attempts of 30 s, so that the sidecar's error
     * reaches the broker.
     */
    final Duration request;
    /**
     * The deadline of a copy; longer than the 6 hours for which the sidecar's rate limits may delay one, for the same
     * reason.
     */
    final Duration copy;
    /** The wait for the reply to a keepalive ping. */
    final Duration ping;

    Timeouts(Duration connect, Duration request, Duration copy, Duration ping) {
        this.connect = connect;
        this.request = request;
        this.copy = copy;
        this.ping = ping;
    }

    static final Timeouts DEFAULT = new Timeouts(
            Duration.ofSeconds(5), Duration.ofSeconds(150), Duration.ofMinutes(365), Duration.ofSeconds(20));
}
