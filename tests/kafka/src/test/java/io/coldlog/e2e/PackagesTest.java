package io.coldlog.e2e;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.harness.Broker;
import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Entry;
import io.coldlog.harness.Project;
import io.coldlog.harness.Replay;
import io.coldlog.harness.Topic;
import io.coldlog.harness.Workload;
import java.io.StringReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests the tarball and the Debian package, unpacked outside the checkout. */
@Tag("long")
class PackagesTest {
    private static final Path LOGS = Project.logs("packages");

    @TempDir
    Path dir;

    @Test
    void theTarballTiersABrokerAndTheDebHoldsTheSame() throws Exception {
        shell("'%s' '%s' '%<s' \"$PWD\"".formatted(Project.script("dist"), Project.binary()));
        shell("mkdir tar && tar -xf coldlog-*.tar.gz -C tar --strip-components=1 && dpkg-deb --extract *.deb deb");
        shell("diff -r tar/etc deb/etc && diff -r -x etc tar deb/usr && diff -r plugin tar/share/coldlog");
        shell("cd tar/share && bash -n bash-completion/completions/coldlog && test -s man/man1/coldlog-pause.1.gz");

        shell("sed -i \"s|^#url = .*|url = '$PWD/store'|\" tar/etc/coldlog/coldlog.toml");
        String coldlog = "tar/bin/coldlog --config tar/etc/coldlog/coldlog.toml --data-dir state ";
        Properties printed = new Properties();
        printed.load(new StringReader(shell(coldlog + "init --embedded")));
        Map<String, String> settings = new HashMap<>();
        printed.stringPropertyNames().forEach(name -> settings.put(name, printed.getProperty(name)));
        assertTrue(
                Path.of(settings.get("remote.log.storage.manager.class.path")).startsWith(dir.toRealPath()));

        try (var broker =
                new Broker(Project.kafkaVersion(), dir.resolve("kafka"), LOGS.resolve("broker.log"), settings)) {
            broker.start();
            Topic topic = Topic.create(broker, "events", Map.of());
            List<Entry> records = Workload.produce(topic, 3_000);
            topic.offload();
            Replay.assertAllRecords(topic, records);
            assertEquals("3000", shell(coldlog + "cat events | wc -l").strip());
            // A killed broker's sidecar would still be writing while the test's directory is deleted.
            broker.stop();
        }
    }

    private ProcessBuilder command(String line) {
        ProcessBuilder builder = new ProcessBuilder("bash", "-euo", "pipefail", "-c", line).directory(dir.toFile());
        builder.environment().keySet().removeAll(List.of("COLDLOG_STORE", "COLDLOG_CONFIG"));
        return builder;
    }

    private String shell(String line) throws Exception {
        Path out = dir.resolve("shell.out");
        new ChildProcess(line, command(line).redirectOutput(out.toFile()), LOGS.resolve("shell.log")).awaitSuccess();
        return Files.readString(out);
    }
}
