package io.coldlog.e2e;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.SecureRandom;
import java.util.Base64;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.io.TempDir;

/** Tests that give the shared sidecar a configuration of their own. */
abstract class ConfiguredTest extends BrokerTest {
    /** The least that there can be, so that it hides nothing that happens in a store. */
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

    /** Makes a key, and returns its table. */
    String newKey(String name) throws IOException {
        byte[] key = new byte[32];
        new SecureRandom().nextBytes(key);
        Path file = Files.write(dir.resolve(name + ".key"), Base64.getEncoder().encode(key));
        return "[keys.%s]\nfile = '%s'\n".formatted(name, file);
    }

    static String rule(String topic, String... settings) {
        return "[[topics]]\nmatch = '%s'\n%s\n".formatted(topic, String.join("\n", settings));
    }
}
