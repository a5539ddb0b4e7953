package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import com.google.protobuf.Empty;
import io.grpc.CallOptions;
import io.grpc.ConnectivityState;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.StatusException;
import io.grpc.netty.shaded.io.netty.channel.ChannelOption;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.protobuf.ProtoUtils;
import java.time.Duration;
import java.util.Map;
import java.util.Optional;

/** The gRPC connection to the sidecar. It is opened on demand, and reopened when it breaks. */
final class Connection implements AutoCloseable {
    private static final long RECONNECT_MS = 200;
    /** How often the channel's state is polled. gRPC would keep a callback until the state changed, perhaps forever. */
    private static final long HANDSHAKE_POLL_MS = 5;
    /** The shortest keepalive interval that gRPC allows. Pings are sent only while a call is open. */
    private static final long PING_INTERVAL_S = 10;
    /** The flow control window, large enough for a typical fetch to arrive without a window update. */
    private static final int WINDOW_BYTES = 4 << 20;

    private static final MethodDescriptor<Empty, Empty> HEALTH_CHECK = MethodDescriptor.newBuilder(
                    ProtoUtils.marshaller(Empty.getDefaultInstance()),
                    ProtoUtils.marshaller(Empty.getDefaultInstance()))
            .setType(MethodDescriptor.MethodType.UNARY)
            .setFullMethodName("grpc.health.v1.Health/Check")
            .build();

    private static final Metadata.Key<String> CLUSTER_ID =
            Metadata.Key.of("coldlog-cluster-id", Metadata.ASCII_STRING_MARSHALLER);

    private final Address address;
    private final Optional<String> clusterId;
    private final Transport transport;
    private final Credentials credentials;
    private final Duration connectTimeout;
    private final EventLoopGroup eventLoop;
    private final ManagedChannel channel;
    private final SidecarMemory memory;

    Connection(
            Address address,
            Credentials credentials,
            Optional<String> clusterId,
            Transport transport,
            Timeouts timeouts) {
        this.address = address;
        this.clusterId = clusterId;
        this.transport = transport;
        this.credentials = credentials;
        connectTimeout = timeouts.connect;
        eventLoop = transport.newEventLoop();
        memory = new SidecarMemory(address, transport, eventLoop);
        channel = credentials
                .configureTls(transport.channelTo(address))
                .eventLoopGroup(eventLoop)
                .withOption(ChannelOption.CONNECT_TIMEOUT_MILLIS, (int) connectTimeout.toMillis())
                .directExecutor() // BlockingCall's listener never blocks.
                .disableRetry()
                .disableServiceConfigLookUp()
                .flowControlWindow(WINDOW_BYTES)
                .keepAliveTime(PING_INTERVAL_S, SECONDS)
                .keepAliveTimeout(timeouts.ping.toMillis(), MILLISECONDS)
                .build();
    }

    /**
     * Creates a connection from a manager's settings. {@code prefix} is the prefix that the broker removed from them.
     */
    static Connection fromSettings(
            String prefix, Map<String, ?> configs, Address address, Optional<String> clusterId, Timeouts timeouts) {
        return new Connection(
                address, new Credentials(prefix, configs, address), clusterId, Transport.best(), timeouts);
    }

    /** Returns true if the sidecar is known to be on this machine. */
    boolean isLocal() {
        return address instanceof Address.Unix;
    }

    /** Returns the sidecar's shared memory, which is available only on a Unix socket. */
    SidecarMemory memory() {
        return memory;
    }

    /** Waits for a connection and starts a call. If this throws, nothing was sent to the sidecar. */
    <Q, R> BlockingCall<Q, R> start(MethodDescriptor<Q, R> method, Duration timeout) throws StatusException {
        try {
            awaitReady();
        } catch (InterruptedException e) {
            throw BlockingCall.interrupted(e);
        }
        return newCall(method, timeout);
    }

    /** Starts a call that has a single request. */
    <Q, R> BlockingCall<Q, R> startWithRequest(MethodDescriptor<Q, R> method, Duration timeout, Q request)
            throws StatusException {
        BlockingCall<Q, R> call = start(method, timeout);
        call.sendOnly(request);
        return call;
    }

    private <Q, R> BlockingCall<Q, R> newCall(MethodDescriptor<Q, R> method, Duration timeout) {
        Metadata headers = credentials.headers();
        clusterId.ifPresent(id -> headers.put(CLUSTER_ID, id));
        return new BlockingCall<>(channel.newCall(method, CallOptions.DEFAULT.withDeadlineAfter(timeout)), headers);
    }

    private void awaitReady() throws InterruptedException, StatusException {
        if (Thread.interrupted()) {
            throw new InterruptedException();
        }
        if (credentials.refresh()) {
            channel.enterIdle(); // Open calls finish on the old connection.
        }
        Deadline deadline = Deadline.after(connectTimeout.toMillis(), MILLISECONDS);
        for (ConnectivityState state; (state = channel.getState(true)) != ConnectivityState.READY; ) {
            if (state == ConnectivityState.SHUTDOWN) {
                throw Status.UNAVAILABLE.withDescription("the plugin is closed").asException();
            }
            if (Context.current().isCancelled()) {
                throw Status.CANCELLED
                        .withDescription("no connection to the coldlog sidecar at " + address)
                        .asException();
            }
            if (deadline.isExpired()) {
                throw Status.UNAVAILABLE
                        .withDescription(
                                "no connection to the coldlog sidecar at " + address + ": " + describeConnectFailure())
                        .asException();
            }
            // gRPC's own backoff grows to two minutes, and has no setting.
            channel.resetConnectBackoff();
            Thread.sleep(state == ConnectivityState.TRANSIENT_FAILURE ? RECONNECT_MS : HANDSHAKE_POLL_MS);
        }
    }

    /** Returns why the channel cannot connect, such as a socket's permissions. Only a failed call reveals that. */
    private String describeConnectFailure() {
        try (var call = newCall(HEALTH_CHECK, Duration.ofMillis(RECONNECT_MS))) {
            call.sendOnly(Empty.getDefaultInstance());
            call.awaitSuccess();
        } catch (StatusException e) {
            if (e.getCause() != null) {
                return e.getCause().toString();
            }
        }
        return "no answer in " + connectTimeout.toMillis() + " ms";
    }

    @Override
    public String toString() {
        return String.format("the coldlog sidecar at %s (%s)", address, transport);
    }

    @Override
    public void close() {
        try {
            // Open calls are notified of the shutdown on the event loop, so the event loop must stop last.
            channel.shutdownNow().awaitTermination(connectTimeout.toMillis(), MILLISECONDS);
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        } finally {
            eventLoop.shutdownGracefully(RECONNECT_MS, connectTimeout.toMillis(), MILLISECONDS);
        }
    }

    /**
     * Returns true if the sidecar is too old to have the method that was called. An old sidecar with {@code [clients]}
     * configured denies permission instead, because no role includes the method.
     */
    static boolean isUnknownMethod(Status status) {
        return status.getCode() == Status.Code.UNIMPLEMENTED
                || (status.getCode() == Status.Code.PERMISSION_DENIED
                        && String.valueOf(status.getDescription()).endsWith("no role may call this method"));
    }
}
