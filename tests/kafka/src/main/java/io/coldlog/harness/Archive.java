package io.coldlog.harness;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;

/** An archive, seen through the {@code coldlog} command. */
public final class Archive {
    private static final Gson JSON = new GsonBuilder()
            .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
            .create();

    /** A line of {@code coldlog ls TOPIC}. The end is exclusive. */
    public record Segment(long startOffset, long endOffset, long size, String origin) {}

    private record Partition(List<Segment> segments) {}

    private record Listing(List<Partition> partitions) {}

    private record Summary(String topic) {}

    private final Store store;
    private final Path dir;
    private final Path config;

    /** Runs {@code coldlog init}. The configuration and the commands' own files go in {@code dir}. */
    public Archive(Store store, Path dir) throws Exception {
        this.store = store;
        this.dir = Files.createDirectories(dir);
        config = Files.writeString(dir.resolve("coldlog.toml"), "[stores.default]\n" + store.config() + "\n");
        run("init");
    }

    /** The keys of a topic's objects that end in a suffix, in the data and in the index. */
    public List<String> objects(String topic, String suffix) throws Exception {
        return Stream.concat(
                        store.keys("data/_" + topic + "_/").stream(), store.keys("index/_" + topic + "_/").stream())
                .filter(key -> key.endsWith(suffix))
                .toList();
    }

    public List<String> topics() throws Exception {
        return Arrays.stream(JSON.fromJson(text("ls", "--json"), Summary[].class))
                .map(Summary::topic)
                .toList();
    }

    /** The live segments of a topic that has some. */
    public List<Segment> segments(String topic) throws Exception {
        return JSON.fromJson(text("ls", topic, "--json"), Listing.class).partitions().stream()
                .flatMap(partition -> partition.segments().stream())
                .toList();
    }

    /** Checks that {@code coldlog cat} prints these records and no others. */
    public void assertCat(List<Entry> expected, String topic, String... options) throws Exception {
        Comparison comparison = new Comparison("coldlog cat " + topic, expected);
        String[] args =
                Stream.concat(Stream.of("cat", topic), Stream.of(options)).toArray(String[]::new);
        text(args).lines().map(Entry::fromJson).forEach(comparison::next);
        comparison.end();
    }

    /** Runs a command that has to succeed, and returns its standard output. */
    public byte[] run(String... args) throws IOException, InterruptedException {
        Path out = dir.resolve("command.out");
        Path errors = dir.resolve("command.err");
        Files.deleteIfExists(errors);
        ProcessBuilder builder = command(dir.resolve("command-data"), List.of(args));
        new Child("coldlog " + String.join(" ", args), builder.redirectOutput(out.toFile()), errors).awaitSuccess();
        return Files.readAllBytes(out);
    }

    public String text(String... args) throws IOException, InterruptedException {
        return new String(run(args), StandardCharsets.UTF_8);
    }

    ProcessBuilder command(Path dataDir, List<String> args) {
        ProcessBuilder builder = new ProcessBuilder(
                Project.binary().toString(), "--config", config.toString(), "--data-dir", dataDir.toString());
        builder.command().addAll(args);
        // The developer's own archive is never a target.
        builder.environment().keySet().removeAll(List.of("COLDLOG_STORE", "COLDLOG_CONFIG"));
        builder.environment().put("AWS_EC2_METADATA_DISABLED", "true");
        return builder;
    }
}
