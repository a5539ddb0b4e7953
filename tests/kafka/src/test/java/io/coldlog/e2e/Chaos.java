package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Archive.Segment;
import io.coldlog.harness.Backup;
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
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/**
 * Injects random faults into a three-broker cluster, and checks that every committed record is read once and in order.
 * A backup runs throughout. The cluster is then destroyed and restored, and the records are checked again.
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
    private Archive backupArchive;
    private Backup backup;
    private volatile boolean isRunning = true;

    @TempDir
    Path dir;

    private enum Fault {
        KILL_LEADER,
        KILL_SIDECAR,
        KILL_BACKUP,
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
        backupArchive = new Archive(store.via(addProxy().endpoint()), dir);
        startBackup();
        Map<String, String> settings = new ConcurrentHashMap<>(Map.of("bootstrap.servers", cluster.bootstrap()));
        TransactionalWorkload workload = new TransactionalWorkload(partitions, settings);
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

        System.out.println("faults: " + injected);
        System.out.println(workload.assertAllRecords());
        assertANewReplicaCatchesUp(workload);

        // These transactions are in the backup alone.
        partitions.get(0).set("local.retention.ms", "-2");
        AtomicInteger remaining = new AtomicInteger(20);
        workload.produce(2, () -> remaining.getAndDecrement() > 0);
        backup.awaitCaughtUp();
        System.out.println(cluster.archive().text("verify", "--deep"));
        backup.kill();
        cluster.close();

        cluster = new Cluster("chaos-restored", store, 3);
        for (int i = 0; i < 3; i++) {
            cluster.add(MetadataManager.COLDLOG, store);
        }
        cluster.start();
        System.out.println(cluster.archive().text("restore-cluster", "--brokers", cluster.bootstrap(), "--yes"));
        settings.put("bootstrap.servers", cluster.bootstrap());
        System.out.println("after the restore: " + workload.assertAllRecords());
    }

    private FaultProxy addProxy() throws Exception {
        proxies.add(new FaultProxy(URI.create(Project.requireEnv("COLDLOG_TEST_S3_ENDPOINT")), Long.MAX_VALUE));
        return proxies.get(proxies.size() - 1);
    }

    private void addBroker() throws Exception {
        cluster.add(MetadataManager.COLDLOG, store.via(addProxy().endpoint()));
    }

    private void startBackup() throws IOException {
        Path log = Project.logs("chaos").resolve("backup.log");
        backup = new Backup(backupArchive, cluster.bootstrap(), dir, log, "--name=backup", "--fold-interval=20s");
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
            case KILL_BACKUP -> {
                backup.kill();
                sleepRandomly();
                startBackup();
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
        for (Topic partition : partitions) {
            partition.on(cluster.broker(partition.leader())).offload();
        }
        addBroker();
        cluster.start();
        Topic partition = partitions.get(0);
        partition.reassign(1, 2, 3, 4);
        long downloaded = proxies.get(proxies.size() - 1).bytesFromStore();
        long archived = cluster.archive().segments("chaos").stream()
                        .filter(segment -> segment.origin().equals("plugin"))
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
        if (backup != null) {
            backup.kill();
        }
        if (cluster != null) {
            cluster.close();
        }
        for (FaultProxy proxy : proxies) {
            proxy.close();
        }
    }
}
