//! Uploads a segment to the archive.
//!
//! # Write order
//!
//! 1. The `.log` object, which holds the records. The log is validated while it is read, in a single pass.
//! 2. The `.meta` object, which describes the `.log`.
//! 3. The partition's facts, such as its log start, so that no reader sees records that the broker has deleted.
//! 4. The `.live` index entry, which makes the segment visible.
//! 5. The key filter, if the policy asks for one. A failure to write it does not fail the upload.
//!
//! The uploader then checks that the stores are still the archive's, and that the segment was not deleted or stored
//! with different bytes in the meantime. Only then does it acknowledge the upload.
//!
//! # Retries
//!
//! A caller may repeat an upload. The repeat succeeds without writing if the same bytes are stored, replaces a damaged
//! copy, and fails if the bytes differ. If the store loses an unfinished upload of a file, the uploader starts again
//! under new object names.
//!
//! # Cancellation and crashes
//!
//! An upload that fails or is cancelled before it writes `.meta` deletes its `.log`. After that point, or after a
//! crash, its objects stay in the store until `gc` removes them or a repair indexes them.

mod activity;
mod admission;
mod attempt;
mod log_dirs;
mod parts;
mod source;
pub mod tier;
mod timer;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub use activity::UploadActivity;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::with_timeout,
};
use coldlog_format::{
    kafka::{ClusterId, LeaderEpoch, Offset, PartitionId, Uuid},
    segment::{
        BlockEncoder, BrokerMetadata, Entry, IndexName, Origin, PartitionFact, SegmentKey, StoreId,
        filter::FilterBuilder,
    },
};
use coldlog_store::{BufferPool, UploadBuffers};
pub use log_dirs::LogDirs;
pub use source::LogSource;
use tokio::sync::Semaphore;
use twox_hash::XxHash3_128;

use self::{
    admission::UploadAdmission,
    attempt::{Attempt, AttemptContext, DamagedCopy, StoredCopy, UploadLost},
    timer::UploadTimer,
};
use crate::{
    control::Control,
    index::{Archive, BrokerState, IndexView, Partition, WriteRefusal},
    key_filter::write_filter,
    maintenance,
    metrics::{Metrics, Stage},
    rate_limit::RateLimits,
};

/// The maximum number of attempts at an upload, if the store keeps losing the unfinished upload.
const MAX_ATTEMPTS: usize = 3;
/// The longest time for which a key filter delays the acknowledgement of its segment.
const FILTER_TIMEOUT: Duration = Duration::from_secs(30);

/// The concurrency limit and the deadline of uploads.
#[derive(Clone, Debug, PartialEq)]
pub struct UploadSettings {
    /// The maximum number of uploads that transfer data at the same time.
    pub slots: usize,
    /// The deadline of one upload. Time spent waiting for a rate limit does not count.
    pub timeout: Duration,
}

/// A request to upload one segment.
pub struct UploadRequest {
    /// The partition that the segment belongs to.
    pub partition: Arc<Partition>,
    /// The segment's offsets, last leader epoch and id.
    pub key: SegmentKey,
    /// The kind of writer that uploads the segment.
    pub origin: Origin,
    /// The id of the broker's cluster, if it is known.
    pub cluster: Option<ClusterId>,
    /// Kafka's log start offset, if the plugin has reported it.
    pub log_start: Option<Offset>,
    /// The segment's leader epochs and index files.
    pub description: BrokerMetadata,
    /// The largest timestamp according to the broker. It is used if the records have no larger one.
    pub max_timestamp: i64,
    /// The uploading leader's epoch. If it is set, the upload fences leaders with earlier epochs.
    pub leader_epoch: Option<LeaderEpoch>,
    /// True if the topic is compacted, so that the last record may be before the end offset in the key.
    pub compacted: bool,
}

/// The result of a successful upload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UploadOutcome {
    /// The segment was written and indexed.
    Stored,
    /// Nothing was written, because the segment is already stored or is below the log start.
    Skipped,
}

/// The result of a failed upload.
#[derive(Debug)]
pub struct UploadFailure {
    /// The cause of the failure.
    pub error: Error,
    /// True if the segment cannot be in the index. If false, another broker may already rely on the segment.
    pub certainly_not_indexed: bool,
}

/// Uploads segments within the configured concurrency limit, rate limits and deadline.
pub struct Uploader {
    /// The running uploads and the failing partitions.
    pub activity: UploadActivity,
    archive: Arc<Archive>,
    settings: UploadSettings,
    slots: Semaphore,
    admission: UploadAdmission,
    control: Arc<Control>,
    buffers: Arc<BufferPool>,
    metrics: Arc<Metrics>,
}

