package io.coldlog.bench;

import io.coldlog.harness.Dirs;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * A backend with its archive. The backlogs are uploaded once, and the broker's log directory is then saved, so that
 * every later run of the broker starts from the same state.
 */
final class Contestant {
    final Backend backend;
    final Role role;
    private final BenchEnvironment environment;
    private Path logDir;
    /** The size of each of the archive's objects, by key. */
    private Map<String, Long> objects = Map.of();

    Contestant(BenchEnvironment environment, Backend backend, Role role) {
        this.environment = environment;
        this.backend = backend;
        this.role = role;
        logDir = environment.snapshot;
    }

    String name() {
        return backend.name();
    }

    /** Uploads the backlogs to a new archive as fast as possible. */
    void archive(List<Backlog> backlogs) throws Exception {
        archive(Minio.LOW_LATENCY, backlogs, brokerRun -> {});
    }

    /** Uploads the backlogs to a new archive. {@code first} may upload some of them itself, to measure that. */
    void archive(String endpoint, List<Backlog> backlogs, BrokerRun.Step first) throws Exception {
        Map<String, Long> before = Minio.objects();
        BrokerRun brokerRun = BrokerRun.onNewArchive(environment, backend, endpoint, backlogs);
        first.run(brokerRun);
        brokerRun.archive(backlogs);
        brokerRun.stop();
        logDir = environment.dir.resolve("log-of-" + name());
        Dirs.delete(logDir);
        Files.move(environment.broker.logDir(), logDir);
        objects = new HashMap<>(Minio.objects());
        objects.keySet().removeAll(before.keySet());
    }

    /** Makes the cheap store serve this contestant's archive. */
    void loadCheapStore() throws Exception {
        if (role.usesStore()) {
            CheapStore.load(objects);
        }
    }

    /** Starts the broker with every cache empty, warms up its JVM, does the step, and kills the broker. */
    void withBroker(String endpoint, SocketBuffers buffers, BrokerRun.Step step) throws Exception {
        environment.restore(logDir);
        BrokerRun brokerRun = new BrokerRun(environment, backend, endpoint, buffers);
        Stopwatch.time(
                "  warming up",
                () -> JitWarmUp.run(brokerRun.broker.process(), brokerRun.broker.bootstrap(), environment.warmUp));
        step.run(brokerRun);
        brokerRun.kill();
    }
}
