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
import java.security.SecureRandom;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.stream.Stream;

/** An archive that tests inspect and change by running the {@code coldlog} command. */
public final class Archive {
    private static final Gson JSON = new GsonBuilder()
            .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
            .create();

    /** One segment as {@code coldlog ls TOPIC} lists it. The end offset is exclusive. */
    public record Segment(long startOffset, long endOffset, long size, String origin, String store, long storedSize) {}

    /** The counts that {@code coldlog move} and {@code coldlog rekey} print. */
    public record RewriteCounts(int changed, int skipped, int failed) {}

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

    /** Runs {@code coldlog init} with another build of {@code coldlog}. */
    public Archive(Store store, Path dir, Path binary) throws Exception {
        this.binary = binary;
        this.store = store;
        this.dir = Files.createDirectories(dir);
        config = dir.resolve("coldlog.toml");
        init("");
    }

    /** Writes a new key into {@code dir}, and returns its table for the configuration file. */
    public static String newKey(Path dir, String name) throws IOException {
        byte[] key = new byte[32];
        new SecureRandom().nextBytes(key);
        Path file = Files.write(dir.resolve(name + ".key"), Base64.getEncoder().encode(key));
        return "[keys.%s]\nfile = '%s'\n".formatted(name, file);
    }

    /** Uses another build of {@code coldlog} for the commands and servers that start from now on. */
    public void useBinary(Path other) {
        binary = other;
    }

    /** Rewrites the configuration file with the default store followed by {@code toml}. */
    public void configure(String toml) throws IOException {
        // An archive that ever had a protective rule refuses a writer without rules, so add a catch-all rule.
        String rules = toml.contains("[[topics]]") ? "" : "\n[[topics]]\nmatch = '*'\n";
        Path temporary = Files.writeString(
                dir.resolve("draft.toml"), "[stores.default]\n" + store.config() + "\n" + toml + rules);
        Files.move(temporary, config, StandardCopyOption.ATOMIC_MOVE);
    }

    /** Calls {@link #configure}, and then runs {@code coldlog init} to add the configured stores to the archive. */
    public void init(String toml) throws Exception {
        configure(toml);
        run("init");
    }

    /** Returns the same archive with a separate configuration and data directory, as on another machine. */
    public Archive onAnotherMachine(Path otherDir) throws Exception {
        return new Archive(store, otherDir);
    }

    /** Returns the keys of a topic's data and index objects that end in {@code suffix}. */
    public List<String> objects(String topic, String suffix) throws Exception {
        return Stream.concat(
                        store.keys("data/_" + topic + "_/").stream(), store.keys("index/_" + topic + "_/").stream())
                .filter(key -> key.endsWith(suffix))
                .toList();
    }

    /** Returns the topics that {@code coldlog ls} lists. */
    public List<String> topics() throws Exception {
        return Arrays.stream(JSON.fromJson(text("ls", "--json"), Summary[].class))
                .map(Summary::topic)
                .toList();
    }

    /** Returns a topic's live segments. The topic must have at least one. */
    public List<Segment> segments(String topic) throws Exception {
        return JSON.fromJson(text("ls", topic, "--json"), Listing.class).partitions().stream()
                .flatMap(partition -> partition.segments().stream())
                .toList();
    }

    /** Checks that {@code coldlog cat} prints these records and no others. */
    public void assertCat(List<Entry> expected, String topic, String... options) throws Exception {
        RecordComparison comparison = new RecordComparison("coldlog cat " + topic, expected);
        String[] args =
                Stream.concat(Stream.of("cat", topic), Stream.of(options)).toArray(String[]::new);
        start(args).awaitSuccess();
        // Read line by line, since a long-running test can write more than fits in the heap.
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

    /** Runs {@code coldlog move} or {@code coldlog rekey}, as {@code command} says, and returns its counts. */
    public RewriteCounts rewrite(String command, String topic, String to) throws Exception {
        return JSON.fromJson(text(command, topic, "--to", to, "--json"), RewriteCounts.class);
    }

    /** Returns the JSON output of {@code coldlog status}, even if it reports problems. */
    public JsonObject status() throws IOException, InterruptedException {
        start("status", "--json").awaitExit();
        return JSON.fromJson(Files.readString(dir.resolve("command.out")), JsonObject.class);
    }

    /** Returns true if {@code coldlog status} reports a problem that contains all of these texts. */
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

    /** Runs a command that has to exit with {@code exitCode}, and returns its standard error. */
    public String failure(int exitCode, String... args) throws IOException, InterruptedException {
        ChildProcess child = start(args);
        child.awaitExit(exitCode);
        return child.log();
    }

    /** The exit code, standard output and standard error of a command. */
    public record Outcome(int exitCode, String output, String errors) {}

    /** Runs a command that may succeed or fail. */
    public Outcome attempt(List<String> args) throws IOException, InterruptedException {
        ChildProcess child = start(args.toArray(String[]::new));
        return new Outcome(child.awaitExit(), Files.readString(dir.resolve("command.out")), child.log());
    }

    /** Starts a command, and kills it when the condition holds. Fails if the command exits first. */
    public void killWhen(Callable<Boolean> condition, String... args) throws Exception {
        ChildProcess child = start(args);
        try {
            child.await("the moment to kill " + List.of(args), condition);
        } finally {
            child.kill();
        }
    }

    private ChildProcess start(String... args) throws IOException {
        Path out = dir.resolve("command.out");
        Path errors = dir.resolve("command.err");
        Files.deleteIfExists(errors);
        ProcessBuilder builder = command(dir.resolve("command-data"), List.of(args));
        return new ChildProcess("coldlog " + String.join(" ", args), builder.redirectOutput(out.toFile()), errors);
    }

    /** Runs a command that has to succeed, and returns its standard output as text. */
    public String text(String... args) throws IOException, InterruptedException {
        return new String(run(args), StandardCharsets.UTF_8);
    }

    /** Returns a process builder for a {@code coldlog} command on this archive. */
    public ProcessBuilder command(Path dataDir, List<String> args) {
        ProcessBuilder builder =
                new ProcessBuilder(binary.toString(), "--config", config.toString(), "--data-dir", dataDir.toString());
        builder.command().addAll(args);
        // Never let a test reach the developer's own archive.
        builder.environment().keySet().removeAll(List.of("COLDLOG_STORE", "COLDLOG_CONFIG"));
        builder.environment().put("AWS_EC2_METADATA_DISABLED", "true");
        return builder;
    }
}
