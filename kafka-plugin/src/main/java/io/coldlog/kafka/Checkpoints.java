package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.util.stream.Collectors.toList;
import static java.util.stream.Collectors.toSet;

import com.google.protobuf.ByteString;
import io.coldlog.internal.v1.ReplicaFiles;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.attribute.BasicFileAttributes;
import java.nio.file.attribute.FileTime;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.Uuid;

/**
 * Reads the log start offsets and leader epochs that the broker has checkpointed in one log directory.
 *
 * <p>The files are keyed by topic name, and a topic can be deleted and recreated at any time. A partition is therefore
 * reported only if its topic id is the same before and after the read.
 */
final class Checkpoints {
    private static final String LOG_STARTS = "log-start-offset-checkpoint";
    private static final String LEADER_EPOCHS = "leader-epoch-checkpoint";
    private static final String PARTITION_METADATA = "partition.metadata";
    /** Matches a partition's directory, unless it ends in {@code -delete}, {@code -future} or {@code -stray}. */
    private static final Pattern PARTITION_DIR = Pattern.compile("([\\w.-]+)-(\\d{1,9})");

    private static final Set<String> INTERNAL_TOPICS = Set.of(
            "__cluster_metadata",
            "__consumer_offsets",
            "__remote_log_metadata",
            "__share_group_state",
            "__transaction_state");

    /** Identifies one version of a file. Kafka replaces a checkpoint by renaming a new file over it. */
    private static final class FileVersion {
        final Object fileKey;
        final FileTime modified;
        final long size;

        FileVersion(Object fileKey, FileTime modified, long size) {
            this.fileKey = fileKey;
            this.modified = modified;
            this.size = size;
        }

        @Override
        public boolean equals(Object other) {
            if (!(other instanceof FileVersion)) {
                return false;
            }
            FileVersion that = (FileVersion) other;
            return Objects.equals(fileKey, that.fileKey)
                    && Objects.equals(modified, that.modified)
                    && size == that.size;
        }

        @Override
        public int hashCode() {
            return Objects.hash(fileKey, modified, size);
        }
    }

    private final Path logDir;
    /** The version that each file had just before the last read. */
    private final Map<Path, Optional<FileVersion>> versions = new HashMap<>();

    private Set<TopicPartition> partitions = Set.of();

    Checkpoints(Path logDir) {
        this.logDir = logDir;
    }

    /** Returns true if a checkpoint or the set of partitions has changed since the last {@link #read}. */
    boolean hasChanged() throws IOException {
        return !partitions.equals(listPartitions())
                || versions.entrySet().stream()
                        .anyMatch(file -> !file.getValue().equals(version(file.getKey())));
    }

    /** Reads every partition that has a topic id. */
    List<ReplicaFiles> read() throws IOException {
        versions.clear();
        Optional<FileVersion> logStartsVersion = recordVersion(logDir.resolve(LOG_STARTS));
        partitions = listPartitions();
        Map<TopicPartition, Uuid> topicIds = new HashMap<>();
        for (TopicPartition partition : partitions) {
            // Kafka writes the topic id shortly after it creates the directory, so it may be missing.
            recordVersion(dir(partition).resolve(PARTITION_METADATA));
            readTopicId(partition).ifPresent(id -> topicIds.put(partition, id));
        }

        Map<TopicPartition, Long> logStarts = readLogStarts();
        List<ReplicaFiles> replicas = new ArrayList<>();
        for (TopicPartition partition : topicIds.keySet()) {
            Uuid topicId = topicIds.get(partition);
            var replica =
                    ReplicaFiles.newBuilder().setPartition(Segments.toProto(new TopicIdPartition(topicId, partition)));
            Path epochsFile = dir(partition).resolve(LEADER_EPOCHS);
            recordVersion(epochsFile);
            replica.setLeaderEpochs(ByteString.copyFrom(readOrEmpty(epochsFile), ISO_8859_1));
            // A follower's log can start later than its leader's, after a truncation or its own retention.
            if (logStarts.containsKey(partition)
                    && isNewerThanReplica(logStartsVersion, partition)
                    && BrokerStatus.isLeader(partition)) {
                replica.setLogStartOffset(logStarts.get(partition));
            }
            if (readTopicId(partition).equals(Optional.of(topicId))) {
                replicas.add(replica.build());
            }
        }
        return replicas;
    }

    private Set<TopicPartition> listPartitions() throws IOException {
        try (Stream<Path> entries = Files.list(logDir)) {
            return entries.map(
                            entry -> PARTITION_DIR.matcher(entry.getFileName().toString()))
                    .filter(name -> name.matches() && !INTERNAL_TOPICS.contains(name.group(1)))
                    .map(name -> new TopicPartition(name.group(1), Integer.parseInt(name.group(2))))
                    .filter(partition -> Files.isDirectory(dir(partition)))
                    .collect(toSet());
        }
    }

    /**
     * Returns true if the checkpoint was written after the replica was created. After a restart, an older checkpoint
     * may still list a deleted topic of the same name.
     */
    private boolean isNewerThanReplica(Optional<FileVersion> checkpoint, TopicPartition partition) {
        Optional<FileVersion> replica = version(dir(partition).resolve(PARTITION_METADATA));
        return checkpoint.isPresent()
                && replica.isPresent()
                && checkpoint.get().modified.compareTo(replica.get().modified) > 0;
    }

    /** Returns no offsets unless the file has a known version and as many entries as its header declares. */
    private Map<TopicPartition, Long> readLogStarts() throws IOException {
        List<String> lines = readOrEmpty(logDir.resolve(LOG_STARTS)).lines().collect(toList());
        Map<TopicPartition, Long> logStarts = new HashMap<>();
        try {
            if (!lines.get(0).equals("0") || Integer.parseInt(lines.get(1)) != lines.size() - 2) {
                return Map.of();
            }
            for (String line : lines.subList(2, lines.size())) {
                String[] fields = line.split(" ");
                logStarts.put(new TopicPartition(fields[0], Integer.parseInt(fields[1])), Long.valueOf(fields[2]));
            }
        } catch (IndexOutOfBoundsException | NumberFormatException damaged) {
            return Map.of();
        }
        return logStarts;
    }

    private Optional<Uuid> readTopicId(TopicPartition partition) throws IOException {
        return readOrEmpty(dir(partition).resolve(PARTITION_METADATA))
                .lines()
                .filter(line -> line.matches("topic_id: [\\w-]{22}"))
                .map(line -> Uuid.fromString(line.substring(line.indexOf(' ') + 1)))
                .findFirst();
    }

    private Path dir(TopicPartition partition) {
        return logDir.resolve(partition.topic() + "-" + partition.partition());
    }

    private Optional<FileVersion> recordVersion(Path file) {
        Optional<FileVersion> version = version(file);
        versions.put(file, version);
        return version;
    }

    private static Optional<FileVersion> version(Path file) {
        try {
            var attributes = Files.readAttributes(file, BasicFileAttributes.class);
            return Optional.of(new FileVersion(attributes.fileKey(), attributes.lastModifiedTime(), attributes.size()));
        } catch (IOException e) {
            return Optional.empty();
        }
    }

    private static String readOrEmpty(Path file) throws IOException {
        try {
            return Files.readString(file, ISO_8859_1);
        } catch (NoSuchFileException e) {
            return "";
        }
    }
}
