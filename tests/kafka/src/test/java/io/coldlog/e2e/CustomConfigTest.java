package io.coldlog.e2e;

import io.coldlog.harness.Archive;
import java.io.IOException;
import java.nio.file.Path;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.io.TempDir;

/** A base class for tests that restart the shared sidecar with their own configuration. */
abstract class CustomConfigTest extends BrokerTest {
    /** The smallest possible cache, so that it hides nothing that happens in a store. */
    static final String SMALL_CACHE = "[cache]\nmemory = '4MiB'\ndisk = 0\n";

    @TempDir
    Path dir;

    @AfterEach
    void restore() throws Exception {
        restartWith("");
    }

    void restartWith(String tables) throws Exception {
        stack.sidecar().kill();
        archive.init(tables);
        stack.startSidecar();
    }

    /** Generates an encryption key, and returns its TOML table. */
    String newKey(String name) throws IOException {
        return Archive.newKey(dir, name);
    }

    static String rule(String topic, String... settings) {
        return "[[topics]]\nmatch = '%s'\n%s\n".formatted(topic, String.join("\n", settings));
    }
}
