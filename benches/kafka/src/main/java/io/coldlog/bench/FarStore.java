package io.coldlog.bench;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.net.URI;
import java.nio.channels.ServerSocketChannel;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.LongAdder;

/**
 * An S3 endpoint on loopback that behaves like a store in a cloud: it delays each request, and limits the bandwidth of
 * each connection. It answers what it can from {@link ObjectFiles}, and forwards every other request to MinIO.
 */
final class FarStore {
    private static final long DELAY_MS = 30;
    private static final long STALL_MS = 2000;
    private static final int GETS_PER_STALL = 100;

    final InetSocketAddress minio;
    final ObjectFiles files = new ObjectFiles();
    /** Counts every request but the uploads of parts. */
    final LongAdder requestsWithoutParts = new LongAdder();

    private final ServerSocketChannel listener;
    /** Counts the GETs while the slow tail is on, and is null otherwise. */
    private volatile AtomicInteger slowTailGets;

    /** Starts the server, which runs until this process ends. */
    FarStore(String minioEndpoint) {
        URI uri = URI.create(minioEndpoint);
        minio = new InetSocketAddress(uri.getHost(), uri.getPort());
        try {
            listener = ServerSocketChannel.open().bind(new InetSocketAddress("127.0.0.1", 0), 1024);
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
        startThread(this::accept);
    }

    String endpoint() {
        return "http://127.0.0.1:" + listener.socket().getLocalPort();
    }

    /** While the slow tail is on, one GET in 100 takes 2 s. */
    void setSlowTail(boolean isOn) {
        slowTailGets = isOn ? new AtomicInteger() : null;
    }

    long delayMs(RequestHead request) {
        AtomicInteger gets = slowTailGets;
        boolean stalls =
                gets != null && request.isGetObject() && gets.getAndIncrement() % GETS_PER_STALL == GETS_PER_STALL / 2;
        return stalls ? STALL_MS : DELAY_MS;
    }

    private void accept() {
        try {
            while (true) {
                startThread(new FarConnection(this, listener.accept())::serve);
            }
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    static void startThread(Runnable work) {
        Thread thread = new Thread(work, "far-store");
        thread.setDaemon(true);
        thread.start();
    }
}
