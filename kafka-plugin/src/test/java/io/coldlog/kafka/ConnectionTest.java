package io.coldlog.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.coldlog.internal.v1.DeleteRequest;
import io.coldlog.internal.v1.DeleteResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.Status;
import java.net.InetSocketAddress;
import java.time.Duration;
import java.util.EnumSet;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.junit.jupiter.api.Test;

/**
 * Tests connecting, reconnecting, deadlines and interrupts, which all calls share. It uses deletes, the simplest call.
 */
class ConnectionTest extends PluginFixture {
    @Test
    void eachTransportReachesBothKindsOfAddress() throws Exception {
        try (var tcp = new ScriptedSidecar(new InetSocketAddress("127.0.0.1", 0))) {
            for (Transport transport : EnumSet.of(Transport.best(), Transport.NIO)) {
                assertEquals("localhost", authorityOfACall(transport, "unix:" + socket(), sidecar));
                String address = "127.0.0.1:" + tcp.port();
                assertEquals(address, authorityOfACall(transport, address, tcp));
            }
        }
    }

    private static String authorityOfACall(Transport transport, String address, ScriptedSidecar server)
            throws Exception {
        var method = SegmentsGrpc.getDeleteMethod();
        Address parsed = Address.parse("rsm.config.", address);
        try (var connection = new Connection(
                        parsed,
                        new Credentials("rsm.config.", Map.of(), parsed),
                        Optional.empty(),
                        transport,
                        Timeouts.DEFAULT);
                var call = connection.startWithRequest(method, LONG, DeleteRequest.getDefaultInstance())) {
            var exchange = server.accept(method);
            exchange.reply(DeleteResponse.getDefaultInstance()).end(Status.OK);
            call.awaitSuccess();
            return exchange.authority();
        }
    }

    @Test
    void aCallWaitsForASidecarThatIsStarting() throws Exception {
        sidecar.close();
        var delete = delete();
        startSidecar();
        assertDeleteWorks(delete);
    }

    @Test
    void anAbsentSidecarFailsCallsOnlyUntilItIsBack() throws Exception {
        sidecar.close();
        usePlugin(new Timeouts(Duration.ofSeconds(2), LONG, LONG, LONG));
        delete().assertFails(RemoteStorageException.class, "no connection to the coldlog sidecar at unix:" + socket());
        startSidecar();
        assertDeleteWorks(delete());
    }

    @Test
    void aRestartFailsTheOpenCallAndNotTheNext() throws Exception {
        var delete = delete();
        sidecar.accept(SegmentsGrpc.getDeleteMethod());
        sidecar.close();
        delete.assertFails(RemoteStorageException.class, "cannot delete segment");
        startSidecar();
        assertDeleteWorks(delete());
    }

    @Test
    void theSidecarsErrorReachesTheBroker() throws Exception {
        var delete = delete();
        sidecar.accept(SegmentsGrpc.getDeleteMethod()).end(Status.UNAVAILABLE.withDescription("the store is down"));
        delete.assertFails(RemoteStorageException.class, "orders-3 (offsets 100 to 199): UNAVAILABLE: the store is");
    }

    @Test
    void anUnansweredCallEndsAtItsDeadline() {
        usePlugin(new Timeouts(LONG, BRIEF, LONG, LONG));
        delete().assertFails(RemoteStorageException.class, "DEADLINE_EXCEEDED");
    }

    @Test
    void keepaliveNoticesAFrozenSidecar() throws Exception {
        usePlugin(new Timeouts(LONG, LONG, LONG, BRIEF));
        var delete = delete();
        sidecar.accept(SegmentsGrpc.getDeleteMethod());
        sidecar.freeze();
        delete.assertFails(RemoteStorageException.class, "Keepalive failed");
    }

    @Test
    void anInterruptEndsTheWaitForAConnection() {
        sidecar.close();
        delete().assertInterruptFailsWith(RemoteStorageException.class);
    }

    @Test
    void closingThePluginEndsOpenAndLaterCalls() throws Exception {
        var delete = delete();
        sidecar.accept(SegmentsGrpc.getDeleteMethod());
        plugin.close();
        delete.assertFails(RemoteStorageException.class, "UNAVAILABLE");
        delete().assertFails(RemoteStorageException.class, "the plugin is closed");
    }
}
