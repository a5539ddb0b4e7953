package io.coldlog.kafka;

import static java.lang.management.ManagementFactory.getPlatformMBeanServer;
import static java.nio.file.StandardCopyOption.ATOMIC_MOVE;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.ReplicaFiles;
import io.coldlog.internal.v1.ReportResponse;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.Status;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.List;
import java.util.Map;
import javax.management.JMException;
import javax.management.ObjectName;
import javax.management.StandardMBean;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Tests the reports of partitions, log start offsets and leader epochs that the plugin sends to the sidecar. */
class CheckpointReporterTest extends PluginFixture {
    private static final TopicIdPartition PARTITION = SEGMENT.topicIdPartition();
    private static final String LOG_STARTS = "log-start-offset-checkpoint";
    private static final String EPOCHS = "orders-3/leader-epoch-checkpoint";
    private static final String FIRST_EPOCH = "0\n1\n0 0\n";

    public interface GaugeMBean {
        int getValue();
    }

    private volatile int replicasLed = 3;

    @BeforeEach
    void registerGauge() throws JMException {
        GaugeMBean gauge = () -> replicasLed;
        getPlatformMBeanServer().registerMBean(new StandardMBean(gauge, GaugeMBean.class), gaugeName());
    }

    @AfterEach
    void unregisterGauge() throws JMException {
        getPlatformMBeanServer().unregisterMBean(gaugeName());
    }

    private static ObjectName gaugeName() throws JMException {
        return new ObjectName(BrokerStatus.replicasGauge(PARTITION.topicPartition()));
    }

    @BeforeEach
    void writeLogDir() throws IOException {
        Files.createDirectory(dir.resolve("orders-3"));
        write("meta.properties", "version=1\ncluster.id=blue\n");
        Path metadata = write("orders-3/partition.metadata", "version: 0\ntopic_id: " + PARTITION.topicId());
        Files.setLastModifiedTime(metadata, FileTime.fromMillis(2_000));
        write(EPOCHS, FIRST_EPOCH);
        write(LOG_STARTS, "0\n2\norders 3 40\nelsewhere 0 7\n");
    }

    @Test
    void eachChangeOfACheckpointIsReported() throws Exception {
        usePlugin(LONG_TIMEOUTS, Map.of("log.dirs", dir.toString()));
        assertEquals(List.of(replica(FIRST_EPOCH, 40)), answer());
        write(LOG_STARTS, "0\n1\norders 3 55\n");
        assertEquals(List.of(replica(FIRST_EPOCH, 55)), answer());
        write(EPOCHS, "0\n2\n0 55\n1 90\n");
        assertEquals(List.of(replica("0\n2\n0 55\n1 90\n", 55)), answer());
    }

    @Test
    void reportsGoOnAfterAnOlderSidecarHasRefusedOne() throws Exception {
        usePlugin(LONG_TIMEOUTS, Map.of("log.dirs", dir.toString()));
        sidecar.accept(SegmentsGrpc.getReportMethod()).end(Status.UNIMPLEMENTED);
        assertEquals(List.of(replica(FIRST_EPOCH, 40)), answer());
    }

    @Test
    void nothingIsReportedWhileALogDirCannotBeRead() throws Exception {
        Path second = dir.resolve("second");
        assertThrows(IOException.class, new Checkpoints(second)::read);
        usePlugin(LONG_TIMEOUTS, Map.of("log.dirs", second + "," + dir));
        write(LOG_STARTS, "0\n1\norders 3 55\n");
        Files.createDirectory(second);
        assertEquals(List.of(replica(FIRST_EPOCH, 55)), answer());
    }

    @Test
    void untieredPartitionsAreReportedButNotDeletedOrInternalOnes() throws IOException {
        for (String name : List.of("plain-0", "__consumer_offsets-0", "old-0.0123456789abcdef-delete")) {
            Files.createDirectory(dir.resolve(name));
            write(name + "/partition.metadata", "version: 0\ntopic_id: " + Uuid.randomUuid());
        }
        assertEquals(
                List.of("orders", "plain"),
                new Checkpoints(dir)
                        .read().stream()
                                .map(replica -> replica.getPartition().getTopic())
                                .sorted()
                                .toList());
    }

    @Test
    void aCheckpointFromBeforeTheReplicaGivesNoLogStart() throws IOException {
        Files.setLastModifiedTime(dir.resolve(LOG_STARTS), FileTime.fromMillis(1_000));
        assertFalse(new Checkpoints(dir).read().get(0).hasLogStartOffset());
    }

    @Test
    void aFollowerGivesNoLogStart() throws IOException {
        replicasLed = 0;
        assertFalse(new Checkpoints(dir).read().get(0).hasLogStartOffset());
    }

    @Test
    void aDamagedCheckpointGivesNoLogStart() throws IOException {
        for (String text : List.of("", "1\n1\norders 3 40\n", "0\n2\norders 3 4", "0\n1\norders 3 x\n")) {
            write(LOG_STARTS, text);
            List<ReplicaFiles> replicas = new Checkpoints(dir).read();
            assertFalse(replicas.get(0).hasLogStartOffset(), text);
        }
    }

    private List<ReplicaFiles> answer() throws Exception {
        var call = sidecar.accept(SegmentsGrpc.getReportMethod());
        assertEquals("blue", call.header("coldlog-cluster-id"));
        List<ReplicaFiles> replicas = call.request().getReplicasList();
        call.reply(ReportResponse.getDefaultInstance()).end(Status.OK);
        return replicas;
    }

    private static ReplicaFiles replica(String epochs, long logStart) {
        return ReplicaFiles.newBuilder()
                .setPartition(Segments.toProto(PARTITION))
                .setLeaderEpochs(ByteString.copyFromUtf8(epochs))
                .setLogStartOffset(logStart)
                .build();
    }

    /** Replaces a file by renaming a new one over it, as Kafka does. */
    private Path write(String name, String text) throws IOException {
        return Files.move(Files.writeString(dir.resolve("draft"), text), dir.resolve(name), ATOMIC_MOVE);
    }
}
