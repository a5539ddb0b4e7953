package io.coldlog.bench;

import io.coldlog.harness.Archive;
import io.coldlog.harness.Child;
import io.coldlog.harness.Store;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.zip.CRC32C;
import java.util.zip.CheckedOutputStream;

/** {@code tier} and {@code cat} beside rclone, on the same files and the near store. */
record CommandsPart(Stage stage, Results results) {
    static final String TIER = "`tier`, near, MiB/s";
    static final String CAT = "`cat --format raw`, cold, near, MiB/s";

    /** The fastest of those tried. It neither hashes nor checks what it moves. */
    private static final String UP = "copy --include=*.log --transfers=4 --s3-upload-cutoff=1G --s3-disable-checksum"
            + " --s3-use-unsigned-payload=true --ignore-checksum --no-check-dest --s3-no-head --s3-no-check-bucket";

    private static final String DOWN = "cat --discard";

    void run(Backlog backlog) throws Exception {
        Path source = stage.snapshot.resolve(backlog.topicPartitions().get(0).toString());
        Path dir = stage.dir.resolve("commands");
        Minio.empty();
        Archive archive = new Archive(Store.of("s3", dir), dir);
        time(TIER, Coldlog.NAME, backlog, () -> archive.run("tier", source.toString()));
        time(TIER, Results.RCLONE, backlog, () -> rclone(UP + " " + source + " " + Minio.REMOTE + "/rclone"));

        ProcessBuilder cat = archive.command(dir, List.of("cat", backlog.name(), "--format", "raw"));
        time(
                CAT,
                Coldlog.NAME,
                backlog,
                () -> new Child("coldlog cat", cat.redirectOutput(Redirect.DISCARD), stage.logs.resolve("cat.log"))
                        .awaitSuccess());
        time(CAT, Results.RCLONE, backlog, () -> rclone(DOWN + " " + Minio.REMOTE + "/rclone"));
        check(cat, backlog);
    }

    private static void rclone(String line) throws IOException, InterruptedException {
        Minio.rclone(List.of(line.split(" ")));
    }

    private void time(String measure, String name, Backlog backlog, Timing.Work work) throws Exception {
        results.add(
                measure,
                name,
                Timing.of(backlog.logBytes(stage.snapshot), List.of(), work).rate());
    }

    /** Apart from the timing, since rclone's output is discarded too. */
    private void check(ProcessBuilder cat, Backlog backlog) throws IOException, InterruptedException {
        var expected = new CheckedOutputStream(OutputStream.nullOutputStream(), new CRC32C());
        for (Path log : backlog.logs(stage.snapshot)) {
            Files.copy(log, expected);
        }
        var actual = new CheckedOutputStream(OutputStream.nullOutputStream(), new CRC32C());
        Process process = cat.redirectOutput(Redirect.PIPE).start();
        try (InputStream out = process.getInputStream()) {
            out.transferTo(actual);
        }
        if (process.waitFor() != 0
                || actual.getChecksum().getValue() != expected.getChecksum().getValue()) {
            throw new AssertionError("coldlog cat does not give the broker's bytes");
        }
    }
}
