package io.coldlog.e2e;

import static java.util.Comparator.comparing;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.COPY_SEGMENT_FINISHED;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.DELETE_SEGMENT_FINISHED;
import static org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState.DELETE_SEGMENT_STARTED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Store;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.LongStream;
import org.apache.kafka.server.log.remote.metadata.storage.KafkaMetadataCache;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadataUpdate;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/**
 * Gives coldlog's metadata manager and Kafka's the same random partition histories, and checks that they return the
 * same results. It also checks each of the differences that the documentation lists.
 */
@Tag("long")
class MetadataManagerComparisonTest {
    private static final int HISTORIES = 25;
    private static final int STEPS = 20;

    private final List<RemoteLogSegmentId> finished = new ArrayList<>();
    private final Map<String, Integer> outcomeCounts = new TreeMap<>();
    private KafkaMetadataCache kafka;
    private PartitionHistory history;
    private PackagedPlugins leader;

    @Test
    void theAnswersAgreeThroughCopiesFailuresDeletesAndUncleanElections(@TempDir Path dir) throws Exception {
        Archive archive = new Archive(Store.of(SharedStack.STORE_KIND, dir), dir);
        try (var one = new PackagedPlugins(archive, dir.resolve("1"));
                var other = new PackagedPlugins(archive, dir.resolve("2"))) {
            for (int seed = 0; seed < HISTORIES; seed++) {
                try {
                    run(new Random(seed), one, other);
                } catch (AssertionError e) {
                    throw new AssertionError("history " + seed, e);
                }
            }
        }
        System.out.println(outcomeCounts);
        assertTrue(
                outcomeCounts
                        .keySet()
                        .containsAll(Set.of(
                                "same segment", "later segment", "same highest", "lower highest", "replaced segment")),
                outcomeCounts::toString);
    }

    private void run(Random random, PackagedPlugins one, PackagedPlugins other) throws Exception {
        kafka = new KafkaMetadataCache();
        history = new PartitionHistory(random);
        lead(one);
        for (int step = 0; step < STEPS; step++) {
            history.append();
            switch (random.nextInt(8)) {
                case 0, 1 -> {
                    history.elect(random.nextBoolean());
                    lead(leader == one ? other : one);
                }
                case 2 -> expireOldest();
                default -> copy(random.nextInt(8));
            }
            compareListings();
            for (long offset = history.start + random.nextInt(3);
                    offset < tieredUntil();
                    offset += 1 + random.nextInt(8)) {
                compareLookups(history.epochAt(offset), offset);
            }
        }
        assertEquals(
                Optional.empty(),
                leader.metadata.remoteLogSegmentMetadata(history.partition, history.epoch(), history.end() + 99));
    }

    private void lead(PackagedPlugins broker) {
        leader = broker;
        leader.metadata.onPartitionLeadershipChanges(Set.of(history.partition), Set.of());
        assertTrue(leader.metadata.isReady(history.partition));
    }

    /** Returns the offset up to which the log is tiered, computed as a leader would. */
    private long tieredUntil() {
        long until = history.end();
        while (until > history.start
                && kafka.highest(history.epochAt(until - 1)).orElse(-1L) < until - 1) {
            until--;
        }
        return until;
    }

    private void copy(int fault) throws Exception {
        for (Optional<RemoteLogSegmentMetadata> next;
                (next = history.segmentWith(tieredUntil())).isPresent();
                fault = -1) {
            RemoteLogSegmentMetadata segment = next.get();
            kafka.add(segment);
            leader.metadata.addRemoteLogSegmentMetadata(segment).get();
            if (fault == 0) {
                compareListings();
                delete(segment);
                continue;
            }
            leader.copy(segment, history.bytes(segment.startOffset(), segment.endOffset() + 1));
            // Fault 1 is a lost reply, after which Kafka copies the segment again under another id.
            if (fault != 1) {
                update(segment, COPY_SEGMENT_FINISHED);
                finished.add(segment.remoteLogSegmentId());
            }
        }
    }

    /** Moves the log start past the oldest segment, and deletes all that end before it. */
    private void expireOldest() throws Exception {
        List<RemoteLogSegmentMetadata> all = sorted(kafka.list());
        all.stream()
                .filter(history::holds)
                .findFirst()
                .ifPresent(oldest -> history.start = Math.max(history.start, oldest.endOffset() + 1));
        // Delete unfinished copies first, or one would count as finished once its duplicate was gone.
        all.sort(comparing(RemoteLogSegmentMetadata::state));
        for (RemoteLogSegmentMetadata segment : all) {
            if (segment.endOffset() < history.start) {
                delete(segment);
            }
        }
    }

    private void delete(RemoteLogSegmentMetadata segment) throws Exception {
        update(segment, DELETE_SEGMENT_STARTED);
        assertEquals(describeAll(kafka.list()), describeAll(leader.metadata.listRemoteLogSegments(history.partition)));
        leader.storage.deleteLogSegmentData(segment);
        update(segment, DELETE_SEGMENT_FINISHED);
    }

    private void update(RemoteLogSegmentMetadata segment, RemoteLogSegmentState state) throws Exception {
        var update = new RemoteLogSegmentMetadataUpdate(segment.remoteLogSegmentId(), 0, Optional.empty(), state, 1);
        kafka.update(update);
        leader.metadata.updateRemoteLogSegmentMetadata(update).get();
    }

