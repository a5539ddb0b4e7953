//! Copies a segment into the archive.
//!
//! The order is `.log`, `.meta`, `.live`, a last look at the store, and only then the acknowledgement. The log is read
//! once. A copy that fails or is cancelled before `.meta` removes its `.log`; anything else is left for `gc`.

mod activity;
mod attempt;
mod clock;
mod log_dirs;
mod parts;
mod seats;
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

pub use activity::Activity;
use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::{
    kafka::{ClusterId, PartitionId, Uuid},
    segment::{Description, Entry, IndexName, Origin, PartitionFact, Sealer, SegmentKey, StoreId},
};
use coldlog_store::{Buffers, Share};
pub use log_dirs::LogDirs;
pub use source::Source;
use tokio::sync::Semaphore;
use twox_hash::XxHash3_128;

use self::{
    attempt::{Attempt, Context, DamagedCopy, UploadLost, Written},
    clock::Clock,
    seats::Seats,
};
use crate::{
    control::{Control, Limits},
    index::{Archive, BrokerState, Hints, Partition, View, WriteRefusal},
    maintenance,
    metrics::{Metrics, Stage},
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
    /// The broker's cluster, if that is known.
    pub cluster: Option<ClusterId>,
    /// Kafka's log start, if the plugin's broker has made it known.
    pub log_start: Option<i64>,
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
    hints: Arc<Hints>,
    settings: UploadSettings,
    slots: Semaphore,
    seats: Seats,
    control: Arc<Control>,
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
    pub fn new(
        archive: Arc<Archive>,
        hints: Arc<Hints>,
        control: Arc<Control>,
        settings: UploadSettings,
        metrics: Arc<Metrics>,
    ) -> Self {
        let slots = Semaphore::new(settings.slots);
        let seats = Seats::new(settings.slots);
        let activity = Activity::default();
        let buffers = Arc::default();
        Self { activity, archive, hints, settings, slots, seats, control, buffers, metrics }
    }

    /// A source that could not be opened is passed in too, so that it fails and is reported like any other.
    pub async fn copy(&self, upload: &Upload, source: Result<Source>) -> Result<Copied, Failure> {
        let partition = &upload.partition.id;
        let not_indexed = AtomicBool::new(false);
        let copy = async {
            let clock = Arc::new(Clock::start());
            let _running = self.activity.begin(partition, upload.key.start, clock.clone())?;
            clock.within(self.settings.timeout, self.copy_unless_there(upload, source, &clock, &not_indexed)).await
        };
        let copied =
            copy.await.map_err(|error| error.context(format_args!("{partition} from offset {}", upload.key.start)));
        let error = copied.as_ref().err();
        error.inspect(|error| self.metrics.note_error(Stage::Upload, Some(&partition.topic), error));
        if error.is_none_or(|error| error.kind != Kind::Deferred) {
            self.activity.note(partition, error);
        }
        copied.map_err(|error| Failure { error, certainly_not_indexed: not_indexed.into_inner() })
    }

    async fn copy_unless_there(
        &self,
        upload: &Upload,
        source: Result<Source>,
        clock: &Clock,
        not_indexed: &AtomicBool,
    ) -> Result<Copied> {
        let Upload { partition, key, .. } = upload;
        let mut view = self.view_for(upload).await?;
        let find_existing = |view: &View| view.live().find(|entry| entry.key.id == key.id).copied();
        not_indexed.store(find_existing(&view).is_none(), Ordering::Relaxed);
        self.archive.admit_writer(upload.cluster.as_ref()).await?;
        if let Some(leader_epoch) = upload.leader_epoch {
            view = partition.fence(view, leader_epoch).await?;
        }
        let existing = find_existing(&view);
        if existing.is_none() && !self.archive.policy(&partition.id.topic).enabled {
            bail!(Refused, "the policy of topic {} says enabled = false", partition.id.topic);
        }
        let is_limited = self.control.upload_limits(&partition.id, key.start) != Limits::NONE;
        let _seat =
            (is_limited && upload.origin != Origin::Tier).then(|| self.seats.take(&partition.id)).transpose()?;
        let mut source = source?;
        if upload.origin != Origin::Plugin && view.facts().is_trimmed(key) {
            return Ok(Copied::Unneeded);
        }
        check_against(&view, upload)?;
        self.check_has_policy(&partition.id, &view).await?;
        drop(view);

        let _slot = self.slots.acquire().await.map_err(|error| Error::new(Kind::Unavailable, error))?;
        self.control.check_not_paused(&partition.id.topic)?;
        let buffers = self.buffers.share();
        let mut known_checksum = None;
        if let Some(existing) = &existing {
            if (existing.key, existing.size) != (*key, source.size()) {
                return Err(other_bytes(&source, existing));
            }
            // A repeated call is acknowledged on the same terms as the first, so the objects have to be there.
            known_checksum = self.stored_checksum(partition, existing).await?;
            if known_checksum.is_some() && self.archive.has_log(&partition.id, existing).await? {
                let is_same = Some(parts::checksum(&mut source, upload, &buffers).await?) == known_checksum;
                return if is_same { Ok(Copied::Unneeded) } else { Err(other_bytes(&source, existing)) };
            }
            tracing::warn!(partition = %partition.id, offsets = ?key.offsets(), "replacing a damaged copy");
        }
        let generation = existing.map_or(1, |existing| existing.generation + 1);
        let replaces = existing.zip(known_checksum).map(|(entry, crc32c)| DamagedCopy { entry, crc32c });
        let context = Context { control: &self.control, clock, not_indexed };
        let Written { entry, crc32c, cleaned_until } =
            self.write_data(upload, generation, replaces.as_ref(), &mut source, &buffers, context).await?;

        // The facts come first, so that no reader sees the segment's erased records.
        partition.record_broker_state(&broker_state(upload, &source), Some(upload.origin)).await?;
        if let Some(offset) = cleaned_until.filter(|_| upload.origin == Origin::Plugin) {
            partition.record_fact(PartitionFact::KafkaCleaned(offset)).await?;
        }
        partition.record(IndexName::Live(entry)).await?;
        let hint = async {
            if upload.origin == Origin::Plugin {
                self.hints.tell(&partition.id).await;
            }
        };
        tokio::join!(self.confirm(upload, &entry, crc32c, &source), hint).0?;
        self.metrics.note_upload(&partition.id.topic, entry.size);
        tracing::debug!(partition = %partition.id, offsets = ?key.offsets(), bytes = entry.size, "archived");
        Ok(Copied::Stored)
    }

    /// Protects an encrypted partition in an archive that does not yet know that it needs a policy.
    async fn check_has_policy(&self, id: &PartitionId, view: &View) -> Result<()> {
        let setup = self.archive.setup();
        let is_bare = setup.keys.0.is_empty() && setup.policies.rules.is_empty();
        if let Some(newest) = view.live().next_back().filter(|newest| is_bare && newest.stored_size != newest.size)
            && self.archive.sound_envelope(id, newest).await?.is_some_and(|envelope| envelope.is_encrypted())
        {
            bail!(Refused, "its last segment is encrypted, but no policy is loaded. Pass --config instead of --store");
        }
        Ok(())
    }

    /// Where and how the topic's policy says, as it stands now.
    async fn write_data(
        &self,
        upload: &Upload,
        generation: u32,
        replaces: Option<&DamagedCopy>,
        source: &mut Source,
        buffers: &Share,
        context: Context<'_>,
    ) -> Result<Written> {
        let setup = self.archive.setup();
        let id = &upload.partition.id;
        let policy = self.archive.policy(&id.topic);
        let site = setup.site(&policy.store)?;
        let identify = async {
            match site.known_id() {
                Some(StoreId::DEFAULT) => Ok(StoreId::DEFAULT),
                // Nothing else looks at a further store before it is in the index.
                _ => self.archive.check_site(site).await,
            }
        };
        if let Some(name) = &policy.encryption_key {
            self.archive.admit_key(&setup, name).await?;
        }
        let (store_id, ()) = tokio::try_join!(identify, upload.partition.begin())?;
        let mut attempts = 1..ATTEMPTS;
        loop {
            let mut sealer = Sealer::new(policy.zstd)?;
            if let Some(name) = &policy.encryption_key {
                sealer = sealer.encrypting(&setup.keys, name, id, &upload.key, source.size())?;
            }
            let attempt = Attempt::new(site.store.clone(), store_id, upload, generation);
            match attempt.write(source, sealer, replaces, buffers, context).await {
                Ok(written) => return Ok(written),
                Err(error) if error.source_as::<UploadLost>().is_none() => return Err(error),
                Err(error) if attempts.next().is_none() || !source.rewind() => return Err(error),
                Err(error) => tracing::warn!(%error, "the store lost an upload; starting it again"),
            }
        }
    }

    async fn view_for(&self, upload: &Upload) -> Result<Arc<View>> {
        let partition = &upload.partition;
        // `tier` lists each partition once for all of its segments.
        let view = match upload.origin {
            Origin::Tier => partition.view().await?,
            _ => partition.view_for_writing(&upload.key).await?,
        };
        partition.check_not_deleted(&view)?;
        if upload.origin == Origin::Plugin && view.is_deleted_by_kafka() {
            return Err(deleted_error(format!("{} with topic id {} was deleted", partition.id, partition.id.topic_id)));
        }
        Ok(view)
    }

    /// None if the `.meta` is missing or damaged.
    async fn stored_checksum(&self, partition: &Partition, entry: &Entry) -> Result<Option<u32>> {
        let Some(envelope) = self.archive.sound_envelope(&partition.id, entry).await? else { return Ok(None) };
        Ok(Some(envelope.open(&partition.id, &self.archive.setup().keys)?.crc32c))
    }

    /// The store may have been swapped, or the id deleted or taken, while the copy ran.
    async fn confirm(&self, upload: &Upload, entry: &Entry, crc32c: u32, source: &Source) -> Result<()> {
        let partition = &upload.partition;
        let key = &upload.key;
        let listing = async {
            if upload.origin == Origin::Tier { Ok(partition.known()) } else { partition.view_of_segment(key).await }
        };
        let data_store = async {
            if entry.store == StoreId::DEFAULT {
                Ok(())
            } else {
                self.archive.checked_store(entry.store).await.map(drop)
            }
        };
        let (_, (), view) = tokio::try_join!(self.archive.check(), data_store, listing)?;
        let mut rival = None;
        for copy in view.copies_of(key).iter().filter(|copy| *copy != entry) {
            if self
                .stored_checksum(partition, copy)
                .await?
                .is_some_and(|other| (copy.size, other) != (entry.size, crc32c))
            {
                rival = Some(copy);
            }
        }
        let error = match rival {
            _ if view.is_gone(key) => deleted_error(format!("segment {} was deleted during its copy", key.id)),
            Some(rival) => other_bytes(source, rival),
            None => return Ok(()),
        };
        maintenance::remove_copy(&self.archive, partition, entry).await?;
        Err(error)
    }
}

