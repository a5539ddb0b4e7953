package io.coldlog.kafka;

import io.grpc.netty.shaded.io.grpc.netty.GrpcSslContexts;
import io.grpc.netty.shaded.io.netty.buffer.ByteBufAllocator;
import io.grpc.netty.shaded.io.netty.handler.ssl.SslContext;
import io.grpc.netty.shaded.io.netty.handler.ssl.SslContextBuilder;
import io.grpc.netty.shaded.io.netty.handler.ssl.SslProvider;
import java.security.PrivateKey;
import java.security.cert.X509Certificate;
import java.util.List;
import javax.net.ssl.SSLEngine;
import javax.net.ssl.SSLException;
import javax.net.ssl.SSLSessionContext;

/**
 * A TLS context whose certificates can be replaced. A gRPC channel keeps one context for its lifetime, so this one
 * delegates each new connection to the most recently loaded context.
 */
final class ReloadableSslContext extends SslContext {
    private volatile SslContext latest;

    /** Builds a client context. The key and chain may be null. Uses the JDK's TLS, as the jar has no native library. */
    static SslContext context(X509Certificate[] issuers, PrivateKey key, X509Certificate[] chain) throws SSLException {
        SslContextBuilder builder = GrpcSslContexts.configure(SslContextBuilder.forClient(), SslProvider.JDK)
                .trustManager(issuers);
        return (key == null ? builder : builder.keyManager(key, chain)).build();
    }

    /** Uses this context for all new connections. */
    void use(SslContext context) {
        latest = context;
    }

    @Override
    public boolean isClient() {
        return true;
    }

    @Override
    public List<String> cipherSuites() {
        return latest.cipherSuites();
    }

    @Override
    @SuppressWarnings("deprecation") // The return type is deprecated, but the method is abstract and gRPC calls it.
    public io.grpc.netty.shaded.io.netty.handler.ssl.ApplicationProtocolNegotiator applicationProtocolNegotiator() {
        return latest.applicationProtocolNegotiator();
    }

    @Override
    public SSLEngine newEngine(ByteBufAllocator allocator) {
        return latest.newEngine(allocator);
    }

    @Override
    public SSLEngine newEngine(ByteBufAllocator allocator, String host, int port) {
        return latest.newEngine(allocator, host, port);
    }

    @Override
    public SSLSessionContext sessionContext() {
        return latest.sessionContext();
    }
}
