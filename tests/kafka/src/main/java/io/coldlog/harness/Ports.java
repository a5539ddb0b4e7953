package io.coldlog.harness;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicInteger;

/** Ports for brokers, which cannot choose their own. */
public final class Ports {
    /** Below those that Linux gives to outgoing connections, so that none takes a stopped broker's. */
    private static final AtomicInteger NEXT =
            new AtomicInteger(ThreadLocalRandom.current().nextInt(10_000, 19_000));

    private Ports() {}

    /** A free {@code 127.0.0.1:PORT} that this process has not given out before. */
    public static String reserve() throws IOException {
        InetAddress loopback = InetAddress.getByName("127.0.0.1");
        for (int tries = 1; ; tries++) {
            try (var socket = new ServerSocket(NEXT.getAndIncrement(), 1, loopback)) {
                return "127.0.0.1:" + socket.getLocalPort();
            } catch (IOException taken) {
                if (tries == 100) {
                    throw taken;
                }
            }
        }
    }
}