/// Returns the key for a segment whose broker assigns no id. The id is a hash of the partition, the offsets and the
/// last leader epoch, so every replica derives the same key for the same segment.
pub fn derived_key(partition: &PartitionId, offsets: Range<Offset>, last_epoch: LeaderEpoch) -> SegmentKey {
    let name = format!("{}/{}/{offsets:?}/{last_epoch}", partition.topic_id.hex(), partition.number);
    let id = Uuid(XxHash3_128::oneshot(name.as_bytes()).to_be_bytes());
    SegmentKey { start: offsets.start, end: offsets.end, last_epoch, id }
}

impl Uploader {
    /// Creates an uploader.
    pub fn new(archive: Arc<Archive>, control: Arc<Control>, settings: UploadSettings, metrics: Arc<Metrics>) -> Self {
        let slots = Semaphore::new(settings.slots);
        let admission = UploadAdmission::new(settings.slots);
        let activity = UploadActivity::default();
        let buffers = Arc::default();
        Self { activity, archive, settings, slots, admission, control, buffers, metrics }
    }

    /// Uploads a segment, and records the result in the metrics and in the upload activity.
    ///
    /// `source` is a `Result` so that a failure to open the log is recorded like any other failed upload.
    pub async fn copy(
        &self,
        upload: &UploadRequest,
        source: Result<LogSource>,
    ) -> Result<UploadOutcome, UploadFailure> {
        let partition = &upload.partition.id;
        let not_indexed = AtomicBool::new(false);
        let copy = async {
            let timer = Arc::new(UploadTimer::start());
            let _running = self.activity.begin(partition, upload.key.start, timer.clone())?;
            timer
                .with_deadline(self.settings.timeout, self.upload_if_needed(upload, source, &timer, &not_indexed))
                .await
        };
        let copied =
            copy.await.map_err(|error| error.context(format_args!("{partition} from offset {}", upload.key.start)));
        let error = copied.as_ref().err();
        let is_streamed_next = upload.origin == Origin::Plugin
            && error.is_some_and(|error| error.source_as::<log_dirs::PathRefused>().is_some());
        if let Some(error) = error.filter(|_| !is_streamed_next) {
            self.metrics.record_error(Stage::Upload, Some(&partition.topic), error);
        }
        if !is_streamed_next && error.is_none_or(|error| error.kind != Kind::Deferred) {
            self.activity.record_result(partition, error);
        }
        copied.map_err(|error| UploadFailure { error, certainly_not_indexed: not_indexed.into_inner() })
    }

    async fn upload_if_needed(
        &self,
        upload: &UploadRequest,
        source: Result<LogSource>,
        timer: &UploadTimer,
        not_indexed: &AtomicBool,
    ) -> Result<UploadOutcome> {
        let UploadRequest { partition, key, .. } = upload;
        let mut view = self.load_view(upload).await?;
        not_indexed.store(find_existing(&view, upload).is_none(), Ordering::Relaxed);
        self.archive.admission.admit_writer(upload.cluster.as_ref()).await?;
        if let Some(leader_epoch) = upload.leader_epoch {
            view = partition.fence(view, leader_epoch).await?;
        }
        let existing = find_existing(&view, upload);
        if existing.is_none() && !self.archive.setup.policy(&partition.id.topic).enabled {
            bail!(Refused, "uploads of topic {} are disabled: its policy has enabled = false", partition.id.topic);
        }
        let is_limited = self.control.upload_limits(&partition.id, key.start) != RateLimits::NONE;
        let _permit =
            (is_limited && upload.origin != Origin::Tier).then(|| self.admission.admit(&partition.id)).transpose()?;
        let mut source = source?;
        if upload.origin != Origin::Plugin && view.facts().is_trimmed(key) {
            return Ok(UploadOutcome::Skipped);
        }
        check_against_index(&view, upload)?;
        let newest = view.live().next_back().copied();
        // A view that is held while another upload adds its name has to be copied.
        drop(view);
        self.check_has_policy(&partition.id, newest).await?;

        let _slot = self.slots.acquire().await.map_err(|error| Error::new(Kind::Unavailable, error))?;
        self.control.check_not_paused(&partition.id.topic)?;
        let buffers = self.buffers.for_upload();
        let mut known_checksum = None;
        if let Some(existing) = &existing {
            if (existing.key, existing.size) != (*key, source.size()) {
                return Err(conflict_error(&source, existing));
            }
            // A repeated upload gives the same guarantee as the first, so the stored objects must be checked.
            known_checksum = self.stored_checksum(partition, existing).await?;
            if known_checksum.is_some() && self.archive.objects.has_log(&partition.id, existing).await? {
                let is_same = Some(parts::checksum(&mut source, upload, &buffers).await?) == known_checksum;
                return if is_same { Ok(UploadOutcome::Skipped) } else { Err(conflict_error(&source, existing)) };
            }
            tracing::warn!(partition = %partition.id, offsets = ?key.offsets(), "replacing a damaged copy");
        }
        let generation = existing.map_or(1, |existing| existing.generation + 1);
        let replaces = existing.zip(known_checksum).map(|(entry, crc32c)| DamagedCopy { entry, crc32c });
        let context = AttemptContext { control: &self.control, timer, not_indexed };
        let (StoredCopy { entry, crc32c, cleaned_until, filter }, key_name) =
            self.write_data(upload, generation, replaces.as_ref(), &mut source, &buffers, context).await?;

        // The facts are written first, so that no reader sees records of this segment that the broker has deleted.
        partition.record_broker_state(&broker_state(upload, &source), Some(upload.origin)).await?;
        if let Some(offset) = cleaned_until.filter(|_| upload.origin == Origin::Plugin) {
            partition.record_fact(PartitionFact::KafkaCleaned(offset)).await?;
        }
        partition.record(IndexName::Live(entry)).await?;
        let notify = async {
            if upload.origin == Origin::Plugin {
                self.archive.notifications.publish_now().await;
            }
        };
        if let Some(filter) = filter {
            let limit = FILTER_TIMEOUT.min(self.settings.timeout.saturating_sub(timer.age()) / 2);
            if let Err(error) = with_timeout(limit, write_filter(partition, entry, filter, key_name)).await {
                tracing::warn!(
                    partition = %partition.id, offsets = ?key.offsets(), %error,
                    "cannot store a segment's key filter, so searches read the segment; `coldlog index` tries again"
                );
            }
        }
        tokio::join!(self.confirm(upload, &entry, crc32c, &source), notify).0?;
        self.metrics.record_upload(&partition.id.topic, entry.size);
        tracing::debug!(partition = %partition.id, offsets = ?key.offsets(), bytes = entry.size, "archived");
        Ok(UploadOutcome::Stored)
    }

