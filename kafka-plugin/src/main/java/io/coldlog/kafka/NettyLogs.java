package io.coldlog.kafka;

import io.grpc.netty.shaded.io.netty.util.internal.logging.InternalLogger;
import io.grpc.netty.shaded.io.netty.util.internal.logging.InternalLoggerFactory;
import io.grpc.netty.shaded.io.netty.util.internal.logging.Slf4JLoggerFactory;
import java.lang.reflect.Proxy;

/**
 * At DEBUG, gRPC has Netty log every frame, with the token in its headers and records in its data. This silences that
 * one logger. The jar has its own copy of Netty, so nothing else in the broker is touched.
 */
final class NettyLogs extends InternalLoggerFactory {
    private static final InternalLogger SILENT = (InternalLogger) Proxy.newProxyInstance(
            InternalLogger.class.getClassLoader(),
            new Class<?>[] {InternalLogger.class},
            (logger, method, arguments) -> method.getReturnType() == boolean.class ? Boolean.FALSE : null);

    private NettyLogs() {}

    static void hideFrames() {
        setDefaultFactory(new NettyLogs());
    }

    @Override
    protected InternalLogger newInstance(String name) {
        return name.endsWith(".NettyClientHandler")
                ? SILENT
                : ((Slf4JLoggerFactory) Slf4JLoggerFactory.INSTANCE).newInstance(name);
    }
}
