package io.coldlog.kafka;

import java.io.Closeable;
import java.io.IOException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;

/** The storage plugin that the broker used before coldlog. It is loaded, configured and called as Kafka would do it. */
final class PreviousPlugin implements Closeable {
    private static final String PREFIX = "previous.";
    private static final String CLASS_NAME = "class.name";
    private static final String CLASS_PATH = "class.path";
    /** The settings that Kafka adds to every plugin's configuration. */
    private static final List<String> INJECTED_SETTINGS = List.of("broker.id", "node.id");

    /** An operation on the previous plugin. */
    interface Action<T, E extends Exception> {
        T on(RemoteStorageManager plugin) throws E;
    }

    private final PluginLoader loader;
    private RemoteStorageManager plugin;

    private PreviousPlugin(PluginLoader loader) {
        this.loader = loader;
    }

    /** Loads and configures the plugin. Returns empty if no setting begins with {@code previous.}. */
    static Optional<PreviousPlugin> load(Map<String, ?> configs) {
        Map<String, Object> settings = new HashMap<>();
        configs.forEach((key, value) -> {
            if (key.startsWith(PREFIX)) {
                settings.put(key.substring(PREFIX.length()), value);
            }
        });
        if (settings.isEmpty()) {
            return Optional.empty();
        }
        String name = Objects.toString(settings.remove(CLASS_NAME), "").strip();
        String path = Objects.toString(settings.remove(CLASS_PATH), "");
        if (name.isEmpty()) {
            throw invalid(CLASS_NAME, name, "expected what remote.log.storage.manager.class.name was before");
        }
        INJECTED_SETTINGS.stream().filter(configs::containsKey).forEach(key -> settings.put(key, configs.get(key)));

        PreviousPlugin previous;
        try {
            // The parent is the broker's loader, not this jar's, so the plugin sees the same classes as before.
            previous = new PreviousPlugin(new PluginLoader(path, RemoteStorageManager.class.getClassLoader()));
        } catch (IOException e) {
            throw invalid(CLASS_PATH, path, e.toString());
        }
        try {
            previous.plugin = previous.call(none -> previous.instantiate(name, path));
            previous.configure(settings);
            return Optional.of(previous);
        } catch (RuntimeException e) {
            Utils.closeQuietly(previous, "the previous plugin");
            throw e;
        }
    }

    private RemoteStorageManager instantiate(String name, String path) {
        String where = String.format("rsm.config.%s%s (\"%s\")", PREFIX, CLASS_PATH, path);
        try {
            Object instance = loader.loadClass(name).getDeclaredConstructor().newInstance();
            if (instance instanceof RemoteStorageManager) {
                return (RemoteStorageManager) instance;
            }
        } catch (ClassNotFoundException e) {
            throw invalid(CLASS_NAME, name, "there is no such class in " + where + " or in the broker");
        } catch (ReflectiveOperationException | LinkageError e) {
            throw new KafkaException("cannot create the previous plugin, " + name + ", from " + where, e);
        }
        throw invalid(CLASS_NAME, name, "it is not the broker's RemoteStorageManager; keep Kafka's jars off " + where);
    }

    private void configure(Map<String, Object> settings) {
        try {
            call(instance -> {
                instance.configure(settings);
                return null;
            });
        } catch (RuntimeException e) {
            throw new KafkaException("the previous plugin rejected its settings, rsm.config." + PREFIX + "*", e);
        }
    }

    private static ConfigException invalid(String key, String value, String reason) {
        return new ConfigException("rsm.config." + PREFIX + key, value, reason);
    }

    /** Runs an action with the plugin's loader as the context class loader, which its libraries rely on. */
    <T, E extends Exception> T call(Action<T, E> action) throws E {
        Thread thread = Thread.currentThread();
        ClassLoader before = thread.getContextClassLoader();
        thread.setContextClassLoader(loader);
        try {
            return action.on(plugin);
        } finally {
            thread.setContextClassLoader(before);
        }
    }

    @Override
    public void close() throws IOException {
        try (loader) {
            call(instance -> {
                Utils.closeQuietly(instance, "the previous plugin");
                return null;
            });
        }
    }

    @Override
    public String toString() {
        return plugin.getClass().getName();
    }
}
