package io.coldlog.harness;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.stream.Stream;

/** An archive, seen through the {@code coldlog} command. */
public final class Archive {
    private static final Gson JSON = new GsonBuilder()
            .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
            .create();

    /** A line of {@code coldlog ls TOPIC}. The end is exclusive. */
    public record Segment(long startOffset, long endOffset, long size, String origin, String store, long storedSize) {}

    /** What {@code coldlog move} and {@code coldlog rekey} print. */
    public record Rewritten(int changed, int skipped, int failed) {}

    private record Partition(List<Segment> segments) {}

    private record Listing(List<Partition> partitions) {}

    private record Summary(String topic) {}

    private final Store store;
    private final Path dir;
    private final Path config;
    private Path binary;

    /** Runs {@code coldlog init}. The configuration and the commands' own files go in {@code dir}. */
    public Archive(Store store, Path dir) throws Exception {
        this(store, dir, Project.binary());
    }

    /** Through another build of {@code coldlog}. */
    public Archive(Store store, Path dir, Path binary) throws Exception {
        this.binary = binary;
        this.store = store;
        this.dir = Files.createDirectories(dir);
        config = dir.resolve("coldlog.toml");
        init("");
    }

    /** For the commands and servers that start from now on. */
    public void useBinary(Path other) {
        binary = other;
    }

    /** Replaces all of the configuration but its default store. */
    public void configure(String tables) throws IOException {
        // An archive that has had a protective rule refuses a writer with no rules.
        String rules = tables.contains("[[topics]]") ? "" : "\n[[topics]]\nmatch = '*'\n";
        Path draft = Files.writeString(
                dir.resolve("draft.toml"), "[stores.default]\n" + store.config() + "\n" + tables + rules);
        Files.move(draft, config, StandardCopyOption.ATOMIC_MOVE);
    }

    /** The same, and adds the configured stores to the archive. */
    public void init(String tables) throws Exception {
        configure(tables);
        run("init");
    }

    /** The same archive as another machine sees it, with a configuration of its own. */
    public Archive elsewhere(Path otherDir) throws Exception {
        return new Archive(store, otherDir);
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
        start(args).awaitSuccess();
        // Line by line, since a load that ran for long leaves more than the heap holds.
        try (Stream<String> lines = Files.lines(dir.resolve("command.out"))) {
            lines.map(Entry::fromJson).forEach(comparison::next);
        }
        comparison.end();
    }

    /** Waits until {@code coldlog cat} prints these records and no others. */
    public void awaitCat(List<Entry> expected, String topic) throws Exception {
        Await.until(
                "coldlog cat to print " + expected.size() + " records of " + topic,
                () -> text("cat", topic).lines().count() == expected.size());
        assertCat(expected, topic);
    }

    /** {@code command} is "move" or "rekey". */
    public Rewritten rewrite(String command, String topic, String to) throws Exception {
        return JSON.fromJson(text(command, topic, "--to", to, "--json"), Rewritten.class);
    }

    /** With or without problems. */
    public JsonObject status() throws IOException, InterruptedException {
        start("status", "--json").awaitExit();
        return JSON.fromJson(Files.readString(dir.resolve("command.out")), JsonObject.class);
    }

    /** Whether {@code coldlog status} has a problem with each of these texts in it. */
    public boolean hasProblem(String... texts) throws IOException, InterruptedException {
        return status().getAsJsonArray("problems").asList().stream()
                .anyMatch(problem -> Stream.of(texts).allMatch(problem.toString()::contains));
    }

    /** Runs a command that has to succeed, and returns its standard output. */
    public byte[] run(String... args) throws IOException, InterruptedException {
        start(args).awaitSuccess();
        return Files.readAllBytes(dir.resolve("command.out"));
    }

    /** Runs a command that has to fail, and returns its standard error. */
    public String failure(String... args) throws IOException, InterruptedException {
        return failure(1, args);
    }

    public String failure(int exitCode, String... args) throws IOException, InterruptedException {
        Child child = start(args);
        child.awaitExit(exitCode);
        return child.log();
    }

    /** How a command ended. */
    public record Outcome(int exitCode, String output, String errors) {}

    /** Runs a command that may succeed or fail. */
    public Outcome attempt(List<String> args) throws IOException, InterruptedException {
        Child child = start(args.toArray(String[]::new));
        return new Outcome(child.awaitExit(), Files.readString(dir.resolve("command.out")), child.log());
    }

    /** Kills a command that has to be still running when a condition comes true. */
    public void killWhen(Callable<Boolean> condition, String... args) throws Exception {
        Child child = start(args);
        try {
            child.await("the moment to kill " + List.of(args), condition);
        } finally {
            child.kill();
        }
    }

    private Child start(String... args) throws IOException {
        Path out = dir.resolve("command.out");
        Path errors = dir.resolve("command.err");
        Files.deleteIfExists(errors);
        ProcessBuilder builder = command(dir.resolve("command-data"), List.of(args));
        return new Child("coldlog " + String.join(" ", args), builder.redirectOutput(out.toFile()), errors);
    }

    public String text(String... args) throws IOException, InterruptedException {
        return new String(run(args), StandardCharsets.UTF_8);
    }

    public ProcessBuilder command(Path dataDir, List<String> args) {
        ProcessBuilder builder =
                new ProcessBuilder(binary.toString(), "--config", config.toString(), "--data-dir", dataDir.toString());
        builder.command().addAll(args);
        // The developer's own archive is never a target.
        builder.environment().keySet().removeAll(List.of("COLDLOG_STORE", "COLDLOG_CONFIG"));
        builder.environment().put("AWS_EC2_METADATA_DISABLED", "true");
        return builder;
    }
}
