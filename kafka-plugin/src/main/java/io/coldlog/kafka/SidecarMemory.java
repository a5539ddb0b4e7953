package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.netty.shaded.io.netty.bootstrap.Bootstrap;
import io.grpc.netty.shaded.io.netty.channel.ChannelHandlerContext;
import io.grpc.netty.shaded.io.netty.channel.ChannelInboundHandlerAdapter;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.epoll.EpollChannelOption;
import io.grpc.netty.shaded.io.netty.channel.epoll.EpollDomainSocketChannel;
import io.grpc.netty.shaded.io.netty.channel.unix.DomainSocketAddress;
import io.grpc.netty.shaded.io.netty.channel.unix.DomainSocketReadMode;
import io.grpc.netty.shaded.io.netty.channel.unix.FileDescriptor;
import java.io.IOException;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import org.apache.kafka.common.utils.Utils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The sidecar's shared memory, whose file descriptor arrives on a second Unix socket.
 *
 * <p>The descriptor is closed when that socket closes, so the memory of a sidecar that has ended is freed. The memory
 * is read with system calls and never mapped, so nothing that happens to it can crash the broker.
 */
final class SidecarMemory {
    private static final Logger LOG = LoggerFactory.getLogger(SidecarMemory.class);
    static final String PATH_SUFFIX = ".mem";
    private static final long RECONNECT_NS = SECONDS.toNanos(1);

    /** The settings for connecting, or null if this transport cannot receive a descriptor. */
    private final Bootstrap bootstrap;

    private FileDescriptor descriptor;
    private boolean hasChannel;
    private long connectedAtNs = System.nanoTime() - RECONNECT_NS;

    SidecarMemory(Address address, Transport transport, EventLoopGroup eventLoop) {
        bootstrap = address instanceof Address.Unix && transport == Transport.EPOLL
                ? new Bootstrap()
                        .group(eventLoop)
                        .channel(EpollDomainSocketChannel.class)
                        .option(EpollChannelOption.DOMAIN_SOCKET_READ_MODE, DomainSocketReadMode.FILE_DESCRIPTORS)
                        .remoteAddress(new DomainSocketAddress(((Address.Unix) address).path + PATH_SUFFIX))
                : null;
    }

    /** Returns true if the memory can be read now. Otherwise starts to connect, without waiting. */
    synchronized boolean isAvailable() {
        if (bootstrap != null && !hasChannel && System.nanoTime() - connectedAtNs >= RECONNECT_NS) {
            hasChannel = true;
            connectedAtNs = System.nanoTime();
            bootstrap.clone().handler(new Receiver()).connect().addListener(connected -> {
                if (!connected.isSuccess()) {
                    LOG.debug("The sidecar does not share its memory", connected.cause());
                    disconnect();
                }
            });
        }
        return descriptor != null;
    }

    /**
     * Opens the memory for one read, or returns null if the sidecar has ended. An interrupt closes a channel, so
     * readers cannot share one. The lock keeps the descriptor's number from passing to another file meanwhile.
     */
    synchronized FileChannel open() throws IOException {
        return descriptor == null ? null : FileChannel.open(Path.of("/proc/self/fd/" + descriptor.intValue()));
    }

    private synchronized void replace(FileDescriptor received) {
        if (descriptor != null) {
            Utils.closeQuietly(descriptor::close, "the sidecar's shared memory");
        }
        descriptor = received;
    }

    private synchronized void disconnect() {
        replace(null);
        hasChannel = false;
    }

    private final class Receiver extends ChannelInboundHandlerAdapter {
        @Override
        public void channelRead(ChannelHandlerContext context, Object received) {
            replace((FileDescriptor) received);
            LOG.info("Reading blocks from the sidecar's shared memory");
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            disconnect();
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext context, Throwable cause) {
            LOG.debug("Lost the connection for the sidecar's shared memory", cause);
            context.close();
        }
    }
}
