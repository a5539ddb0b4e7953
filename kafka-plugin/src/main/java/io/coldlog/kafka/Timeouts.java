package io.coldlog.kafka;

import java.time.Duration;

/**
 * How long the plugin waits.
 *
 * @param connect for a connection, before each call
 * @param request for a read or a delete; above the sidecar's four tries of 30 s, so that its own error arrives
 * @param copy for a copy; above the 6 hours for which the sidecar's limits may hold one back, for the same reason
 * @param ping for the answer to a keepalive ping
 */
record Timeouts(Duration connect, Duration request, Duration copy, Duration ping) {
    static final Timeouts DEFAULT = new Timeouts(
            Duration.ofSeconds(5), Duration.ofSeconds(150), Duration.ofMinutes(365), Duration.ofSeconds(20));
}
