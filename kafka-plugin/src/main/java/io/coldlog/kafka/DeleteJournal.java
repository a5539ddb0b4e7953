package io.coldlog.kafka;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.file.StandardCopyOption.ATOMIC_MOVE;
import static java.util.stream.Collectors.joining;
import static java.util.stream.Collectors.toList;

import java.io.FileOutputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.stream.Stream;
import java.util.zip.CRC32C;
import org.apache.kafka.common.utils.Utils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Persists pending deletes across restarts, in a file in the first writable log directory. It is a plain file because
 * Kafka would treat a subdirectory as a partition.
 *
 * <p>Each line begins with its CRC-32C, so a torn or damaged line never deletes the wrong data. The file exists only
 * while a delete is pending. Writes use streams, since an interrupt closes a channel.
 */
final class DeleteJournal {
    private static final Logger LOG = LoggerFactory.getLogger(DeleteJournal.class);
    /** Kafka deletes thousands of segments in a row, so the appends after the first share an fsync. */
    private static final Duration SYNC_INTERVAL = Duration.ofMillis(100);

    private final List<Path> files;
    /** The file that was synced within the last {@link #SYNC_INTERVAL}, or null. */
    private Path recentlySynced;

    DeleteJournal(List<Path> logDirs, String fileName) {
        // The second name is used while the first cannot be read or written.
        files = new ArrayList<>(logDirs.stream()
                .flatMap(dir -> Stream.of(dir.resolve(fileName), dir.resolve(fileName + ".2")))
                .collect(toList()));
    }

    /** Reads the pending deletes from every log directory. Logs and skips damaged lines and unreadable files. */
    synchronized List<PendingDelete> read() {
        List<PendingDelete> deletes = new ArrayList<>();
        for (Path file : List.copyOf(files)) {
            try {
                for (String line : Files.readAllLines(file, ISO_8859_1)) {
                    parse(file, line, deletes);
                }
            } catch (NoSuchFileException nothingPending) {
                continue;
            } catch (IOException e) {
                LOG.error("Cannot read {}, so the deletes in it wait until the broker's next start", file, e);
                files.remove(file); // Rewriting the file would erase the unread deletes.
            }
        }
        return deletes;
    }

    private static void parse(Path file, String line, List<PendingDelete> deletes) {
        if (line.isEmpty()) {
            return;
        }
        try {
            String text = line.substring(line.indexOf(' ') + 1);
            if (!line.equals(withChecksum(text))) {
                throw new IllegalArgumentException("the checksum is wrong");
            }
            deletes.add(PendingDelete.parse(text));
        } catch (RuntimeException e) {
            LOG.error(
                    "Skipping the line \"{}\" of {}: {}. Run `coldlog gc` to find any data that this leaves in the archive.",
                    line,
                    file,
                    e.toString());
        }
    }

    /** Appends a delete. A failure is only logged, since the delete still runs unless the broker stops first. */
    synchronized void append(PendingDelete delete) {
        for (Path file : files) {
            // The leading line break ends any partial line left by a crash.
            try (var out = new FileOutputStream(file.toFile(), true)) {
                out.write(("\n" + withChecksum(delete.toLine())).getBytes(ISO_8859_1));
                if (!file.equals(recentlySynced)) {
                    out.getFD().sync();
                    Utils.flushDir(file.getParent());
                    recentlySynced = file;
                    Daemons.after(SYNC_INTERVAL, () -> syncLaterAppends(file));
                }
                return;
            } catch (IOException e) {
                LOG.error("Cannot record the delete of {} in {}: {}", delete, file, e.toString());
            }
        }
    }

    private synchronized void syncLaterAppends(Path file) {
        recentlySynced = null;
        if (Files.exists(file)) {
            try (var out = new FileOutputStream(file.toFile(), true)) {
                out.getFD().sync();
            } catch (IOException e) {
                LOG.error("Cannot sync {}, so a power failure could lose pending deletes: {}", file, e.toString());
            }
        }
    }

    /** Replaces the journal's contents with these deletes. If no log directory is writable, the old files stay. */
    synchronized void replace(Collection<PendingDelete> deletes) {
        Path written = null;
        if (!deletes.isEmpty()) {
            String text = deletes.stream()
                    .map(delete -> withChecksum(delete.toLine()))
                    .collect(joining("\n"));
            for (int i = 0; written == null && i < files.size(); i++) {
                written = write(files.get(i), text) ? files.get(i) : null;
            }
            if (written == null) {
                return;
            }
        }
        recentlySynced = null;
        for (Path file : files) {
            if (!file.equals(written)) {
                remove(file);
            }
        }
    }

    private static boolean write(Path file, String text) {
        Path temporary = file.resolveSibling(file.getFileName() + ".tmp");
        try (var out = new FileOutputStream(temporary.toFile())) {
            out.write(text.getBytes(ISO_8859_1));
            out.getFD().sync();
            Files.move(temporary, file, ATOMIC_MOVE);
            Utils.flushDir(file.getParent());
            return true;
        } catch (IOException e) {
            LOG.error("Cannot rewrite {}: {}", file, e.toString());
            return false;
        }
    }

    private static void remove(Path file) {
        try {
            if (Files.deleteIfExists(file)) {
                Utils.flushDir(file.getParent());
            }
        } catch (IOException e) {
            LOG.error("Cannot remove {}. Remove it before the broker's next start: {}", file, e.toString());
        }
    }

    private static String withChecksum(String text) {
        CRC32C crc = new CRC32C();
        crc.update(text.getBytes(ISO_8859_1));
        return String.format("%08x %s", crc.getValue(), text);
    }
}
