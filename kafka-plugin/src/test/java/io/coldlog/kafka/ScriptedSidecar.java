package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.HandlerRegistry;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Server;
import io.grpc.ServerCall;
import io.grpc.ServerCallHandler;
import io.grpc.ServerMethodDefinition;
import io.grpc.Status;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.grpc.netty.shaded.io.netty.channel.ChannelOption;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.socket.nio.NioServerDomainSocketChannel;
import io.grpc.netty.shaded.io.netty.channel.socket.nio.NioServerSocketChannel;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;

/** A real gRPC server whose calls a test accepts and answers, step by step, from its own thread. */
final class ScriptedSidecar implements AutoCloseable {
    static final long TIMEOUT_S = 60;

    private final Map<String, BlockingQueue<Exchange<?, ?>>> calls = new ConcurrentHashMap<>();
    private final EventLoopGroup eventLoop = Transport.NIO.newEventLoop();
    private final CompletableFuture<Void> unfrozen = new CompletableFuture<>();
    private final Server server;

    ScriptedSidecar(SocketAddress address) throws IOException {
        server = NettyServerBuilder.forAddress(address)
                .channelType(
                        address instanceof InetSocketAddress
                                ? NioServerSocketChannel.class
                                : NioServerDomainSocketChannel.class)
                .withChildOption(ChannelOption.SO_KEEPALIVE, null)
                .bossEventLoopGroup(eventLoop)
                .workerEventLoopGroup(eventLoop)
                .flowControlWindow(1 << 20)
                .permitKeepAliveTime(1, SECONDS)
                .fallbackHandlerRegistry(new Registry())
                .build()
                .start();
    }

    int port() {
        return server.getPort();
    }

    /** Waits for the plugin's next call of a method. */
    @SuppressWarnings("unchecked") // Each method has its own queue.
    <Q, R> Exchange<Q, R> accept(MethodDescriptor<Q, R> method) throws InterruptedException {
        return (Exchange<Q, R>) take(queue(method));
    }

    boolean hasCall(MethodDescriptor<?, ?> method) {
        return !queue(method).isEmpty();
    }

    /** Keeps the connection open and answers nothing on it, as a stopped process does. */
    void freeze() {
        eventLoop.execute(unfrozen::join);
    }

    /** Drops the connection without a graceful shutdown. */
    @Override
    public void close() {
        unfrozen.complete(null);
        server.shutdownNow();
        eventLoop.shutdownGracefully(0, TIMEOUT_S, SECONDS).syncUninterruptibly();
    }

    private BlockingQueue<Exchange<?, ?>> queue(MethodDescriptor<?, ?> method) {
        return calls.computeIfAbsent(method.getFullMethodName(), name -> new LinkedBlockingQueue<>());
    }

    private static <T> T take(BlockingQueue<T> queue) throws InterruptedException {
        T next = queue.poll(TIMEOUT_S, SECONDS);
        if (next == null) {
            throw new AssertionError("nothing came from the plugin");
        }
        return next;
    }

    private final class Registry extends HandlerRegistry {
        @Override
        public ServerMethodDefinition<?, ?> lookupMethod(String name, String authority) {
            return SegmentsGrpc.getServiceDescriptor().getMethods().stream()
                    .filter(method -> method.getFullMethodName().equals(name))
                    .findAny()
                    .map(this::define)
                    .orElse(null);
        }

        private <Q, R> ServerMethodDefinition<Q, R> define(MethodDescriptor<Q, R> method) {
            ServerCallHandler<Q, R> handler = (call, headers) -> {
                Exchange<Q, R> exchange = new Exchange<>(call, headers);
                queue(method).add(exchange);
                return exchange;
            };
            return ServerMethodDefinition.create(method, handler);
        }
    }

    /** The server's side of one call. */
    static final class Exchange<Q, R> extends ServerCall.Listener<Q> {
        private final ServerCall<Q, R> call;
        private final Metadata headers;
        private final BlockingQueue<Q> requests = new LinkedBlockingQueue<>();
        private final CompletableFuture<Void> cancelled = new CompletableFuture<>();

        private Exchange(ServerCall<Q, R> call, Metadata headers) {
            this.headers = headers;
            this.call = call;
            call.sendHeaders(new Metadata());
        }

        String authority() {
            return call.getAuthority();
        }

        String header(String name) {
            return headers.get(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER));
        }

        /** Receives one message. Flow control holds back the rest. */
        Q request() throws InterruptedException {
            call.request(1);
            return take(requests);
        }

        void acceptAllRequests() {
            call.request(Integer.MAX_VALUE);
        }

        Exchange<Q, R> reply(R reply) {
            call.sendMessage(reply);
            return this;
        }

        void end(Status status) {
            call.close(status, new Metadata());
        }

        /** Fails the call with the trailer that confirms that the segment is not in the index. */
        void refuse(Status status) {
            Metadata trailers = new Metadata();
            trailers.put(Metadata.Key.of("coldlog-indexed", Metadata.ASCII_STRING_MARSHALLER), "no");
            call.close(status, trailers);
        }

        void awaitCancel() throws Exception {
            cancelled.get(TIMEOUT_S, SECONDS);
        }

        boolean isCancelled() {
            return cancelled.isDone();
        }

        @Override
        public void onMessage(Q request) {
            requests.add(request);
        }

        @Override
        public void onCancel() {
            cancelled.complete(null);
        }
    }
}
