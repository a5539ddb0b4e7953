//! Writes a partition directory under a temporary name, and renames it once it is complete and durable. Every function
//! here blocks.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use coldlog_common::{
    error::{Context, Result},
    runtime,
};
use coldlog_format::kafka::{
    LeaderEpoch, Offset, PartitionId, Uuid,
    batch::Header,
    checkpoint,
    epochs::{EpochStart, Epochs},
};

/// The maximum size of a segment file, which is Kafka's default. Kafka cannot open a segment of 2 GiB.
const SEGMENT_BYTES: u64 = 1 << 30;

/// A partition directory that is being written. Dropping it before it is published deletes it.
pub struct StagedDir {
    dir: PathBuf,
    target: PartitionId,
    segments: Vec<StagedSegment>,
    active: Option<BufWriter<File>>,
    epochs: Vec<EpochStart>,
    /// The offset after the last appended record.
    end: Offset,
}

struct StagedSegment {
    base: Offset,
    size: u64,
}

/// A position in the log, to which it can be truncated later.
#[derive(Clone, Copy)]
pub struct Savepoint {
    segments: usize,
    last_size: u64,
    end: Offset,
}

impl StagedDir {
    /// Creates the temporary directory for a log that starts at offset `start`.
    pub fn begin(log_dir: &Path, target: PartitionId, start: Offset) -> Result<Self> {
        // A broker deletes directories whose name ends in `-delete`, so one that a crash leaves behind is harmless.
        let dir = log_dir.join(format!("coldlog-restore-{}.{:032x}-delete", target.number, runtime::random()));
        fs::create_dir_all(&dir).context(log_dir.display())?;
        Ok(Self { dir, target, segments: Vec::new(), active: None, epochs: Vec::new(), end: start })
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.segments.first().map_or(self.end, |first| first.base)..self.end
    }

    /// Returns true if the active segment can take this batch without exceeding Kafka's size and offset limits.
    pub fn can_append(&self, batch: &Header) -> bool {
        self.segments.last().is_some_and(|&StagedSegment { base, size }| {
            size + batch.size as u64 <= SEGMENT_BYTES && batch.last_offset - base <= i32::MAX.into()
        })
    }

    /// Closes the active segment, and starts a new one with this base offset.
    pub fn roll(&mut self, base: Offset) -> Result<()> {
        self.close()?;
        let path = self.log_path(base);
        self.active = Some(BufWriter::with_capacity(1 << 20, File::create_new(&path).context(path.display())?));
        self.segments.push(StagedSegment { base, size: 0 });
        Ok(())
    }

    pub fn append(&mut self, header: &Header, batch: &[u8]) -> Result<()> {
        if let (Some(active), Some(StagedSegment { size, .. })) = (&mut self.active, self.segments.last_mut()) {
            active.write_all(batch).context(self.dir.display())?;
            *size += batch.len() as u64;
        }
        if header.leader_epoch > self.epochs.last().map_or(LeaderEpoch::NONE, |last| last.epoch) {
            self.epochs.push(EpochStart { epoch: header.leader_epoch, start: header.base_offset });
        }
        self.end = header.last_offset + 1;
        Ok(())
    }

    /// Returns the current end of the log.
    pub fn savepoint(&self) -> Savepoint {
        let last_size = self.segments.last().map_or(0, |last| last.size);
        Savepoint { segments: self.segments.len(), last_size, end: self.end }
    }

    /// Removes everything that was appended after `savepoint`.
    pub fn truncate_to(&mut self, savepoint: Savepoint) -> Result<()> {
        self.close()?;
        for StagedSegment { base, .. } in self.segments.split_off(savepoint.segments) {
            fs::remove_file(self.log_path(base)).context(self.dir.display())?;
        }
        if let Some(StagedSegment { base, .. }) = self.segments.pop() {
            let file = File::options().write(true).open(self.log_path(base));
            file.and_then(|file| file.set_len(savepoint.last_size).and(file.sync_all())).context(self.dir.display())?;
            self.segments.push(StagedSegment { base, size: savepoint.last_size });
        }
        self.end = savepoint.end;
        Ok(())
    }

    /// Writes the metadata files, gives the directory its final name, and returns the size of the log.
    pub fn publish(mut self) -> Result<u64> {
        if self.segments.is_empty() {
            self.roll(self.end)?;
        }
        self.close()?;
        let epochs = Epochs::new(self.epochs.iter().copied())?.before(self.end);
        self.write("leader-epoch-checkpoint", &checkpoint::encode_leader_epochs(&epochs))?;
        if self.target.topic_id != Uuid::ZERO {
            self.write("partition.metadata", &format!("version: 0\ntopic_id: {}", self.target.topic_id))?;
        }
        let sync = |dir: &Path| File::open(dir)?.sync_all();
        let name = self.dir.with_file_name(self.target.to_string());
        // The rename fails if a directory with that name exists and is not empty.
        let renamed = sync(&self.dir).and_then(|()| fs::rename(&self.dir, &name));
        renamed.and_then(|()| sync(&name.join(".."))).context(name.display())?;
        Ok(self.segments.iter().map(|segment| segment.size).sum())
    }

    fn close(&mut self) -> Result<()> {
        let Some(mut active) = self.active.take() else { return Ok(()) };
        active.flush().and_then(|()| active.get_ref().sync_all()).context(self.dir.display())
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let file = File::create_new(self.dir.join(name));
        file.and_then(|mut file| file.write_all(text.as_bytes()).and(file.sync_all())).context(self.dir.display())
    }

    fn log_path(&self, base: Offset) -> PathBuf {
        self.dir.join(format!("{base:020}.log"))
    }
}

impl Drop for StagedDir {
    fn drop(&mut self) {
        // After `publish`, the temporary directory no longer exists.
        let _ = fs::remove_dir_all(&self.dir);
    }
}