fn broker_state(upload: &Upload, source: &Source) -> BrokerState {
    let history = upload.description.history.clone();
    let proven = source.first_batch().and_then(|batch| BrokerState::log_start_after(&history, batch));
    BrokerState {
        log_start: upload.log_start.max(proven).filter(|_| upload.origin == Origin::Plugin),
        ..BrokerState::of(history)
    }
}

fn check_against(view: &View, upload: &Upload) -> Result<()> {
    if view.is_gone(&upload.key) {
        return Err(deleted_error(format!("segment {} was deleted, and its id cannot be used again", upload.key.id)));
    }
    // Stored as epoch 0, it would pass for records that an election replaced.
    let lacks_epochs = upload.origin == Origin::Api && upload.description.history.first().is_none();
    if lacks_epochs && view.live().any(|entry| entry.key.last_epoch > 0) {
        bail!(Invalid, "epochs is empty, but the partition was archived with leader epochs");
    }
    Ok(())
}

fn deleted_error(message: String) -> Error {
    Error::new(Kind::Refused, message).with_source(WriteRefusal::Deleted)
}

fn other_bytes(source: &Source, stored: &Entry) -> Error {
    let Entry { key: SegmentKey { id, start, end, .. }, size, .. } = stored;
    let stored = format!("offsets {start} to {} in {size} bytes", end - 1);
    Error::new(Kind::Conflict, format!("{source}: segment id {id} is already stored with other bytes ({stored})"))
}
