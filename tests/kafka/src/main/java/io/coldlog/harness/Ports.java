package io.coldlog.harness;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicInteger;

/** Finds free ports for servers, such as brokers, that cannot choose their own. */
public final class Ports {
    /** The next port to try. It is below Linux's ephemeral range, so no connection takes a stopped broker's port. */
    private static final AtomicInteger NEXT =
            new AtomicInteger(ThreadLocalRandom.current().nextInt(10_000, 19_000));

    private Ports() {}

    /** Returns a free {@code 127.0.0.1:PORT} that this process has not returned before. */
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
