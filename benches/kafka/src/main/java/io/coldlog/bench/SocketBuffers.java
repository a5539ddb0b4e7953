package io.coldlog.bench;

import java.util.Map;

/** The size of the broker's send buffer or of the consumer's receive buffer. */
enum SocketBuffers {
    /** The operating system sizes the buffer, and grows it as needed. */
    SYSTEM("-1", "-1"),
    /** Kafka's defaults. */
    KAFKA("102400", "65536");

    final Map<String, String> brokerSettings;
    final Map<String, String> consumerSettings;

    SocketBuffers(String sendBytes, String receiveBytes) {
        brokerSettings = Map.of("socket.send.buffer.bytes", sendBytes);
        consumerSettings = Map.of("receive.buffer.bytes", receiveBytes);
    }
}
