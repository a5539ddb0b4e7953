package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Cluster.Manager;
import io.coldlog.harness.Dirs;
import io.coldlog.harness.Project;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import java.io.IOException;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Collections;
import java.util.EnumMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;

/** {@code make chaos}. {@code COLDLOG_CHAOS_SECONDS} sets its length, and {@code COLDLOG_CHAOS_SEED} its faults. */
class Chaos {
    private final long seconds = Long.parseLong(System.getenv().getOrDefault("COLDLOG_CHAOS_SECONDS", "600"));
    private final long seed =
            Long.parseLong(System.getenv().getOrDefault("COLDLOG_CHAOS_SEED", "" + System.nanoTime()));
    private final Random random = new Random(seed);
    private final Store store = Store.of("s3", null);
    private final List<Choke> links = new ArrayList<>();
    private final List<Topic> partitions = new ArrayList<>();
    private final ExecutorService threads = Executors.newFixedThreadPool(3);
    private Cluster cluster;
    private volatile boolean goesOn = true;

    private enum Fault {
        KILL_LEADER,
        KILL_SIDECAR,
        CUT_ONE_OFF,
        CUT_ALL_OFF,
        CORRUPT_CACHE,
        FILL_CACHE
    }

    @Test
    @Timeout(value = 2, unit = TimeUnit.HOURS)
    void everyCommittedRecordIsReadOnceAndInOrder() throws Exception {
        System.out.println("seed " + seed);
        cluster = new Cluster("chaos", store, 3);
        for (int i = 0; i < 3; i++) {
            addBroker();
        }
        cluster.start();
        partitions.add(Topic.create(
                cluster.broker(1), "chaos", Map.of("min.insync.replicas", "2", "local.retention.bytes", "1"), 2, 3));
        partitions.add(partitions.get(0).expand(cluster.broker(2), 3, 1));
        partitions.add(partitions.get(1).expand(cluster.broker(3), 1, 2));
        Ledger ledger = new Ledger(partitions, Map.of("bootstrap.servers", cluster.bootstrap()));
        List<Future<Void>> jobs = List.of(
                threads.submit(() -> ledger.produce(0, () -> goesOn)),
                threads.submit(() -> ledger.produce(1, () -> goesOn)),
                threads.submit(() -> {
                    for (int i = 0; goesOn; i++) {
                        ledger.read(partitions.get(i % partitions.size()));
                    }
                    return null;
                }));

        Map<Fault, Integer> done = new EnumMap<>(Fault.class);
        List<Fault> deck = new ArrayList<>();
        for (long end = System.nanoTime() + SECONDS.toNanos(seconds);
                System.nanoTime() < end && jobs.stream().noneMatch(Future::isDone); ) {
            if (deck.isEmpty()) {
                deck.addAll(List.of(Fault.values()));
                Collections.shuffle(deck, random);
            }
            Fault fault = deck.remove(0);
            linger();
            inflict(fault, 1 + random.nextInt(3));
            done.merge(fault, 1, Integer::sum);
        }
        goesOn = false;
        for (Future<Void> job : jobs) {
            job.get(5, TimeUnit.MINUTES);
        }

        for (Topic partition : partitions) {
            partition.on(cluster.broker(partition.leader())).offload();
        }
        System.out.println("faults: " + done);
        System.out.println(ledger.assertWhole());
        System.out.println(cluster.archive().text("verify", "--deep"));
        assertANewReplicaCatchesUp(ledger);
    }

    private void addBroker() throws Exception {
        Choke link = new Choke(URI.create(Project.server("COLDLOG_TEST_S3_ENDPOINT")), Long.MAX_VALUE);
        links.add(link);
        cluster.add(Manager.COLDLOGS, store.via(link.endpoint()));
    }

    private void inflict(Fault fault, int number) throws Exception {
        Path cache = cluster.sidecar(number).dataDir().resolve("cache");
        switch (fault) {
            case KILL_LEADER -> {
                cluster.broker(partitions.get(number - 1).leader()).close();
                linger();
                cluster.start();
                // A second loss before this would be beyond what replication 3 promises.
                for (Topic partition : partitions) {
                    partition.awaitInSync(1, 2, 3);
                }
            }
            case KILL_SIDECAR -> {
                cluster.sidecar(number).kill();
                linger();
                cluster.startSidecar(number);
            }
            case CUT_ONE_OFF, CUT_ALL_OFF -> {
                (fault == Fault.CUT_ALL_OFF ? links : links.subList(number - 1, number))
                        .forEach(link -> link.setCut(true));
                linger();
                linger();
                links.forEach(link -> link.setCut(false));
            }
            case CORRUPT_CACHE -> {
                for (int each = 1; each <= 3; each++) {
                    for (Path file : Dirs.files(cluster.sidecar(each).dataDir().resolve("cache"))) {
                        damage(file);
                    }
                }
            }
            case FILL_CACHE -> {
                // Far over its limit, as after a change of settings. Reads keep it at its limit anyway.
                for (Path file : Dirs.files(cache)) {
                    try (var grown = FileChannel.open(file, StandardOpenOption.APPEND)) {
                        grown.write(ByteBuffer.allocate(4 << 20));
                    } catch (NoSuchFileException evicted) {
                        // The sidecar is running.
                    }
                }
                cluster.startSidecar(number);
            }
        }
    }

    private void damage(Path file) throws IOException {
        try (var channel = FileChannel.open(file, StandardOpenOption.WRITE)) {
            long at = ThreadLocalRandom.current().nextLong(channel.size() + 1);
            if (at % 4 == 0) {
                channel.truncate(at);
            } else {
                channel.write(ByteBuffer.wrap("rot".getBytes(UTF_8)), at);
            }
        } catch (NoSuchFileException evicted) {
            // The sidecar is running.
        }
    }

    private void linger() throws InterruptedException {
        Thread.sleep(1_000 + random.nextInt(7_000));
    }

    private void assertANewReplicaCatchesUp(Ledger ledger) throws Exception {
        addBroker();
        cluster.start();
        Topic partition = partitions.get(0);
        partition.reassign(1, 2, 3, 4);
        long downloaded = links.get(3).bytesFromStore();
        long archived = cluster.archive().segments("chaos").stream()
                        .mapToLong(Segment::size)
                        .sum()
                / partitions.size();
        System.out.printf("a new replica of about %d archived bytes downloaded %d%n", archived, downloaded);
        assertTrue(downloaded + partition.on(cluster.broker(4)).localBytes() < archived / 10);

        partition.reassign(4, 1, 2);
        ledger.assertWhole();
    }

    @AfterEach
    void stop() throws IOException {
        threads.shutdownNow();
        if (cluster != null) {
            cluster.close();
        }
        for (Choke link : links) {
            link.close();
        }
    }
}
