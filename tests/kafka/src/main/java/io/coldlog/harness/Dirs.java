package io.coldlog.harness;

import java.io.File;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;
import org.apache.kafka.common.utils.Utils;

/** Lists, measures and deletes directories that a running server may be changing. */
public final class Dirs {
    private Dirs() {}

    /** Returns the files at any depth, sorted. Unlike {@code Files.walk}, it tolerates files that disappear. */
    public static List<Path> files(Path dir) {
        return walk(dir.toFile()).map(File::toPath).sorted().toList();
    }

    private static Stream<File> walk(File file) {
        File[] children = file.listFiles();
        return children == null
                ? Stream.of(file).filter(File::isFile)
                : Arrays.stream(children).flatMap(Dirs::walk);
    }

    /** Returns the total size of the files whose names end in {@code suffix}. */
    public static long bytes(Path dir, String suffix) {
        return files(dir).stream()
                .filter(file -> file.toString().endsWith(suffix))
                .mapToLong(file -> file.toFile().length())
                .sum();
    }

    public static void delete(Path dir) throws IOException {
        Utils.delete(dir.toFile());
    }
}
