package io.coldlog.e2e;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.coldlog.harness.ChildProcess;
import io.coldlog.harness.Project;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;

/** Runs third-party clients as processes that must succeed. Output is decoded as ISO-8859-1, one character per byte. */
record ExternalClients(Path dir) {
    /** Runs one of Kafka's command-line tools, of the same version as the broker. */
    String kafkaTool(String mainClass, List<String> args) throws IOException, InterruptedException {
        String classPath = Project.brokerClassPath(Project.kafkaVersion());
        String main = "org.apache.kafka.tools." + mainClass;
        return run(
                mainClass,
                List.of(Project.java(), "-Xmx256m", "-XX:TieredStopAtLevel=1", "-cp", classPath, main),
                args);
    }

    String kcat(List<String> args) throws IOException, InterruptedException {
        // An empty file overrides the developer's own kcat configuration.
        Path empty = Files.writeString(dir.resolve("kcat.conf"), "");
        return run("kcat", List.of(Project.requireEnv("COLDLOG_TEST_KCAT"), "-F", empty.toString()), args);
    }

    String kafkaPython(String... args) throws IOException, InterruptedException {
        String script = Project.testFile("python/consume.py").toString();
        return run("kafka-python", List.of(Project.requireEnv("COLDLOG_TEST_KAFKA_PYTHON"), script), List.of(args));
    }

    /** Runs SQL in a new Spark process, and returns the last statement's rows without their null columns. */
    List<JsonObject> spark(List<String> statements) throws IOException, InterruptedException {
        var query = List.of(
                Project.testFile("spark/query").toString(), dir.resolve("spark").toString());
        run("spark", query, statements);
        return Files.readAllLines(output()).stream()
                .map(row -> JsonParser.parseString(row).getAsJsonObject())
                .toList();
    }

    private String run(String name, List<String> program, List<String> args) throws IOException, InterruptedException {
        ProcessBuilder builder = new ProcessBuilder(program.toArray(String[]::new));
        builder.command().addAll(args);
        new ChildProcess(name, builder.redirectOutput(output().toFile()), dir.resolve(name + ".log")).awaitSuccess();
        return Files.readString(output(), ISO_8859_1);
    }

    private Path output() {
        return dir.resolve("program.out");
    }
}