    private void compareListings() throws Exception {
        assertEquals(describeAll(kafka.list()), describeAll(leader.metadata.listRemoteLogSegments(history.partition)));
        for (int epoch = 0; epoch <= history.epoch(); epoch++) {
            List<RemoteLogSegmentMetadata> ours = new ArrayList<>();
            leader.metadata.listRemoteLogSegments(history.partition, epoch).forEachRemaining(ours::add);
            assertEquals(describeAll(withEpoch(epoch).iterator()), describeAll(ours.iterator()));
            assertTrue(describeAll(ours.iterator()).containsAll(describeAll(kafka.list(epoch))));
            count(ours.size() == describeAll(kafka.list(epoch)).size() ? "same listing" : "longer listing");
            assertEquals(sorted(ours.iterator()), ours);

            Optional<Long> highest = leader.metadata.highestOffsetForEpoch(history.partition, epoch);
            if (highest.equals(kafka.highest(epoch))) {
                count("same highest");
            } else {
                assertTrue(highest.orElse(-1L) < kafka.highest(epoch).orElseThrow()
                        && kafka.highest(epoch).get() < history.start);
                count("lower highest");
            }
        }
    }

    private void compareLookups(int epoch, long offset) throws Exception {
        List<RemoteLogSegmentMetadata> stored = withEpoch(epoch).stream()
                .filter(segment -> segment.state() == COPY_SEGMENT_FINISHED)
                .sorted(comparing(segment -> -finished.indexOf(segment.remoteLogSegmentId())))
                .toList();
        Optional<RemoteLogSegmentMetadata> theirs = kafka.find(epoch, offset);
        Optional<RemoteLogSegmentMetadata> ours =
                leader.metadata.remoteLogSegmentMetadata(history.partition, epoch, offset);
        assertEquals(describe(storedLast(stored, epoch, offset).orElseThrow()), describe(ours.orElseThrow()));
        count(
                theirs.isEmpty()
                        ? "only coldlog finds it"
                        : describe(theirs.get()).equals(describe(ours.get())) ? "same segment" : "later segment");
        if (theirs.isPresent() && !history.holds(theirs.get())) {
            count("replaced segment");
            if (history.holds(ours.get())) {
                count("only Kafka reads a replaced segment");
            }
        } else if (theirs.isPresent() && !history.holds(ours.get())) {
            count("only coldlog reads a replaced segment");
        }

        Optional<String> next = LongStream.rangeClosed(
                        offset, kafka.highest(epoch).orElseThrow())
                .mapToObj(at -> storedLast(stored, epoch, at).orElseThrow())
                .filter(segment -> !segment.isTxnIdxEmpty())
                .findFirst()
                .map(MetadataManagerComparisonTest::describe);
        assertEquals(
                next,
                leader.metadata
                        .nextSegmentWithTxnIndex(history.partition, epoch, offset)
                        .map(MetadataManagerComparisonTest::describe));
        if (!next.equals(kafka.findWithAborts(epoch, offset).map(MetadataManagerComparisonTest::describe))) {
            assertTrue(
                    LongStream.rangeClosed(offset, kafka.highest(epoch).get())
                            .anyMatch(at -> stored.stream()
                                            .filter(segment -> has(segment, epoch, at))
                                            .count()
                                    > 1),
                    "they differ with no overlap");
            count("aborts from an overlapping segment");
        }
    }

    private List<RemoteLogSegmentMetadata> withEpoch(int epoch) throws Exception {
        return sorted(kafka.list()).stream()
                .filter(segment -> segment.segmentLeaderEpochs().containsKey(epoch))
                .toList();
    }

    private static Optional<RemoteLogSegmentMetadata> storedLast(
            List<RemoteLogSegmentMetadata> newestFirst, int epoch, long offset) {
        return newestFirst.stream()
                .filter(segment -> has(segment, epoch, offset))
                .findFirst();
    }

    private static boolean has(RemoteLogSegmentMetadata segment, int epoch, long offset) {
        Map.Entry<Integer, Long> next = segment.segmentLeaderEpochs().higherEntry(epoch);
        return segment.segmentLeaderEpochs().get(epoch) <= offset
                && offset <= (next == null ? segment.endOffset() : next.getValue() - 1);
    }

    private void count(String outcome) {
        outcomeCounts.merge(outcome, 1, Integer::sum);
    }

    private static List<RemoteLogSegmentMetadata> sorted(Iterator<RemoteLogSegmentMetadata> segments) {
        List<RemoteLogSegmentMetadata> all = new ArrayList<>();
        segments.forEachRemaining(all::add);
        all.sort(comparing(RemoteLogSegmentMetadata::startOffset));
        return all;
    }

    private static List<String> describeAll(Iterator<RemoteLogSegmentMetadata> segments) {
        return sorted(segments).stream()
                .map(MetadataManagerComparisonTest::describe)
                .sorted()
                .toList();
    }

    /** Describes every field of a segment except the broker id and the event time. */
    private static String describe(RemoteLogSegmentMetadata segment) {
        return List.of(
                        segment.startOffset(),
                        segment.endOffset(),
                        segment.segmentLeaderEpochs(),
                        segment.state(),
                        segment.segmentSizeInBytes(),
                        segment.maxTimestampMs(),
                        segment.isTxnIdxEmpty(),
                        segment.remoteLogSegmentId())
                .toString();
    }
}
