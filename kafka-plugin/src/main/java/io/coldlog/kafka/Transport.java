package io.coldlog.kafka;

import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.netty.channel.ChannelOption;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.MultiThreadIoEventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.epoll.Epoll;
import io.grpc.netty.shaded.io.netty.channel.epoll.EpollDomainSocketChannel;
import io.grpc.netty.shaded.io.netty.channel.epoll.EpollIoHandler;
import io.grpc.netty.shaded.io.netty.channel.epoll.EpollSocketChannel;
import io.grpc.netty.shaded.io.netty.channel.nio.NioIoHandler;
import io.grpc.netty.shaded.io.netty.channel.socket.nio.NioDomainSocketChannel;
import io.grpc.netty.shaded.io.netty.channel.socket.nio.NioSocketChannel;
import io.grpc.netty.shaded.io.netty.channel.unix.DomainSocketAddress;
import io.grpc.netty.shaded.io.netty.util.concurrent.DefaultThreadFactory;
import java.net.SocketAddress;
import org.apache.kafka.common.config.ConfigException;

/** The Netty transport that gRPC uses. NIO is the fallback for hosts that cannot load the native epoll library. */
enum Transport {
    EPOLL,
    NIO;

    static {
        NettyLogs.hideFrames();
    }

    /** Returns epoll if it is available, and NIO otherwise. */
    static Transport best() {
        return Epoll.isAvailable() ? EPOLL : NIO;
    }

    /** Creates an event loop with one thread, which is enough for one connection. */
    EventLoopGroup newEventLoop() {
        return new MultiThreadIoEventLoopGroup(
                1,
                new DefaultThreadFactory("coldlog-plugin", true),
                this == EPOLL ? EpollIoHandler.newFactory() : NioIoHandler.newFactory());
    }

    /** Returns a channel builder for the address. */
    NettyChannelBuilder channelTo(Address address) {
        if (address instanceof Address.Tcp) {
            Address.Tcp tcp = (Address.Tcp) address;
            return NettyChannelBuilder.forAddress(tcp.host, tcp.port)
                    .channelType(this == EPOLL ? EpollSocketChannel.class : NioSocketChannel.class)
                    // A proxy that is configured for the broker's JVM is not meant for the sidecar.
                    .proxyDetector(target -> null);
        }
        String path = ((Address.Unix) address).path;
        SocketAddress socket = this == EPOLL ? new DomainSocketAddress(path) : jdkSocketAddress(path);
        NettyChannelBuilder builder = NettyChannelBuilder.forAddress(socket)
                .channelType(
                        this == EPOLL ? EpollDomainSocketChannel.class : NioDomainSocketChannel.class,
                        socket.getClass());
        // gRPC sets this TCP option on every socket, and Netty would warn of it at each connect.
        builder.withOption(ChannelOption.SO_KEEPALIVE, null);
        // The default authority is the socket's path, which the sidecar's HTTP/2 server rejects as malformed.
        return builder.overrideAuthority("localhost");
    }

    /** Creates the JDK's address of a Unix socket by reflection, since only Java 16 and later have it. */
    private static SocketAddress jdkSocketAddress(String path) {
        try {
            return (SocketAddress) Class.forName("java.net.UnixDomainSocketAddress")
                    .getMethod("of", String.class)
                    .invoke(null, path);
        } catch (ReflectiveOperationException e) {
            throw new ConfigException(
                    "cannot connect to the coldlog sidecar at unix:" + path
                            + ", because Netty's epoll library does not load (" + Epoll.unavailabilityCause()
                            + "). Set java.io.tmpdir to a directory that allows executable files, or run the broker on Java 16 or later.");
        }
    }
}
