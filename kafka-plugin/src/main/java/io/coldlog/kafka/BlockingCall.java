package io.coldlog.kafka;

import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusException;
import java.io.Closeable;
import java.util.ArrayDeque;
import java.util.Queue;
import org.apache.kafka.common.utils.Utils;

/**
 * A gRPC call made by one blocking thread, with flow control in both directions. The call's deadline bounds every wait.
 *
 * <p>Unlike gRPC's blocking stubs, this class closes unread replies, so a reply can safely own network buffers.
 */
final class BlockingCall<Q, R> implements AutoCloseable {
    private static final int REPLIES_AHEAD = 4;

    private final ClientCall<Q, R> call;
    private final Queue<R> replies = new ArrayDeque<>();
    private Status status;
    private Metadata trailers;
    private boolean closed;

    BlockingCall(ClientCall<Q, R> call, Metadata headers) {
        this.call = call;
        call.start(new Listener(), headers);
        call.request(REPLIES_AHEAD);
    }

    /** Converts an interrupt to a gRPC status. Restores the thread's interrupt flag, which Kafka's tasks check. */
    static StatusException interrupted(InterruptedException cause) {
        Thread.currentThread().interrupt();
        return Status.CANCELLED.withDescription("interrupted").withCause(cause).asException();
    }

    /** Sends the call's only request. */
    void sendOnly(Q request) {
        call.sendMessage(request);
        call.halfClose();
    }

    /**
     * Waits until flow control allows, then sends a request. Returns false if the call has already ended, in which case
     * {@link #receive} reports its status.
     */
    boolean send(Q request) throws StatusException {
        synchronized (this) {
            while (status == null && !call.isReady()) {
                awaitEvent();
            }
            if (status != null) {
                return false;
            }
        }
        call.sendMessage(request);
        return true;
    }

    /** Signals that no more requests will be sent. */
    void finishSending() {
        call.halfClose();
    }

    /** Returns the next reply, or null once the call has ended successfully. */
    R receive() throws StatusException {
        R reply;
        synchronized (this) {
            while (status == null && replies.isEmpty()) {
                awaitEvent();
            }
            reply = replies.poll();
            if (reply == null && !status.isOk()) {
                throw status.asException(trailers);
            }
        }
        if (reply != null) {
            call.request(1);
        }
        return reply;
    }

    /** Waits for a call with a single reply to end successfully, and returns the reply. */
    R awaitSuccess() throws StatusException {
        R reply = receive();
        if (reply == null || receive() != null) {
            throw Status.INTERNAL.withDescription("expected exactly one reply").asException();
        }
        return reply;
    }

    /** Cancels the call unless it has ended. */
    @Override
    public void close() {
        boolean running;
        synchronized (this) {
            running = status == null;
            closed = true;
            replies.forEach(BlockingCall::discard);
            replies.clear();
        }
        if (running) {
            call.cancel("closed by the broker", null);
        }
    }

    private void awaitEvent() throws StatusException {
        try {
            wait();
        } catch (InterruptedException e) {
            throw interrupted(e);
        }
    }

    private static void discard(Object reply) {
        if (reply instanceof Closeable) {
            Utils.closeQuietly((Closeable) reply, "an unread reply");
        }
    }

    private final class Listener extends ClientCall.Listener<R> {
        @Override
        public void onMessage(R reply) {
            synchronized (BlockingCall.this) {
                if (closed) {
                    discard(reply);
                } else {
                    replies.add(reply);
                    BlockingCall.this.notifyAll();
                }
            }
        }

        @Override
        public void onReady() {
            synchronized (BlockingCall.this) {
                BlockingCall.this.notifyAll();
            }
        }

        @Override
        public void onClose(Status endStatus, Metadata endTrailers) {
            synchronized (BlockingCall.this) {
                status = endStatus;
                trailers = endTrailers;
                BlockingCall.this.notifyAll();
            }
        }
    }
}
