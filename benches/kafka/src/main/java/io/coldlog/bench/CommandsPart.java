package io.coldlog.bench;

import io.coldlog.harness.Archive;
import io.coldlog.harness.ChildProcess;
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

/** The {@code commands} part: compares {@code tier} and {@code cat} with rclone, on the same files and store. */
record CommandsPart(BenchEnvironment environment, Results results) {
    static final String TIER = "`coldlog tier` to low-latency MinIO, MiB/s";
    static final String CAT = "Cold `coldlog cat --format raw` from low-latency MinIO, MiB/s";

    /** The fastest rclone flags that were found. It still computes each file's MD5, which no flag disables. */
    private static final String RCLONE_UPLOAD =
            "copy --include=*.log --transfers=4 --buffer-size=0 --s3-upload-cutoff=1G"
                    + " --s3-disable-checksum --s3-use-unsigned-payload=true --ignore-checksum --no-check-dest --s3-no-head"
                    + " --s3-no-check-bucket";
    /** This is faster than {@code rclone cat}, which downloads one object at a time. */
    private static final String RCLONE_DOWNLOAD = "hashsum crc32 --download --checkers=4";

    /** Measures both commands. rclone goes first in even-numbered runs, and coldlog in odd-numbered ones. */
    void run(Backlog backlog, int run) throws Exception {
        Path source =
                environment.snapshot.resolve(backlog.topicPartitions().get(0).toString());
        Path dir = environment.dir.resolve("commands");
        Minio.empty();
        Archive archive = new Archive(Store.of("s3", dir), dir);
        String copy = Minio.REMOTE + "/rclone";
        compare(
                TIER,
                backlog,
                run,
                () -> archive.run("tier", source.toString()),
                RCLONE_UPLOAD + " " + source + " " + copy);

        ProcessBuilder cat = archive.command(dir, List.of("cat", backlog.name(), "--format", "raw"))
                .redirectOutput(Redirect.DISCARD);
        Path log = environment.logs.resolve("cat.log");
        compare(
                CAT,
                backlog,
                run,
                () -> new ChildProcess("coldlog cat", cat, log).awaitSuccess(),
                RCLONE_DOWNLOAD + " " + copy);
        check(cat, backlog);
    }

    private void compare(String measurement, Backlog backlog, int run, Timing.Work coldlog, String rclone)
            throws Exception {
        for (boolean isRclone : List.of(run % 2 == 0, run % 2 != 0)) {
            Timing.Work work = isRclone ? () -> Minio.rclone(List.of(rclone.split(" "))) : coldlog;
            Timing timing = Timing.of(backlog.logBytes(environment.snapshot), List.of(), work);
            results.add(measurement, isRclone ? Results.RCLONE : ColdlogBackend.NAME, timing.rate());
        }
    }

    /** Verifies the output of {@code cat}. This is not timed, since rclone's output is not verified either. */
    private void check(ProcessBuilder cat, Backlog backlog) throws IOException, InterruptedException {
        var expected = new CheckedOutputStream(OutputStream.nullOutputStream(), new CRC32C());
        for (Path log : backlog.logs(environment.snapshot)) {
            Files.copy(log, expected);
        }
        var actual = new CheckedOutputStream(OutputStream.nullOutputStream(), new CRC32C());
        Process process = cat.redirectOutput(Redirect.PIPE).start();
        try (InputStream out = process.getInputStream()) {
            out.transferTo(actual);
        }
        if (process.waitFor() != 0
                || actual.getChecksum().getValue() != expected.getChecksum().getValue()) {
            throw new AssertionError("the output of coldlog cat differs from the broker's segments");
        }
    }
}
