package io.coldlog.e2e;

import java.io.IOException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Predicate;

/**
 * A proxy between the plugin and the sidecar, which breaks their connection once instead of forwarding a chosen reply.
 */
final class ReplyDroppingProxy implements AutoCloseable {
    private static final int FRAME_HEADER_BYTES = 9;
    private static final byte DATA_FRAME = 0;

    private final Path from;
    private final ServerSocketChannel listener;
    private final Predicate<byte[]> shouldDrop;
    private final AtomicBoolean hasDroppedReply = new AtomicBoolean();

    /** Starts the proxy. {@code shouldDrop} is given the payload of each HTTP/2 data frame that the sidecar sends. */
    ReplyDroppingProxy(Path from, Path to, Predicate<byte[]> shouldDrop) throws IOException {
        this.from = from;
        this.shouldDrop = shouldDrop;
        Files.deleteIfExists(from);
        listener = ServerSocketChannel.open(StandardProtocolFamily.UNIX).bind(UnixDomainSocketAddress.of(from));
        spawn(() -> {
            while (listener.isOpen()) {
                SocketChannel plugin = listener.accept();
                SocketChannel sidecar = SocketChannel.open(UnixDomainSocketAddress.of(to));
                spawn(() -> forwardRequests(plugin, sidecar));
                spawn(() -> forwardReplies(sidecar, plugin));
            }
        });
    }

    boolean hasDroppedReply() {
        return hasDroppedReply.get();
    }

    private static void forwardRequests(SocketChannel plugin, SocketChannel sidecar) throws IOException {
        try (plugin;
                sidecar) {
            ByteBuffer buffer = ByteBuffer.allocate(64 << 10);
            while (plugin.read(buffer.clear()) >= 0) {
                write(sidecar, buffer.flip());
            }
        }
    }

    private void forwardReplies(SocketChannel sidecar, SocketChannel plugin) throws IOException {
        try (sidecar;
                plugin) {
            while (sidecar.isOpen()) {
                ByteBuffer header = read(sidecar, FRAME_HEADER_BYTES);
                ByteBuffer payload = read(sidecar, header.getInt(0) >>> 8);
                if (header.get(3) == DATA_FRAME
                        && !hasDroppedReply()
                        && shouldDrop.test(payload.array())
                        && !hasDroppedReply.getAndSet(true)) {
                    return;
                }
                write(plugin, header);
                write(plugin, payload);
            }
        }
    }

    private static ByteBuffer read(SocketChannel socket, int count) throws IOException {
        ByteBuffer buffer = ByteBuffer.allocate(count);
        while (buffer.hasRemaining()) {
            if (socket.read(buffer) < 0) {
                throw new IOException("closed");
            }
        }
        return buffer.flip();
    }

    private static void write(SocketChannel socket, ByteBuffer buffer) throws IOException {
        while (buffer.hasRemaining()) {
            socket.write(buffer);
        }
    }

    interface IoTask {
        void run() throws IOException;
    }

    static void spawn(IoTask task) {
        Thread thread = new Thread(() -> {
            try {
                task.run();
            } catch (IOException closed) {
                // Every task ends this way, when its socket closes.
            }
        });
        thread.setDaemon(true);
        thread.start();
    }

    /** Stops accepting connections. Open connections end when the sidecar exits. */
    @Override
    public void close() throws IOException {
        listener.close();
        Files.delete(from);
    }
}
