package io.coldlog.e2e;

import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_FINISHED;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_STARTED;
import static org.junit.jupiter.api.Assertions.assertDoesNotThrow;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Project;
import io.coldlog.harness.Store;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.errors.ReplicaNotAvailableException;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.server.log.remote.storage.RemoteLogMetadataManager;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadataUpdate;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests coldlog's metadata manager with a missing sidecar, interrupts, invalid updates and invalid settings. */
class MetadataManagerTest {
    private static final byte[] LOG = new RecordBatchFormat(2, "none", TimestampType.CREATE_TIME).write(0, 50);

    private final TopicIdPartition partition = new TopicIdPartition(Uuid.randomUuid(), 0, "direct");
    private final RemoteLogSegmentMetadata segment = new RemoteLogSegmentMetadata(
            RemoteLogSegmentId.generateNew(partition), 0, 49, 0, 1, 0, LOG.length, Map.of(0, 0L));

    @TempDir
    Path dir;

    private PackagedPlugins plugins;
    private RemoteLogMetadataManager manager;

    @BeforeEach
    void start() throws Exception {
        plugins = new PackagedPlugins(new Archive(Store.of(SharedStack.STORE_KIND, dir), dir), dir);
        manager = plugins.metadata;
        manager.onPartitionLeadershipChanges(Set.of(partition), Set.of());
    }

    @AfterEach
    void stop() throws IOException {
        plugins.close();
    }

    @Test
    void withNoSidecarPartitionsAreNotReadyAndLookupsThrow() throws Exception {
        plugins.copy(segment, LOG);
        plugins.sidecar.kill();
        manager.onPartitionLeadershipChanges(Set.of(), Set.of(partition));

        assertFalse(manager.isReady(partition));
        assertThrows(ReplicaNotAvailableException.class, () -> manager.remoteLogSegmentMetadata(partition, 0, 0));
        assertThrows(ReplicaNotAvailableException.class, () -> manager.listRemoteLogSegments(partition));

        plugins.sidecar.start(plugins.address, List.of());
        assertTrue(manager.isReady(partition));
        assertEquals(LOG.length, manager.remoteLogSize(partition, 0));
    }

    @Test
    void anInterruptFailsALookupButNotIsReady() {
        manager.onPartitionLeadershipChanges(Set.of(partition), Set.of());
        Thread.currentThread().interrupt();
        assertDoesNotThrow(() -> manager.isReady(partition));
        assertThrows(ReplicaNotAvailableException.class, () -> manager.highestOffsetForEpoch(partition, 0));
        assertTrue(Thread.interrupted());
    }

    @Test
    void stoppingAPartitionDeletesNothing() throws Exception {
        plugins.copy(segment, LOG);
        manager.onStopPartitions(Set.of(partition));
        assertFalse(manager.isReady(partition));
        assertThrows(ReplicaNotAvailableException.class, () -> manager.remoteLogSegmentMetadata(partition, 0, 0));

        manager.onPartitionLeadershipChanges(Set.of(), Set.of(partition));
        assertEquals(Optional.of(49L), manager.highestOffsetForEpoch(partition, 0));
    }

    @Test
    void aCopyThatTheIndexLacksCannotFinish() throws Exception {
        assertThrows(
                RemoteResourceNotFoundException.class,
                () -> manager.updateRemoteLogSegmentMetadata(updateTo(COPY_SEGMENT_FINISHED)));
        manager.addRemoteLogSegmentMetadata(segment).get();
        assertThrows(
                RemoteResourceNotFoundException.class,
                () -> manager.updateRemoteLogSegmentMetadata(updateTo(COPY_SEGMENT_FINISHED)));
        assertEquals(Optional.empty(), manager.highestOffsetForEpoch(partition, 0));

        plugins.copy(segment, LOG);
        manager.updateRemoteLogSegmentMetadata(updateTo(COPY_SEGMENT_FINISHED)).get();
        manager.updateRemoteLogSegmentMetadata(updateTo(COPY_SEGMENT_FINISHED)).get();
    }

    @Test
    void invalidStateTransitionsAreRejected() {
        var done = segment.createWithUpdates(updateTo(COPY_SEGMENT_FINISHED));
        assertThrows(IllegalArgumentException.class, () -> manager.addRemoteLogSegmentMetadata(done));
        assertThrows(
                IllegalArgumentException.class,
                () -> manager.updateRemoteLogSegmentMetadata(updateTo(COPY_SEGMENT_STARTED)));
    }

    @Test
    void aWrongSettingIsNamedAndAPreviousPluginIsRefused() throws Exception {
        try (var second = PackagedPlugins.load("ColdlogMetadataManager", RemoteLogMetadataManager.class);
                var storage = PackagedPlugins.load("ColdlogStorageManager", RemoteStorageManager.class)) {
            String message = assertThrows(ConfigException.class, () -> second.configure(Map.of()))
                    .getMessage();
            assertTrue(message.contains("rlmm.config.address"), message);

            storage.configure(Map.of(
                    "address",
                    plugins.address,
                    "previous.class.name",
                    "io.coldlog.kafka.ColdlogStorageManager",
                    "previous.class.path",
                    Project.pluginJar().toString(),
                    "previous.address",
                    plugins.address));
            message = assertThrows(ConfigException.class, () -> second.configure(Map.of("address", plugins.address)))
                    .getMessage();
            assertTrue(message.contains("previous"), message);
        }
    }

    private RemoteLogSegmentMetadataUpdate updateTo(RemoteLogSegmentState state) {
        return new RemoteLogSegmentMetadataUpdate(segment.remoteLogSegmentId(), 0, Optional.empty(), state, 1);
    }
}
