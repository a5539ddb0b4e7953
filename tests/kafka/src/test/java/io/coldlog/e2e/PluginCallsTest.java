package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests each of the storage manager's calls against a real sidecar. */
class PluginCallsTest extends PackagedPluginTest {
    @ParameterizedTest
    @ValueSource(booleans = {true, false})
    void copyFetchAndDeleteNeedOnlyTheAddress(boolean unixSocket) throws Exception {
        connect(unixSocket ? "unix:" + dir.resolve("s") : "127.0.0.1:0", List.of(dir));
        copy(LOG);
        copy(LOG);

        assertArrayEquals(LOG, bytes(plugin.fetchLogSegment(segment, 0)));
        assertArrayEquals(
                Arrays.copyOfRange(LOG, 1_000_000, 2_500_001),
                bytes(plugin.fetchLogSegment(segment, 1_000_000, 2_500_000)));
        assertArrayEquals(EPOCHS, bytes(plugin.fetchIndex(segment, IndexType.LEADER_EPOCH)));
        assertArrayEquals(new byte[0], bytes(plugin.fetchIndex(segment, IndexType.OFFSET)));
        assertThrows(RemoteResourceNotFoundException.class, () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));

        plugin.deleteLogSegmentData(segment);
        plugin.deleteLogSegmentData(segment);
        assertEquals(List.of(), archive.topics());
        assertThrows(IOException.class, () -> bytes(plugin.fetchLogSegment(segment, 0)));
        assertThrows(RemoteResourceNotFoundException.class, () -> plugin.fetchIndex(segment, IndexType.OFFSET));
        assertThrowsExactly(RemoteStorageException.class, () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));
    }

    @ParameterizedTest
    @ValueSource(booleans = {true, false})
    void aCorruptSegmentIsRefusedAndKafkaMayCleanUp(boolean byPath) throws Exception {
        connect("127.0.0.1:0", byPath ? List.of(dir) : List.of());
        byte[] corrupt = LOG.clone();
        corrupt[1_000] ^= 1;

        String message = assertThrowsExactly(RemoteStorageException.class, () -> copy(corrupt))
                .getMessage();
        assertTrue(message.contains("INVALID_ARGUMENT"), message);
        assertEquals(List.of(), archive.topics());
    }

    @Test
    void anInterruptedFetchIsNeverAnAbsentIndex() throws Exception {
        connect("127.0.0.1:0", List.of(dir));
        copy(LOG);

        Thread.currentThread().interrupt();
        assertThrowsExactly(RemoteStorageException.class, () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));
        assertTrue(Thread.interrupted());
        assertArrayEquals(EPOCHS, bytes(plugin.fetchIndex(segment, IndexType.LEADER_EPOCH)));
    }

    private void connect(String listen, List<Path> logDirs) throws Exception {
        plugin.configure(Map.of("address", sidecar.start(listen, logDirs)));
    }
}
