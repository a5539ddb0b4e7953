package io.coldlog.kafka;

import io.grpc.netty.shaded.io.netty.util.internal.logging.InternalLogger;
import io.grpc.netty.shaded.io.netty.util.internal.logging.InternalLoggerFactory;
import io.grpc.netty.shaded.io.netty.util.internal.logging.Slf4JLoggerFactory;
import java.lang.reflect.Proxy;

/**
 * Silences the Netty logger that prints every HTTP/2 frame at DEBUG, including the token and record data. The plugin's
 * jar has its own copy of Netty, so the rest of the broker is unaffected.
 */
final class NettyLogs extends InternalLoggerFactory {
    private static final InternalLogger SILENT = (InternalLogger) Proxy.newProxyInstance(
            InternalLogger.class.getClassLoader(),
            new Class<?>[] {InternalLogger.class},
            (logger, method, arguments) -> method.getReturnType() == boolean.class ? Boolean.FALSE : null);

    private NettyLogs() {}

    /** Installs this logger factory. */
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
