package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Cluster.MetadataManager;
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

/**
 * Injects random faults into a three-broker cluster, and checks that every committed record is read once and in order.
 *
 * <p>{@code make chaos} runs it. {@code COLDLOG_CHAOS_SECONDS} sets its duration, and {@code COLDLOG_CHAOS_SEED}
 * seeds its choice of faults.
 */
class Chaos {
    private final long seconds = Long.parseLong(System.getenv().getOrDefault("COLDLOG_CHAOS_SECONDS", "600"));
    private final long seed =
            Long.parseLong(System.getenv().getOrDefault("COLDLOG_CHAOS_SEED", "" + System.nanoTime()));
    private final Random random = new Random(seed);
    private final Store store = Store.of("s3", null);
    private final List<FaultProxy> proxies = new ArrayList<>();
    private final List<Topic> partitions = new ArrayList<>();
    private final ExecutorService threads = Executors.newFixedThreadPool(3);
    private Cluster cluster;
    private volatile boolean isRunning = true;

    private enum Fault {
        KILL_LEADER,
        KILL_SIDECAR,
        DISCONNECT_ONE_FROM_STORE,
        DISCONNECT_ALL_FROM_STORE,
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
        TransactionalWorkload workload =
                new TransactionalWorkload(partitions, Map.of("bootstrap.servers", cluster.bootstrap()));
        List<Future<Void>> jobs = List.of(
                threads.submit(() -> workload.produce(0, () -> isRunning)),
                threads.submit(() -> workload.produce(1, () -> isRunning)),
                threads.submit(() -> {
                    for (int i = 0; isRunning; i++) {
                        workload.read(partitions.get(i % partitions.size()));
                    }
                    return null;
                }));

        Map<Fault, Integer> injected = new EnumMap<>(Fault.class);
        List<Fault> remainingFaults = new ArrayList<>();
        for (long end = System.nanoTime() + SECONDS.toNanos(seconds);
                System.nanoTime() < end && jobs.stream().noneMatch(Future::isDone); ) {
            if (remainingFaults.isEmpty()) {
                remainingFaults.addAll(List.of(Fault.values()));
                Collections.shuffle(remainingFaults, random);
            }
            Fault fault = remainingFaults.remove(0);
            sleepRandomly();
            inject(fault, 1 + random.nextInt(3));
            injected.merge(fault, 1, Integer::sum);
        }
        isRunning = false;
        for (Future<Void> job : jobs) {
            job.get(5, TimeUnit.MINUTES);
        }

        for (Topic partition : partitions) {
            partition.on(cluster.broker(partition.leader())).offload();
        }
        System.out.println("faults: " + injected);
        System.out.println(workload.assertAllRecords());
        System.out.println(cluster.archive().text("verify", "--deep"));
        assertANewReplicaCatchesUp(workload);
    }

    private void addBroker() throws Exception {
        FaultProxy proxy = new FaultProxy(URI.create(Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT")), Long.MAX_VALUE);
        proxies.add(proxy);
        cluster.add(MetadataManager.COLDLOG, store.via(proxy.endpoint()));
    }

    private void inject(Fault fault, int number) throws Exception {
        Path cache = cluster.sidecar(number).dataDir().resolve("cache");
        switch (fault) {
            case KILL_LEADER -> {
                cluster.broker(partitions.get(number - 1).leader()).close();
                sleepRandomly();
                cluster.start();
                // Wait for recovery, since a second failure before it would exceed what three replicas guarantee.
                for (Topic partition : partitions) {
                    partition.awaitInSync(1, 2, 3);
                }
            }
            case KILL_SIDECAR -> {
                cluster.sidecar(number).kill();
                sleepRandomly();
                cluster.startSidecar(number);
            }
            case DISCONNECT_ONE_FROM_STORE, DISCONNECT_ALL_FROM_STORE -> {
                (fault == Fault.DISCONNECT_ALL_FROM_STORE ? proxies : proxies.subList(number - 1, number))
                        .forEach(proxy -> proxy.setDisconnected(true));
                sleepRandomly();
                sleepRandomly();
                proxies.forEach(proxy -> proxy.setDisconnected(false));
            }
            case CORRUPT_CACHE -> {
                for (int each = 1; each <= 3; each++) {
                    for (Path file : Dirs.files(cluster.sidecar(each).dataDir().resolve("cache"))) {
                        damage(file);
                    }
                }
            }
            case FILL_CACHE -> {
                // Grow the cache far beyond its limit, as after a change of settings. Reads alone only fill it to the
                // limit.
                for (Path file : Dirs.files(cache)) {
                    try (var grown = FileChannel.open(file, StandardOpenOption.APPEND)) {
                        grown.write(ByteBuffer.allocate(4 << 20));
                    } catch (NoSuchFileException evicted) {
                        // The running sidecar has evicted the file.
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
            // The running sidecar has evicted the file.
        }
    }

    private void sleepRandomly() throws InterruptedException {
        Thread.sleep(1_000 + random.nextInt(7_000));
    }

    private void assertANewReplicaCatchesUp(TransactionalWorkload workload) throws Exception {
        addBroker();
        cluster.start();
        Topic partition = partitions.get(0);
        partition.reassign(1, 2, 3, 4);
        long downloaded = proxies.get(3).bytesFromStore();
        long archived = cluster.archive().segments("chaos").stream()
                        .mapToLong(Segment::size)
                        .sum()
                / partitions.size();
        System.out.printf("a new replica of about %d archived bytes downloaded %d%n", archived, downloaded);
        assertTrue(downloaded + partition.on(cluster.broker(4)).localBytes() < archived / 10);

        partition.reassign(4, 1, 2);
        workload.assertAllRecords();
    }

    @AfterEach
    void stop() throws IOException {
        threads.shutdownNow();
        if (cluster != null) {
            cluster.close();
        }
        for (FaultProxy proxy : proxies) {
            proxy.close();
        }
    }
}
