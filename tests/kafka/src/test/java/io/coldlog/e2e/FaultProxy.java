package io.coldlog.e2e;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.net.URI;
import java.time.Duration;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;

/**
 * A TCP proxy in front of a store. It can disconnect the store, delay requests or hang them. It also discards
 * everything sent to the store after a given number of bytes, which stalls a command partway.
 */
final class FaultProxy implements AutoCloseable {
    private static final Duration POLL = Duration.ofMillis(20);

    private final ServerSocket listener = new ServerSocket(0, 50, InetAddress.getByName("127.0.0.1"));
    private final AtomicLong remainingBytes;
    private final AtomicLong remainingReplyBytes = new AtomicLong(Long.MAX_VALUE);
    private volatile boolean isDisconnected;
    private volatile Duration delay = Duration.ZERO;

    FaultProxy(URI store, long bytes) throws IOException {
        remainingBytes = new AtomicLong(bytes);
        ReplyDroppingProxy.spawn(() -> {
            while (!listener.isClosed()) {
                Socket client = listener.accept();
                Socket server = new Socket(store.getHost(), store.getPort());
                client.setTcpNoDelay(true);
                server.setTcpNoDelay(true);
                ReplyDroppingProxy.spawn(() -> forward(client, server, remainingBytes, true));
                ReplyDroppingProxy.spawn(() -> forward(server, client, remainingReplyBytes, false));
            }
        });
    }

    String endpoint() {
        return "http://127.0.0.1:" + listener.getLocalPort();
    }

    boolean isByteLimitReached() {
        return remainingBytes.get() < 0;
    }

    long bytesFromStore() {
        return Long.MAX_VALUE - remainingReplyBytes.get();
    }

    /** Disconnects or reconnects the store. While disconnected, each connection closes as soon as it is used. */
    void setDisconnected(boolean disconnected) {
        isDisconnected = disconnected;
    }

    /** Delays each request by this long. A change also applies to requests that are already being delayed. */
    void setDelay(Duration newDelay) {
        delay = newDelay;
    }

    void hang() {
        setDelay(Duration.ofDays(1));
    }

    private void delayRequest() {
        long since = System.nanoTime();
        while (System.nanoTime() - since < delay.toNanos() && !listener.isClosed()) {
            LockSupport.parkNanos(POLL.toNanos());
        }
    }

    private void forward(Socket from, Socket to, AtomicLong remainingBytes, boolean isToStore) throws IOException {
        try (from;
                to) {
            byte[] buffer = new byte[64 << 10];
            for (int count; (count = from.getInputStream().read(buffer)) >= 0 && !isDisconnected; ) {
                if (isToStore) {
                    delayRequest();
                }
                if (remainingBytes.addAndGet(-count) >= 0) {
                    to.getOutputStream().write(buffer, 0, count);
                }
            }
        }
    }

    /** Stops accepting connections. Open connections end when their client exits. */
    @Override
    public void close() throws IOException {
        listener.close();
    }
}
