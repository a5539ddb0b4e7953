package io.coldlog.kafka;

import java.io.File;
import java.io.IOException;
import java.net.URL;
import java.net.URLClassLoader;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;

/**
 * A class loader that searches a plugin's class path before the broker's, as Kafka's loader does. Kafka's cannot be
 * reused, because it is internal and its package differs between versions.
 */
final class PluginLoader extends URLClassLoader {
    static {
        registerAsParallelCapable();
    }

    /** Creates a loader. {@code classPath} uses Kafka's syntax: jars, class directories, and {@code DIR/*} for jars. */
    PluginLoader(String classPath, ClassLoader broker) throws IOException {
        super(urls(classPath), broker);
    }

    private static URL[] urls(String classPath) throws IOException {
        List<URL> urls = new ArrayList<>();
        for (String entry : classPath.split(File.pathSeparator)) {
            for (File file : files(entry.strip())) {
                urls.add(file.getCanonicalFile().toURI().toURL());
            }
        }
        return urls.toArray(URL[]::new);
    }

    private static List<File> files(String entry) {
        File file = new File(entry);
        if (!entry.endsWith("/*")) {
            return entry.isEmpty() ? List.of() : List.of(file);
        }
        File[] jars = file.getParentFile().listFiles((dir, name) -> name.matches("(?i).*\\.(jar|zip)"));
        return jars == null ? List.of() : Arrays.asList(jars);
    }

    @Override
    protected Class<?> loadClass(String name, boolean resolve) throws ClassNotFoundException {
        synchronized (getClassLoadingLock(name)) {
            Class<?> loaded = findLoadedClass(name);
            try {
                return loaded != null ? loaded : findClass(name);
            } catch (ClassNotFoundException notInPlugin) {
                return getParent().loadClass(name);
            }
        }
    }

    @Override
    public URL getResource(String name) {
        URL pluginResource = findResource(name);
        return pluginResource != null ? pluginResource : getParent().getResource(name);
    }

    @Override
    public Enumeration<URL> getResources(String name) throws IOException {
        List<URL> all = Collections.list(findResources(name));
        all.addAll(Collections.list(getParent().getResources(name)));
        return Collections.enumeration(all);
    }
}