    /// Refuses to add plaintext to an encrypted partition when no policy is loaded. Writer admission normally refuses
    /// such a writer, but only once the archive has recorded that it requires topic rules.
    async fn check_has_policy(&self, id: &PartitionId, newest: Option<Entry>) -> Result<()> {
        let setup = self.archive.setup.current();
        let has_no_policy = setup.keys.0.is_empty() && setup.policies.rules.is_empty();
        if let Some(newest) = newest.filter(|newest| has_no_policy && newest.stored_size != newest.size)
            && self.archive.objects.valid_envelope(id, &newest).await?.is_some_and(|envelope| envelope.is_encrypted())
        {
            bail!(
                Refused,
                "refusing to upload plaintext: the partition's last segment is encrypted, but no policy is loaded. Pass \
                 --config instead of --store"
            );
        }
        Ok(())
    }

    /// Writes the `.log` and `.meta` objects, with the store, compression and key of the topic's current policy.
    /// Also returns the name of that key.
    async fn write_data(
        &self,
        upload: &UploadRequest,
        generation: u32,
        replaces: Option<&DamagedCopy>,
        source: &mut LogSource,
        buffers: &UploadBuffers,
        context: AttemptContext<'_>,
    ) -> Result<(StoredCopy, Option<String>)> {
        let setup = self.archive.setup.current();
        let id = &upload.partition.id;
        let policy = self.archive.setup.policy(&id.topic);
        let target = setup.store_named(&policy.store)?;
        let identify = async {
            match target.known_id() {
                Some(StoreId::DEFAULT) => Ok(StoreId::DEFAULT),
                // Earlier steps have checked only the default store's marker.
                _ => self.archive.stores.check_marker_of(target).await,
            }
        };
        if let Some(name) = &policy.encryption_key {
            self.archive.admit_key(&setup, name).await?;
        }
        let (store_id, ()) = tokio::try_join!(identify, upload.partition.ensure_marker())?;
        let mut retries = 1..MAX_ATTEMPTS;
        loop {
            let mut encoder = BlockEncoder::new(policy.zstd)?;
            if let Some(name) = &policy.encryption_key {
                encoder = encoder.with_encryption(&setup.keys, name, id, &upload.key, source.size())?;
            }
            let attempt = Attempt::new(target.store.clone(), store_id, upload, generation);
            let filter = (!policy.indexed.is_empty()).then(|| FilterBuilder::new(policy.indexed.clone()));
            match attempt.write(source, encoder, filter, replaces, buffers, context).await {
                Ok(written) => return Ok((written, policy.encryption_key)),
                Err(error) if error.source_as::<UploadLost>().is_none() => return Err(error),
                Err(error) if retries.next().is_none() || !source.rewind() => return Err(error),
                Err(error) => tracing::warn!(%error, "the store lost an unfinished upload; retrying it"),
            }
        }
    }

