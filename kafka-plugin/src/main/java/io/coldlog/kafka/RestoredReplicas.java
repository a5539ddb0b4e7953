package io.coldlog.kafka;

import static io.coldlog.kafka.BrokerInternals.call;
import static java.nio.file.StandardOpenOption.CREATE_NEW;
import static java.nio.file.StandardOpenOption.WRITE;

import io.coldlog.internal.v1.ReadRestoredLogRequest;
import io.coldlog.internal.v1.ReadRestoredLogResponse;
import io.coldlog.internal.v1.RestoredPartition;
import io.coldlog.internal.v1.SegmentsGrpc;
import io.grpc.StatusException;
import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.time.Duration;
import java.util.Comparator;
import java.util.List;
import java.util.Objects;
import java.util.UUID;
import java.util.function.LongConsumer;
import java.util.regex.Pattern;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.utils.Utils;

/**
 * Writes the directories of restored replicas, which the broker adopts when their topic is created.
 *
 * <p>A directory gets its name only when it is complete. It has no topic id until the broker adopts it.
 */
final class RestoredReplicas {
    /** The file that holds the id of the restore that wrote a directory. Kafka ignores it. */
    private static final String MARKER = "coldlog-restore";

    private static final Pattern TOPIC = Pattern.compile("[\\w.-]{1,249}");
    private static final Pattern FILE_NAME = Pattern.compile("\\d{20}\\.log|leader-epoch-checkpoint");
    private static final Duration DOWNLOAD_TIMEOUT = Duration.ofDays(1);

    private final Connection connection;
    private final List<Path> logDirs;

    RestoredReplicas(Connection connection, List<Path> logDirs) {
        this.connection = connection;
        this.logDirs = logDirs;
    }

    /** Writes a partition's directory, unless this restore has written it already, and returns its path. */
    Path write(String restoreId, RestoredPartition partition, LongConsumer onBytes)
            throws IOException, StatusException, ReflectiveOperationException {
        if (!TOPIC.matcher(partition.getTopic()).matches()) {
            throw new IOException("the sidecar sent an invalid topic name");
        }
        var id = new TopicPartition(partition.getTopic(), partition.getPartition());
        Path dir = null;
        for (Path logDir : logDirs) {
            Path existing = logDir.resolve(id.toString());
            if (Files.exists(existing.resolve(MARKER))
                    && Files.readString(existing.resolve(MARKER)).equals(restoreId)) {
                dir = existing;
            } else if (Files.exists(existing) && !deleteIfNotAdopted(existing)) {
                throw new IOException(existing + " exists; delete the topic or, if there is none, that directory");
            }
        }
        if (dir == null) {
            dir = download(restoreId, partition, id, onBytes);
        }
        // Kafka would otherwise create the replica in a log dir of its own choice.
        if (logDirs.size() > 1) {
            Object logManager = call(BrokerInternals.replicaManager().orElseThrow(), "logManager");
            logManager
                    .getClass()
                    .getMethod("maybeUpdatePreferredLogDir", TopicPartition.class, String.class)
                    .invoke(logManager, id, dir.getParent().toAbsolutePath().toString());
        }
        return dir;
    }

    /** Deletes a directory that a restore wrote and the broker never used. Returns false for any other directory. */
    static boolean deleteIfNotAdopted(Path dir) throws IOException {
        // The broker writes index files at once, and the topic id a little later.
        try (var files = Files.list(dir)) {
            if (!Files.exists(dir.resolve(MARKER))
                    || !files.map(file -> file.getFileName().toString())
                            .allMatch(name -> name.equals(MARKER)
                                    || FILE_NAME.matcher(name).matches())) {
                return false;
            }
        }
        Path doomed = temporaryName(dir.getParent());
        Files.move(dir, doomed, StandardCopyOption.ATOMIC_MOVE);
        Utils.delete(doomed.toFile());
        return true;
    }

    /** Returns a name that the broker deletes when it starts, so that a crash leaves nothing behind. */
    private static Path temporaryName(Path logDir) {
        return logDir.resolve(
                "coldlog-restore-0." + UUID.randomUUID().toString().replace("-", "") + "-delete");
    }

    private Path download(String restoreId, RestoredPartition partition, TopicPartition id, LongConsumer onBytes)
            throws IOException, StatusException {
        Path staged = stage();
        var request = ReadRestoredLogRequest.newBuilder()
                .setRestoreId(restoreId)
                .setPartition(partition)
                .build();
        try (var call =
                connection.startWithRequest(SegmentsGrpc.getReadRestoredLogMethod(), DOWNLOAD_TIMEOUT, request)) {
            ReadRestoredLogResponse chunk = call.receive();
            while (chunk != null) {
                String name = chunk.getFileName();
                if (!FILE_NAME.matcher(name).matches()) {
                    throw new IOException("the sidecar sent an invalid file name");
                }
                try (var file = FileChannel.open(staged.resolve(name), CREATE_NEW, WRITE)) {
                    for (; chunk != null && chunk.getFileName().equals(name); chunk = call.receive()) {
                        Utils.writeFully(file, chunk.getData().asReadOnlyByteBuffer());
                        onBytes.accept(chunk.getData().size());
                    }
                    file.force(true);
                }
            }
            try (var marker = FileChannel.open(staged.resolve(MARKER), CREATE_NEW, WRITE)) {
                Utils.writeFully(marker, ByteBuffer.wrap(restoreId.getBytes(StandardCharsets.UTF_8)));
                marker.force(true);
            }
            Utils.flushDir(staged);
            Path dir = Files.move(staged, staged.resolveSibling(id.toString()), StandardCopyOption.ATOMIC_MOVE);
            Utils.flushDir(dir.getParent());
            return dir;
        } finally {
            Utils.delete(staged.toFile());
        }
    }

    /** Creates a temporary directory in the log dir that has the fewest entries, as Kafka would choose. */
    private synchronized Path stage() throws IOException {
        Path logDir = logDirs.stream()
                .filter(Files::isWritable)
                .min(Comparator.comparingInt(
                        dir -> Objects.requireNonNullElse(dir.toFile().listFiles(), new File[0]).length))
                .orElseThrow(() -> new IOException("none of the log dirs " + logDirs + " can be written"));
        return Files.createDirectory(temporaryName(logDir));
    }
}
