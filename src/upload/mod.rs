//! Copies a segment into the archive.
//!
//! The order is `.log`, `.meta`, `.live`, a last look at the store, and only then the acknowledgement. The log is read
//! once. A copy that fails or is cancelled before `.live` removes what it wrote; a crash leaves that for `gc`.

mod activity;
mod attempt;
mod buffers;
mod log_dirs;
mod parts;
mod source;
pub mod tier;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::sync::Semaphore;
use twox_hash::XxHash3_128;

pub use activity::Activity;
pub use log_dirs::LogDirs;
pub use source::Source;

use self::{attempt::Attempt, buffers::Buffers};
use crate::{
    ambient::within,
    error::{Error, Kind, Result, bail},
    index::{Archive, Partition, View},
    kafka::{PartitionId, Uuid},
    metrics::Metrics,
    segment::{Description, Entry, IndexName, Meta, Origin, SegmentKey, layout},
    upkeep,
};

/// Stores sometimes lose an unfinished upload, and then it has to start again from the file.
const ATTEMPTS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct UploadSettings {
    pub slots: usize,
    pub timeout: Duration,
}

pub struct Upload {
    pub partition: Arc<Partition>,
    pub key: SegmentKey,
    pub origin: Origin,
    pub description: Description,
    /// The broker's word for it, which counts where the records have none.
    pub max_timestamp: i64,
    /// To fence older leaders with.
    pub leader_epoch: Option<i32>,
    /// Whether the log may stop short of the key's end.
    pub compacted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Copied {
    Stored,
    /// It was there already, or lies below the log start.
    Unneeded,
}

#[derive(Debug)]
pub struct Failure {
    pub error: Error,
    /// Unless this is set, another broker may already rely on the segment.
    pub certainly_not_indexed: bool,
}

pub struct Uploader {
    pub activity: Activity,
    archive: Arc<Archive>,
    settings: UploadSettings,
    slots: Semaphore,
    buffers: Arc<Buffers>,
    metrics: Arc<Metrics>,
}

/// The key of a segment whose broker gives it no id. The same offsets under the same epoch are the same segment.
pub fn derived_key(partition: &PartitionId, offsets: Range<i64>, last_epoch: i32) -> SegmentKey {
    let name = format!("{}/{}/{offsets:?}/{last_epoch}", partition.topic_id.hex(), partition.number);
    let id = Uuid(XxHash3_128::oneshot(name.as_bytes()).to_be_bytes());
    SegmentKey { start: offsets.start, end: offsets.end, last_epoch, id }
}

impl Uploader {
    pub fn new(archive: Arc<Archive>, settings: UploadSettings, metrics: Arc<Metrics>) -> Self {
        let slots = Semaphore::new(settings.slots);
        Self { activity: Activity::default(), archive, settings, slots, buffers: Arc::default(), metrics }
    }

    /// A source that could not be opened is passed in too, so that it fails and is reported like any other.
    pub async fn copy(&self, upload: &Upload, source: Result<Source>) -> Result<Copied, Failure> {
        let (partition, not_indexed) = (&upload.partition.id, AtomicBool::new(false));
        let copy = async {
            let _running = self.activity.begin(partition, upload.key.start)?;
            within(self.settings.timeout, self.copy_unless_there(upload, source, &not_indexed)).await
        };
        let copied =
            copy.await.map_err(|error| error.about(format_args!("{partition} from offset {}", upload.key.start)));
        self.activity.note(partition, copied.as_ref().err());
        copied.map_err(|error| Failure { error, certainly_not_indexed: not_indexed.into_inner() })
    }

