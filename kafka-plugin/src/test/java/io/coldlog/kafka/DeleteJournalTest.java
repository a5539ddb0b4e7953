package io.coldlog.kafka;

import static io.coldlog.kafka.PluginFixture.SEGMENT;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.coldlog.kafka.PendingDelete.OfPartition;
import io.coldlog.kafka.PendingDelete.OfSegment;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Optional;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadataUpdate;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentState;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Tests that pending deletes survive in the journal despite damaged lines and failed log directories. */
class DeleteJournalTest {
    private static final PendingDelete DELETED = new OfPartition(SEGMENT.topicIdPartition(), true, 1234);
    private static final PendingDelete DISABLED = new OfPartition(SEGMENT.topicIdPartition(), false, 5678);

    @TempDir
    Path dir;

    @Test
    void everyKindOfDeleteIsReadBackAsItWasWritten() {
        var custom = SEGMENT.createWithUpdates(new RemoteLogSegmentMetadataUpdate(
                SEGMENT.remoteLogSegmentId(),
                9,
                Optional.of(new CustomMetadata(new byte[] {0, '\n', -1})),
                RemoteLogSegmentState.COPY_SEGMENT_FINISHED,
                1));
        List<PendingDelete> deletes = List.of(DELETED, DISABLED, new OfSegment(SEGMENT), new OfSegment(custom));
        deletes.forEach(journal(dir)::append);
        assertEquals(deletes, journal(dir).read());
    }

    @Test
    void aDamagedLineIsSkippedAndLaterLinesAreRead() throws IOException {
        journal(dir).append(DELETED);
        String line = Files.readString(dir.resolve("journal"));
        Files.writeString(dir.resolve("journal"), line.replace(" 3 ", " 4 ") + line.substring(0, line.length() - 1));
        journal(dir).append(DISABLED);
        assertEquals(List.of(DISABLED), journal(dir).read());
    }

    @Test
    void aFailedLogDirIsSkipped() throws IOException {
        Path failed = dir.resolve("failed");
        DeleteJournal journal = journal(failed, dir);
        journal.append(DELETED);
        journal.append(DISABLED);
        assertEquals(List.of(DELETED, DISABLED), journal.read());

        Files.createDirectory(failed);
        journal.replace(List.of(DISABLED));
        assertEquals(List.of(DISABLED), journal.read());
        journal.replace(List.of());
        assertFalse(Files.exists(failed.resolve("journal")));
    }

    @Test
    void aJournalThatCannotBeReadIsLeftAlone() throws IOException {
        Path unreadable = Files.createDirectory(dir.resolve("journal"));
        DeleteJournal journal = journal(dir);
        assertEquals(List.of(), journal.read());
        journal.append(DELETED);
        assertEquals(List.of(DELETED), journal(dir).read());
        journal.replace(List.of());
        assertTrue(Files.exists(unreadable));
    }

    private static DeleteJournal journal(Path... logDirs) {
        return new DeleteJournal(List.of(logDirs), "journal");
    }
}
