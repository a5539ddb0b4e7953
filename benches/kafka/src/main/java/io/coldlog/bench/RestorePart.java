package io.coldlog.bench;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Cluster;
import io.coldlog.harness.Cluster.MetadataManager;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;

/** Measures the time from {@code coldlog restore-cluster} until a new broker serves a tiered topic's first record. */
final class RestorePart {
    static final String SECONDS = "Restore of a tiered topic until it serves, seconds";
    private static final String WITH_TAKEOVER = "Restore of the first topic after a loss, seconds";

    private RestorePart() {}

    /** Restores a topic of a quarter of {@code bytes}, and one of ten times that size. */
    static void run(long bytes, Results results) throws Exception {
        Minio.empty();
        Store store = Store.of("s3", null);
        var first = new Backlog("first", 1, bytes / 4);
        var small = new Backlog("small", 1, bytes / 4);
        var large = new Backlog("large", 1, ReplayPart.SCALE * bytes / 4);
        try (Cluster lost = start("lost", store, store)) {
            Broker broker = lost.broker(1);
            for (Backlog backlog : List.of(first, small, large)) {
                backlog.produce(broker);
                Topic topic = new Topic(broker, backlog.name(), 0);
                topic.set("remote.storage.enable", "true");
                topic.offload();
            }
            lost.archive().run("backup", "--brokers", broker.bootstrap(), "--once");
        }
        Store far = store.via(Minio.HIGH_LATENCY);
        try (Cluster next = start("next", store, far)) {
            var archive = new Archive(far, Project.logs("bench-restore"));
            Timing.sync();
            results.add(WITH_TAKEOVER, ColdlogBackend.NAME, restore(archive, next.broker(1), first));
            results.add(SECONDS, ColdlogBackend.NAME, restore(archive, next.broker(1), small));
            results.add(SECONDS + ReplayPart.SCALED, ColdlogBackend.NAME, restore(archive, next.broker(1), large));
        }
    }

    private static Cluster start(String name, Store store, Store forSidecar) throws Exception {
        var cluster = new Cluster("bench-" + name, store, 1);
        cluster.add(MetadataManager.COLDLOG, forSidecar);
        cluster.start();
        return cluster;
    }

    private static double restore(Archive archive, Broker broker, Backlog backlog) throws Exception {
        long start = System.nanoTime();
        archive.run("restore-cluster", backlog.name(), "--brokers", broker.bootstrap(), "--yes");
        try (var consumer = Replay.consumer(new Topic(broker, backlog.name(), 0), 0, Map.of())) {
            Await.until("the first record of " + backlog.name(), () -> {
                var records = consumer.poll(Duration.ofMillis(20)).iterator();
                return records.hasNext()
                        && ByteBuffer.wrap(records.next().value())
                                .equals(backlog.values().value(0, 0));
            });
            return (System.nanoTime() - start) / 1e9;
        }
    }
}