    async fn copy_unless_there(
        &self,
        upload: &Upload,
        source: Result<Source>,
        not_indexed: &AtomicBool,
    ) -> Result<Copied> {
        let Upload { partition, key, origin, .. } = upload;
        let view = self.view_for(upload).await?;
        let existing = view.live().find(|entry| entry.key.id == key.id).copied();
        let expired = *origin != Origin::Plugin && Some(key.end) <= view.log_start();
        let deleted = view.is_gone(key);
        // Stored as epoch 0, it would pass for a record that an election replaced.
        let lacks_epochs = upload.leader_epoch.is_some()
            && upload.description.history.first().is_none()
            && view.live().any(|entry| entry.key.last_epoch > 0);
        drop(view);
        not_indexed.store(existing.is_none(), Ordering::Relaxed);
        let mut source = source?;
        if expired {
            return Ok(Copied::Unneeded);
        }
        if deleted {
            bail!(Refused, "segment {} was deleted, and its id cannot be used again", key.id);
        }

        if lacks_epochs {
            bail!(Invalid, "epochs is empty, but the partition was archived with leader epochs");
        }

        let _slot = self.slots.acquire().await.map_err(|error| Kind::Unavailable.because(error))?;
        let buffers = self.buffers.share();
        let mut known_checksum = None;
        if let Some(existing) = &existing {
            if (existing.key, existing.size) != (*key, source.size()) {
                return Err(other_bytes(&source, existing));
            }
            let meta = self.stored_meta(partition, existing).await?;
            known_checksum = meta.map(|meta| meta.crc32c);
            if known_checksum.is_some() && self.has_log(partition, existing).await? {
                let is_same = Some(parts::checksum(&mut source, upload, &buffers).await?) == known_checksum;
                return if is_same { Ok(Copied::Unneeded) } else { Err(other_bytes(&source, existing)) };
            }
            tracing::warn!(partition = %partition.id, offsets = ?key.offsets(), "replacing a damaged copy");
        }
        partition.begin().await?;
        let generation = existing.map_or(1, |existing| existing.generation + 1);
        let mut attempts = 1..ATTEMPTS;
        let (attempt, (entry, crc32c)) = loop {
            let attempt = Attempt::new(self.archive.default_store().clone(), upload, generation);
            match attempt.write(&mut source, &buffers).await {
                Ok(written) => break (attempt, written),
                Err(error) if error.kind != Kind::NotFound => return Err(error),
                Err(error) if attempts.next().is_none() || !source.rewind() => {
                    return Err(error.recast(Kind::Unavailable));
                }
                Err(error) => tracing::warn!(%error, "the store lost an upload; starting it again"),
            }
        };
        if let Some(existing) = existing.filter(|_| known_checksum.is_some_and(|known| known != crc32c)) {
            return Err(other_bytes(&source, &existing));
        }

        not_indexed.store(false, Ordering::Relaxed);
        attempt.keep();
        partition.record(IndexName::Live(entry)).await?;
        self.confirm(upload, &entry, crc32c, &source).await?;
        self.metrics.uploaded_bytes.inc_by(entry.size);
        tracing::debug!(partition = %partition.id, offsets = ?key.offsets(), bytes = entry.size, "archived");
        Ok(Copied::Stored)
    }

    async fn view_for(&self, upload: &Upload) -> Result<Arc<View>> {
        let partition = &upload.partition;
        // `tier` lists each partition once for all of its segments.
        let mut view = match upload.origin {
            Origin::Tier => partition.view().await?,
            _ => partition.view_for_writing(&upload.key).await?,
        };
        partition.check_not_deleted(&view)?;
        if let Some(leader_epoch) = upload.leader_epoch {
            view = partition.fence(view, leader_epoch).await?;
        }
        Ok(view)
    }

    /// A repeated call is acknowledged on the same terms as the first, so the objects have to be there.
    async fn is_intact(&self, partition: &Partition, entry: &Entry) -> Result<bool> {
        let (meta, has_log) = tokio::try_join!(self.stored_meta(partition, entry), self.has_log(partition, entry))?;
        Ok(meta.is_some() && has_log)
    }

    /// From the store, not the cache. None if it is missing or damaged.
    async fn stored_meta(&self, partition: &Partition, entry: &Entry) -> Result<Option<Meta>> {
        let bytes = self.archive.store(entry.store).await?.read(&layout::meta(&partition.id, entry)).await;
        match bytes.and_then(|bytes| Meta::decode(&bytes)) {
            Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
            meta => Ok(Some(meta?).filter(|meta| meta.entry == *entry)),
        }
    }

    async fn has_log(&self, partition: &Partition, entry: &Entry) -> Result<bool> {
        let (store, key) =
            (self.archive.store(entry.store).await?, layout::log(&partition.id, &entry.key, entry.attempt));
        match store.patience().retry(|| store.get(&key, Some(0..1))).await {
            Err(error) if error.kind == Kind::NotFound => Ok(false),
            download => Ok(download?.object_size == entry.stored_size),
        }
    }

    /// The store may have been swapped, or the id deleted or taken, while the copy ran.
    async fn confirm(&self, upload: &Upload, entry: &Entry, crc32c: u32, source: &Source) -> Result<()> {
        let (partition, key) = (&upload.partition, &upload.key);
        let listing = async {
            if upload.origin == Origin::Tier { Ok(partition.known()) } else { partition.view_of_segment(key).await }
        };
        let (_, view) = tokio::try_join!(self.archive.check(), listing)?;
        let mut rival = None;
        for copy in view.copies_of(key).iter().filter(|copy| *copy != entry) {
            if self
                .stored_meta(partition, copy)
                .await?
                .is_some_and(|meta| (copy.size, meta.crc32c) != (entry.size, crc32c))
            {
                rival = Some(copy);
            }
        }
        let error = match rival {
            _ if view.is_gone(key) => Kind::Refused.because(format!("segment {} was deleted during its copy", key.id)),
            Some(rival) => other_bytes(source, rival),
            None => return Ok(()),
        };
        upkeep::remove_copy(&self.archive, partition, entry).await?;
        Err(error)
    }
}

fn other_bytes(source: &Source, stored: &Entry) -> Error {
    let Entry { key: SegmentKey { id, start, end, .. }, size, .. } = stored;
    let stored = format!("offsets {start} to {} in {size} bytes", end - 1);
    Kind::Conflict.because(format!("{source}: segment id {id} is already stored with other bytes ({stored})"))
}