    /// Returns the partition's index, or fails if the partition was deleted.
    async fn load_view(&self, upload: &UploadRequest) -> Result<Arc<IndexView>> {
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

    /// Returns the CRC-32C of a stored copy's original log, or `None` if its `.meta` is missing or damaged.
    async fn stored_checksum(&self, partition: &Partition, entry: &Entry) -> Result<Option<u32>> {
        let Some(envelope) = self.archive.objects.valid_envelope(&partition.id, entry).await? else { return Ok(None) };
        Ok(Some(envelope.unpack(&partition.id, &self.archive.setup.current().keys)?.crc32c))
    }

    /// Checks that the stores were not replaced during the upload, and that the segment was neither deleted nor stored
    /// with different bytes. In the last two cases it removes the new copy.
    async fn confirm(&self, upload: &UploadRequest, entry: &Entry, crc32c: u32, source: &LogSource) -> Result<()> {
        let partition = &upload.partition;
        let key = &upload.key;
        let listing = async {
            let view = match upload.origin {
                Origin::Tier => partition.cached_view(),
                _ => partition.view_of_segment(key).await?,
            };
            Ok((view.copies_of(key).to_vec(), view.has_tombstone(key)))
        };
        let data_store = async {
            if entry.store == StoreId::DEFAULT {
                Ok(())
            } else {
                self.archive.stores.get_checked(entry.store).await.map(drop)
            }
        };
        let (_, (), (copies, has_tombstone)) =
            tokio::try_join!(self.archive.stores.check_marker(), data_store, listing)?;
        let mut conflicting = None;
        for copy in copies.iter().filter(|copy| *copy != entry) {
            if self
                .stored_checksum(partition, copy)
                .await?
                .is_some_and(|other| (copy.size, other) != (entry.size, crc32c))
            {
                conflicting = Some(copy);
            }
        }
        let error = match conflicting {
            _ if has_tombstone => deleted_error(format!("segment {} was deleted during its upload", key.id)),
            Some(conflicting) => conflict_error(source, conflicting),
            None => return Ok(()),
        };
        maintenance::remove_copy(&self.archive, partition, entry).await?;
        Err(error)
    }
}

/// Returns the live segment that has the upload's segment id.
fn find_existing(view: &IndexView, upload: &UploadRequest) -> Option<Entry> {
    let has_id = |entry: &&Entry| entry.key.id == upload.key.id;
    let existing = match upload.origin {
        Origin::Plugin => view.copies().iter().filter(has_id).find_map(|copy| view.get(&copy.key)),
        // These ids are derived from the offsets, so a segment that starts elsewhere has another id.
        Origin::Api | Origin::Tier => view.live_starting_at(upload.key.start).find(has_id),
    };
    existing.copied()
}

/// Returns the epoch history and the log start that the upload reveals about its broker.
fn broker_state(upload: &UploadRequest, source: &LogSource) -> BrokerState {
    let history = upload.description.history.clone();
    let implied_start = source.first_batch().and_then(|batch| BrokerState::log_start_after(&history, batch));
    BrokerState {
        log_start: upload.log_start.max(implied_start).filter(|_| upload.origin == Origin::Plugin),
        ..BrokerState::from_history(history)
    }
}

/// Refuses a deleted segment, and a segment without leader epochs in a partition that has them.
fn check_against_index(view: &IndexView, upload: &UploadRequest) -> Result<()> {
    if view.has_tombstone(&upload.key) {
        return Err(deleted_error(format!("segment {} was deleted, and its id cannot be used again", upload.key.id)));
    }
    // A segment without epochs would be stored under epoch 0, and readers would treat it as replaced by a later
    // election.
    let lacks_epochs = upload.origin == Origin::Api && upload.description.history.first().is_none();
    if lacks_epochs && view.live().any(|entry| entry.key.last_epoch > LeaderEpoch::ZERO) {
        bail!(Invalid, "epochs is empty, but the partition was archived with leader epochs; send the segment's epochs");
    }
    Ok(())
}

fn deleted_error(message: String) -> Error {
    Error::new(Kind::Refused, message).with_source(WriteRefusal::Deleted)
}

fn conflict_error(source: &LogSource, stored: &Entry) -> Error {
    let Entry { key: SegmentKey { id, start, end, .. }, size, .. } = stored;
    let stored = format!("offsets {start} to {} in {size} bytes", *end - 1);
    Error::new(Kind::Conflict, format!("{source}: segment id {id} is already stored with other bytes ({stored})"))
}
