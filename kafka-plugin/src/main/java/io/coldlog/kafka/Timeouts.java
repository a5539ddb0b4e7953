package io.coldlog.kafka;

import java.time.Duration;

/**
 * The plugin's timeouts.
 *
 * @param connect the wait for a connection before each call
 * @param request the deadline of a read or a delete; longer than the sidecar's four attempts of 30 s, so that the
 *     sidecar's error reaches the broker
 * @param copy the deadline of a copy; longer than the 6 hours for which the sidecar's rate limits may delay one,
 *     for the same reason
 * @param ping the wait for the reply to a keepalive ping
 */
record Timeouts(Duration connect, Duration request, Duration copy, Duration ping) {
    static final Timeouts DEFAULT = new Timeouts(
            Duration.ofSeconds(5), Duration.ofSeconds(150), Duration.ofMinutes(365), Duration.ofSeconds(20));
}
