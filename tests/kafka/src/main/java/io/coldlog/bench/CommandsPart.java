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

    /** The fastest of those tried. It still computes each file's MD5, which no flag stops. */
    private static final String UP = "copy --include=*.log --transfers=4 --buffer-size=0 --s3-upload-cutoff=1G"
            + " --s3-disable-checksum --s3-use-unsigned-payload=true --ignore-checksum --no-check-dest --s3-no-head"
            + " --s3-no-check-bucket";
    /** Faster than its {@code cat}, which takes one object at a time. */
    private static final String DOWN = "hashsum crc32 --download --checkers=4";

    /** The number of the {@code run} decides who goes first. */
    void run(Backlog backlog, int run) throws Exception {
        Path source = stage.snapshot.resolve(backlog.topicPartitions().get(0).toString());
        Path dir = stage.dir.resolve("commands");
        Minio.empty();
        Archive archive = new Archive(Store.of("s3", dir), dir);
        String copy = Minio.REMOTE + "/rclone";
        race(TIER, backlog, run, () -> archive.run("tier", source.toString()), UP + " " + source + " " + copy);

        ProcessBuilder cat = archive.command(dir, List.of("cat", backlog.name(), "--format", "raw"))
                .redirectOutput(Redirect.DISCARD);
        Path log = stage.logs.resolve("cat.log");
        race(CAT, backlog, run, () -> new Child("coldlog cat", cat, log).awaitSuccess(), DOWN + " " + copy);
        check(cat, backlog);
    }

    private void race(String measure, Backlog backlog, int run, Timing.Work coldlog, String rclone) throws Exception {
        for (boolean isRclone : List.of(run % 2 == 0, run % 2 != 0)) {
            Timing.Work work = isRclone ? () -> Minio.rclone(List.of(rclone.split(" "))) : coldlog;
            Timing timing = Timing.of(backlog.logBytes(stage.snapshot), List.of(), work);
            results.add(measure, isRclone ? Results.RCLONE : Coldlog.NAME, timing.rate());
        }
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
