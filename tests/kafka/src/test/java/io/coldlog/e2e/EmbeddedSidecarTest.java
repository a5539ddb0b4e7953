package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Await;
import io.coldlog.harness.Broker;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Store;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests a broker that has only a folder with the plugin and the sidecar, and runs that sidecar itself. */
class EmbeddedSidecarTest {
    @TempDir
    Path dir;

    private Path program;
    private Broker broker;

    @BeforeEach
    void installPlugin() throws IOException {
        Path folder = Files.createDirectory(dir.resolve("plugin"));
        Files.copy(Project.pluginJar(), folder.resolve("coldlog-kafka-plugin.jar"));
        program = Files.copy(Project.binary(), folder.resolve("coldlog"), StandardCopyOption.COPY_ATTRIBUTES);
    }

    @AfterEach
    void killBroker() {
        broker.close();
    }

    @Test
    void bothManagersShareASidecarThatIsRestartedAndEndsWithTheBroker() throws Exception {
        Archive archive = new Archive(Store.of("directory", dir), dir);
        newBroker(
                "both-managers",
                Map.of(
                        "rsm.config.config.file",
                        dir.resolve("coldlog.toml").toString(),
                        "remote.log.metadata.manager.class.name",
                        "io.coldlog.kafka.ColdlogMetadataManager",
                        "remote.log.metadata.manager.class.path",
                        program.getParent() + "/*"));
        broker.start();
        Topic history = Topic.create(broker, "history", Map.of());
        List<Entry> old = Workload.produce(history, 4_000);
        history.offload();

        Topic events = Topic.create(broker, "events", Map.of());
        List<Entry> records = new ArrayList<>();
        try (var replays = new BackgroundReplays(history, old)) {
            for (int kills = 0; kills < 2; kills++) {
                replays.awaitAnother();
                records.addAll(Workload.produce(events, 3_000));
                int mark = broker.logMark();
                sidecar().destroyForcibly();
                broker.awaitLog(mark, "ERROR Tiering is stopped until the coldlog sidecar restarts");
                broker.awaitLog(mark, "INFO Serving ");
            }
            events.offload();
            replays.awaitAnother();
        }
        Replay.assertAllRecords(events, records);
        broker.awaitLog(0, "Reading blocks from the sidecar's shared memory");
        archive.assertCat(records, "events");

        ProcessHandle sidecar = sidecar();
        broker.close();
        Await.until("the sidecar to exit after its broker", () -> hasExited(sidecar));
    }

    @Test
    void aMissingArchiveStopsOnlyTieringAndIsNotCreated() throws Exception {
        Path store = Files.createDirectory(dir.resolve("store"));
        newBroker("missing-archive", Map.of("rsm.config.store", store.toString()));
        broker.start();
        broker.awaitLog(0, "ERROR cannot use the archive");
        Topic topic = Topic.create(broker, "events", Map.of());
        List<Entry> records = Workload.produce(topic, 3_000);
        Replay.assertAllRecords(topic, records);
        broker.awaitLog(0, "cannot copy segment");
        assertFalse(Files.exists(store.resolve("archive")));

        Archive archive = new Archive(Store.of("directory", dir), dir);
        topic.offload();
        archive.assertCat(records, "events");

        ProcessHandle sidecar = sidecar();
        broker.stop();
        assertTrue(hasExited(sidecar));
        assertTrue(archive.hasProblem("is stopped"));
    }

    @Test
    void aWrongSettingOfTheSidecarStopsTheBrokerWithItsCause() throws Exception {
        Path config = Files.writeString(dir.resolve("coldlog.toml"), "[cache]\nmemroy = '1GiB'\n");
        newBroker("wrong-setting", Map.of("rsm.config.config.file", config.toString()));
        assertThrows(AssertionError.class, broker::start);
        assertTrue(broker.logSince(0).lines().anyMatch(line -> line.matches(".*cannot start the coldlog .*memroy.*")));
    }

    @Test
    void aProgramThatCannotRunStopsTheBrokerWithItsCause() throws Exception {
        assertTrue(program.toFile().setExecutable(false, false));
        newBroker(
                "not-executable",
                Map.of("rsm.config.store", dir.resolve("store").toString()));
        assertThrows(AssertionError.class, broker::start);
        assertTrue(broker.logSince(0)
                .lines()
                .anyMatch(line -> line.matches(".*cannot start the coldlog .*Put an executable.*")));
    }

    private void newBroker(String name, Map<String, String> extraSettings) throws Exception {
        Map<String, String> settings = new HashMap<>(extraSettings);
        settings.put("remote.log.storage.manager.class.name", "io.coldlog.kafka.ColdlogStorageManager");
        settings.put("remote.log.storage.manager.class.path", program.getParent() + "/*");
        Path log = Project.logs("embedded-sidecar").resolve(name + ".log");
        Files.deleteIfExists(log);
        broker = new Broker(Project.kafkaVersion(), dir.resolve("kafka"), log, settings);
    }

    private ProcessHandle sidecar() {
        List<ProcessHandle> children = broker.process().children().toList();
        assertEquals(1, children.size());
        return children.get(0);
    }

    /** Also returns true for a process that has exited and that the machine's first process has not reaped. */
    private static boolean hasExited(ProcessHandle process) throws IOException {
        try {
            return Files.readString(Path.of("/proc/" + process.pid(), "status")).contains("zombie");
        } catch (NoSuchFileException e) {
            return true;
        }
    }
}
