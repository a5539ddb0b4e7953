//! A partition directory that gets its name only once it is whole and durable. Every call blocks.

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
    PartitionId, Uuid,
    batch::Header,
    checkpoint,
    epochs::{EpochStart, Epochs},
};

/// Kafka's default. It cannot open a segment of 2 GiB.
const SEGMENT_BYTES: u64 = 1 << 30;

pub struct Draft {
    dir: PathBuf,
    target: PartitionId,
    /// The base offset and size of each.
    segments: Vec<(i64, u64)>,
    active: Option<BufWriter<File>>,
    epochs: Vec<EpochStart>,
    end: i64,
}

#[derive(Clone, Copy)]
pub struct Mark {
    segments: usize,
    last_size: u64,
    end: i64,
}

impl Draft {
    pub fn begin(log_dir: &Path, target: PartitionId, start: i64) -> Result<Self> {
        // A broker deletes a directory with such a name, so one that a kill leaves does no harm.
        let dir = log_dir.join(format!("coldlog-restore-{}.{:032x}-delete", target.number, runtime::random()));
        fs::create_dir_all(&dir).context(log_dir.display())?;
        Ok(Self { dir, target, segments: Vec::new(), active: None, epochs: Vec::new(), end: start })
    }

    pub fn offsets(&self) -> Range<i64> {
        self.segments.first().map_or(self.end, |(base, _)| *base)..self.end
    }

    pub fn has_room_for(&self, batch: &Header) -> bool {
        self.segments.last().is_some_and(|&(base, size)| {
            size + batch.size as u64 <= SEGMENT_BYTES && batch.last_offset - base <= i32::MAX.into()
        })
    }

    pub fn roll(&mut self, base: i64) -> Result<()> {
        self.close()?;
        let path = self.log(base);
        self.active = Some(BufWriter::with_capacity(1 << 20, File::create_new(&path).context(path.display())?));
        self.segments.push((base, 0));
        Ok(())
    }

    pub fn append(&mut self, header: &Header, batch: &[u8]) -> Result<()> {
        if let (Some(active), Some((_, size))) = (&mut self.active, self.segments.last_mut()) {
            active.write_all(batch).context(self.dir.display())?;
            *size += batch.len() as u64;
        }
        if header.leader_epoch > self.epochs.last().map_or(-1, |last| last.epoch) {
            self.epochs.push(EpochStart { epoch: header.leader_epoch, start: header.base_offset });
        }
        self.end = header.last_offset + 1;
        Ok(())
    }

    pub fn mark(&self) -> Mark {
        let last_size = self.segments.last().map_or(0, |(_, size)| *size);
        Mark { segments: self.segments.len(), last_size, end: self.end }
    }

    pub fn cut_back(&mut self, mark: Mark) -> Result<()> {
        self.close()?;
        for (base, _) in self.segments.split_off(mark.segments) {
            fs::remove_file(self.log(base)).context(self.dir.display())?;
        }
        if let Some((base, _)) = self.segments.pop() {
            let file = File::options().write(true).open(self.log(base));
            file.and_then(|file| file.set_len(mark.last_size).and(file.sync_all())).context(self.dir.display())?;
            self.segments.push((base, mark.last_size));
        }
        self.end = mark.end;
        Ok(())
    }

    /// Gives the size of the log.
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
        // A rename fails where a directory of that name has anything in it.
        let renamed = sync(&self.dir).and_then(|()| fs::rename(&self.dir, &name));
        renamed.and_then(|()| sync(&name.join(".."))).context(name.display())?;
        Ok(self.segments.iter().map(|(_, size)| size).sum())
    }

    fn close(&mut self) -> Result<()> {
        let Some(mut active) = self.active.take() else { return Ok(()) };
        active.flush().and_then(|()| active.get_ref().sync_all()).context(self.dir.display())
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let file = File::create_new(self.dir.join(name));
        file.and_then(|mut file| file.write_all(text.as_bytes()).and(file.sync_all())).context(self.dir.display())
    }

    fn log(&self, base: i64) -> PathBuf {
        self.dir.join(format!("{base:020}.log"))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _gone_if_published = fs::remove_dir_all(&self.dir);
    }
}
