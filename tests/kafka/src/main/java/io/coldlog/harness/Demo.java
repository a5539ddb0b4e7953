package io.coldlog.harness;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/**
 * The demo that scripts/demo runs. A real broker tiers a topic, and a consumer reads it back, first through the broker
 * and then through {@code coldlog replay}. The broker is destroyed, and a new one gets the topic back.
 */
public final class Demo {
    private static final String TOPIC = "events";
    private static final int RECORDS = 200_000;
    private static final int TAIL_RECORDS = 2_000;
    private static final int SEGMENT_BYTES = 16 << 20;
    private static final int BAR_WIDTH = 20;
    private static final long SHUTDOWN_WAIT_MS = 10_000;
    private static final double MIB = 1 << 20;

    private final SingleBrokerStack stack;
    private String lastRow = "";

    private Demo(SingleBrokerStack stack) {
        this.stack = stack;
    }

    /** Runs the demo, and removes its data afterwards. */
    public static void main(String[] args) throws Exception {
        Thread main = Thread.currentThread();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> stopMainThread(main)));
        try (SingleBrokerStack stack = new SingleBrokerStack("demo")) {
            new Demo(stack).run();
        }
        System.out.println("\nStopped everything, and removed its data.");
    }

    private void run() throws Exception {
        step("Starting Kafka %s and the coldlog sidecar, on a directory store", Project.kafkaVersion());
        stack.start(Project.kafkaVersion(), "directory", Broker.settingsWithMetadataManager("unix:" + stack.socket()));
        note("broker   %s", stack.broker().bootstrap());
        note("sidecar  unix:%s", stack.socket());
        note("logs     %s", stack.logs());

        step("Producing %,d records of 1 KiB to '%s', with tiering off", RECORDS, TOPIC);
        Topic topic = Topic.create(
                stack.broker(),
                TOPIC,
                Map.of("remote.storage.enable", "false", "segment.bytes", String.valueOf(SEGMENT_BYTES)));
        List<Entry> records = new ArrayList<>(Workload.produce(topic, RECORDS));
        long total = topic.localBytes();
        note("%.0f MiB on the broker's disk", total / MIB);

        step("Turning tiering on: the broker hands over each segment, then deletes its own copy");
        showSizes(topic, total);
        topic.set("remote.storage.enable", "true");
        topic.startOffload();
        Await.until("the topic to leave the broker's disk", () -> {
            boolean done = topic.isOffloaded();
            showSizes(topic, total);
            return done;
        });

        step("Replaying from offset 0 with a stock consumer");
        replay(topic, records, stack.broker().bootstrap());

        step("Producing %,d more records, which Kafka does not tier yet, while coldlog backup follows", TAIL_RECORDS);
        Topic.offloadExistingRecords(List.of(topic));
        Path log = stack.logs().resolve("backup.log");
        try (var backup = new Backup(stack.archive(), stack.broker().bootstrap(), stack.dir(), log)) {
            records.addAll(Workload.produce(topic, TAIL_RECORDS));
            backup.awaitCaughtUp();
        }
        note("%s", stack.archive().text("status").lines().findFirst().orElseThrow());

        step(
                "Killing the broker and its sidecar, and deleting its disk. The archive needs neither: coldlog ls %s",
                TOPIC);
        stack.destroyBroker();
        stack.archive().text("ls", TOPIC).lines().forEach(line -> note("%s", line));

        step("Replaying again from coldlog replay: the same consumer, with another bootstrap.servers");
        try (Endpoint endpoint = stack.startEndpoint()) {
            note("endpoint %s", endpoint.address());
            replay(topic, records, endpoint.address());
        }

        step("Starting an empty broker of a new cluster, and running coldlog restore-cluster");
        stack.startNewCluster(Project.kafkaVersion(), Broker.settingsWithMetadataManager("unix:" + stack.socket()));
        String bootstrap = stack.broker().bootstrap();
        String report = stack.archive().text("restore-cluster", "--brokers", bootstrap, "--yes");
        report.lines().forEach(line -> note("%s", line));

        step("Replaying from the new broker, at the same offsets");
        note("%.0f MiB on the broker's disk", topic.on(stack.broker()).localBytes() / MIB);
        replay(topic, records, bootstrap);
    }

    private static void replay(Topic topic, List<Entry> records, String bootstrap) {
        long start = System.nanoTime();
        Replay.assertFrom(topic, 0, records, Map.of("bootstrap.servers", bootstrap));
        note(
                "all %,d records came back from the archive as they were written, in %.1f s",
                records.size(), (System.nanoTime() - start) / 1e9);
    }

    /** Prints a row whenever either size has changed. */
    private void showSizes(Topic topic, long total) throws Exception {
        long local = topic.localBytes();
        Archive archive = stack.archive();
        long archived = archive.topics().contains(TOPIC)
                ? archive.segments(TOPIC).stream()
                        .mapToLong(Archive.Segment::size)
                        .sum()
                : 0;
        String row = "broker " + bar(local, total) + "    archive " + bar(archived, total);
        if (!row.equals(lastRow)) {
            note("%s", row);
            lastRow = row;
        }
    }

    private static String bar(long bytes, long total) {
        int filled = (int) Math.min(BAR_WIDTH, Math.round((double) BAR_WIDTH * bytes / total));
        return "[%s%s] %3.0f MiB".formatted("#".repeat(filled), ".".repeat(BAR_WIDTH - filled), bytes / MIB);
    }

    private static void step(String format, Object... args) {
        System.out.println("\n==> " + format.formatted(args));
    }

    private static void note(String format, Object... args) {
        System.out.println("    " + format.formatted(args));
    }

    /** On Ctrl-C, lets the main thread stop quietly and remove its temporary directory. */
    private static void stopMainThread(Thread main) {
        main.setUncaughtExceptionHandler((thread, interruption) -> {});
        main.interrupt();
        try {
            main.join(SHUTDOWN_WAIT_MS);
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
    }
}
