package io.coldlog.bench;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.EOFException;
import java.io.IOException;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.SocketChannel;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;

/**
 * One client's connection to a {@link FarStore}, with its own connection to MinIO. S3 clients wait for each reply
 * before they send the next request, so MinIO's replies are relayed without being parsed.
 */
final class FarConnection {
    /** The most bytes that are sent at once. Large pieces need few system calls and wakeups. */
    static final int PIECE_BYTES = 1 << 20;

    private static final int MAX_HEAD_BYTES = 16 << 10;
    private static final String END_OF_HEAD = "\r\n\r\n";
    /** Direct buffers are reused, since only a garbage collection would free them. */
    private static final Queue<ByteBuffer> SPARE_BUFFERS = new ConcurrentLinkedQueue<>();

    private final FarStore store;
    private final SocketChannel client;
    private final Pacer requests = new Pacer();
    private final Pacer replies = new Pacer();
    /** The bytes that the client has sent and that are not handled yet. */
    private final ByteBuffer received = takeBuffer().limit(0);

    private volatile SocketChannel minio;

    FarConnection(FarStore store, SocketChannel client) {
        this.store = store;
        this.client = client;
    }

    /** Serves requests until either side closes its connection. */
    void serve() {
        try (client) {
            client.setOption(StandardSocketOptions.TCP_NODELAY, true);
            while (true) {
                answer(readHead());
            }
        } catch (IOException | InterruptedException closed) {
            // Clients close idle connections, and those of requests that they cancel.
        } finally {
            disconnectFromMinio();
            SPARE_BUFFERS.add(received);
        }
    }

    private void answer(String head) throws IOException, InterruptedException {
        RequestHead request = RequestHead.parse(head);
        if (!String.valueOf(request.target().getQuery()).contains("partNumber=")) {
            store.requestsWithoutParts.increment();
        }
        Thread.sleep(store.delayMs(request));
        requests.restart();
        replies.restart();
        var range = store.files.find(request);
        if (range.isPresent()) {
            // Otherwise MinIO could close its idle connection, and with it the client's, during this reply.
            disconnectFromMinio();
            store.files.send(range.get(), client, replies);
        } else {
            forward(head, request.bodyBytes());
        }
    }

    private String readHead() throws IOException {
        while (true) {
            byte[] start = new byte[Math.min(received.remaining(), MAX_HEAD_BYTES)];
            received.get(received.position(), start);
            String text = new String(start, ISO_8859_1);
            int end = text.indexOf(END_OF_HEAD);
            if (end >= 0) {
                int length = end + END_OF_HEAD.length();
                received.position(received.position() + length);
                return text.substring(0, length);
            }
            if (start.length == MAX_HEAD_BYTES) {
                throw new IllegalStateException("a request's headers exceed " + MAX_HEAD_BYTES + " bytes");
            }
            receive();
        }
    }

    private void receive() throws IOException {
        if (client.read(received.compact()) < 0) {
            throw new EOFException();
        }
        received.flip();
    }

    private void forward(String head, long bodyBytes) throws IOException {
        if (minio == null) {
            SocketChannel opened = SocketChannel.open(store.minio);
            minio = opened.setOption(StandardSocketOptions.TCP_NODELAY, true);
            FarStore.startThread(() -> relayReplies(opened));
        }
        // A blocking channel writes the whole buffer.
        minio.write(ISO_8859_1.encode(head));
        for (long left = bodyBytes; left > 0; ) {
            if (!received.hasRemaining()) {
                receive();
            }
            int length = (int) Math.min(left, received.remaining());
            requests.await(length);
            minio.write(received.slice(received.position(), length));
            received.position(received.position() + length);
            left -= length;
        }
    }

    private void relayReplies(SocketChannel from) {
        ByteBuffer piece = takeBuffer();
        try {
            while (from.read(piece.clear()) >= 0) {
                replies.await(piece.position());
                client.write(piece.flip());
            }
        } catch (IOException closed) {
            // One of the two connections has ended, and the other ends below.
        } finally {
            SPARE_BUFFERS.add(piece);
            if (from == minio) {
                close(client);
            }
        }
    }

    private void disconnectFromMinio() {
        SocketChannel former = minio;
        minio = null;
        if (former != null) {
            close(former);
        }
    }

    private static void close(SocketChannel channel) {
        try {
            channel.close();
        } catch (IOException ignored) {
            // The connection is of no further use either way.
        }
    }

    private static ByteBuffer takeBuffer() {
        ByteBuffer spare = SPARE_BUFFERS.poll();
        return spare == null ? ByteBuffer.allocateDirect(PIECE_BYTES) : spare.clear();
    }
}
