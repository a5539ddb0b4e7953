package io.coldlog.kafka;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.coldlog.internal.v1.DeleteResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.Status;
import java.io.IOException;
import java.net.UnixDomainSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.io.TempDir;

/** A base class that provides a plugin, a scripted sidecar on a Unix socket, and a sample segment. */
abstract class PluginFixture {
    static final int MIB = 1 << 20;
    static final Duration BRIEF = Duration.ofMillis(500);
    /** A timeout that is longer than any test waits, so it never ends a call. */
    static final Duration LONG = Duration.ofMinutes(10);

    static final Timeouts LONG_TIMEOUTS = new Timeouts(LONG, LONG, LONG, LONG);

    static final byte[] LOG = randomBytes(8 * MIB + 123);
    static final RemoteLogSegmentMetadata SEGMENT = new RemoteLogSegmentMetadata(
            new RemoteLogSegmentId(new TopicIdPartition(new Uuid(1, 2), 3, "orders"), new Uuid(4, 5)),
            100,
            199,
            1234,
            7,
            0,
            LOG.length,
            Map.of(2, 100L, 5, 150L));

    @TempDir
    Path dir;

    ScriptedSidecar sidecar;
    ColdlogStorageManager plugin;
    volatile long nowNs;
    volatile Caller caller = Caller.TIERING_POOL;

    @BeforeEach
    void start() throws IOException {
        startSidecar();
        usePlugin(LONG_TIMEOUTS);
    }

    @AfterEach
    void stop() {
        plugin.close();
        sidecar.close();
    }

    Path socket() {
        return dir.resolve("s");
    }

    void startSidecar() throws IOException {
        Files.deleteIfExists(socket());
        sidecar = new ScriptedSidecar(UnixDomainSocketAddress.of(socket()));
    }

    void usePlugin(Timeouts timeouts) {
        usePlugin(timeouts, Map.of());
    }

    void usePlugin(Timeouts timeouts, Map<String, ?> moreSettings) {
        if (plugin != null) {
            plugin.close();
        }
        plugin = new ColdlogStorageManager(timeouts, () -> nowNs, () -> caller);
        Map<String, Object> settings = new HashMap<>(Map.of("address", "unix:" + socket(), "broker.id", 7));
        settings.putAll(moreSettings);
        plugin.configure(settings);
    }

    BrokerThread<Void> delete() {
        return delete(SEGMENT);
    }

    BrokerThread<Void> delete(RemoteLogSegmentMetadata segment) {
        return new BrokerThread<>(() -> {
            plugin.deleteLogSegmentData(segment);
            return null;
        });
    }

    void assertDeleteWorks(BrokerThread<Void> delete) throws Exception {
        sidecar.accept(SegmentsGrpc.getDeleteMethod())
                .reply(DeleteResponse.getDefaultInstance())
                .end(Status.OK);
        delete.result();
    }

    /** Polls until the condition holds, or fails after the scripted sidecar's timeout. */
    static void await(String what, Callable<Boolean> condition) throws Exception {
        long deadline = System.nanoTime() + SECONDS.toNanos(ScriptedSidecar.TIMEOUT_S);
        while (!condition.call()) {
            if (System.nanoTime() - deadline > 0) {
                throw new AssertionError("gave up waiting for " + what);
            }
            Thread.sleep(10);
        }
    }

    static byte[] randomBytes(int count) {
        byte[] bytes = new byte[count];
        new Random(count).nextBytes(bytes);
        return bytes;
    }
}
