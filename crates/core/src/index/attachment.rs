//! Lets a restored partition serve the segments that Kafka tiered for the partition that it was restored from.
//!
//! Nothing is copied. The restored partition's view gets one entry for each such segment, under another id and under
//! leader epoch 0, at which a new topic begins. Reads of that entry go to the earlier partition.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, PartitionId, Uuid, epochs::Epochs},
    segment::{DeleteReason, Entry, IndexName, LogStart, Origin, PartitionFact, SegmentKey, layout},
};
use futures::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};

use super::{IndexView, Partition, Visibility};

/// The stored description of a partition's attached history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    /// The URL of the archive that has the earlier partition, if that is another archive.
    pub archive: Option<String>,
    /// The id of the earlier topic, which has the same name.
    pub topic_id: Uuid,
    /// The attached offsets. They end where a segment ends.
    pub offsets: Range<Offset>,
    /// The earlier partition's leader epochs, which tell its segments from those that an election replaced.
    pub history: Epochs,
    /// The producers whose transaction is open at the end of the attached offsets, and is aborted afterward.
    pub aborted_producers: BTreeSet<i64>,
}

/// An attachment, with the partition that it refers to.
pub struct AttachedHistory {
    /// The stored description.
    pub attachment: Attachment,
    /// The earlier partition.
    pub source: Arc<Partition>,
}

impl IndexView {
    /// Returns the plugin's segments that agree with the epoch history up to their end.
    fn tiered_under<'a>(&'a self, history: &'a Epochs) -> impl Iterator<Item = &'a Entry> {
        let agrees = |entry: &&Entry| history.epoch_at(entry.key.end - 1) == Some(entry.key.last_epoch);
        self.plugin_segments().filter(agrees).filter(|_| !self.is_deleted() && !self.is_deleted_by_kafka())
    }

    /// Returns a view of only the plugin's segments that end inside `offsets`, under this epoch history.
    pub fn only_tiered(&self, history: &Epochs, offsets: Range<Offset>) -> Self {
        let is_inside = |entry: &&Entry| offsets.start < entry.key.end && entry.key.end <= offsets.end;
        Self::from_names(self.tiered_under(history).filter(is_inside).copied().map(IndexName::Live))
    }

    /// Returns the first offset of the plugin's segments under this epoch history.
    pub fn first_tiered(&self, history: &Epochs) -> Option<Offset> {
        self.tiered_under(history).next().map(|entry| entry.key.start)
    }

    /// Returns how far into `offsets` whole segments of the plugin reach without a gap, under this epoch history.
    pub fn tiered_until(&self, history: &Epochs, offsets: Range<Offset>) -> Offset {
        let inside = self.tiered_under(history).filter(|entry| entry.key.end <= offsets.end);
        inside.fold(offsets.start, |end, entry| if entry.key.start <= end { end.max(entry.key.end) } else { end })
    }
}

impl Partition {
    /// Attaches an earlier partition's history. Repeating the call with the same attachment succeeds.
    pub async fn attach(self: &Arc<Self>, attachment: &Attachment) -> Result<()> {
        self.ensure_marker().await?;
        let json = serde_json::to_vec(attachment).map_err(|error| Error::new(Kind::Invalid, error))?;
        self.archive.stores.default_store().put(&layout::attachment(&self.id), json.into()).await?;
        // The first attached segment may begin with records that Kafka had deleted.
        if attachment.offsets.start > Offset::ZERO {
            let start = LogStart { offset: attachment.offsets.start, epoch: LeaderEpoch::ZERO };
            self.record_fact(PartitionFact::KafkaStart(start)).await?;
        }
        self.record_fact(PartitionFact::Attached).await
    }

    /// Returns the partition's attached history, if a listing has found one.
    pub fn attached_history(&self) -> Option<&AttachedHistory> {
        self.attached.get()
    }

    /// Returns the earlier partition and its segment that an attached key stands for, unless that segment is deleted.
    pub fn attached_source(&self, key: &SegmentKey) -> Option<(Arc<Partition>, SegmentKey)> {
        let source = &self.attached_history()?.source;
        let view = source.cached_view();
        let found = view.live_starting_at(key.start).find(|entry| entry.key.attached_to(self.id.topic_id) == *key)?;
        Some((source.clone(), found.key))
    }

    /// Returns the first offset of a clone that its source has not deleted, according to the last listing. Returns
    /// `None` if the partition is no clone.
    pub fn start_of_clone(&self) -> Option<Offset> {
        let attachment = self.attached_history().map(|it| &it.attachment).filter(|it| it.archive.is_some())?;
        let first = self.cached_view().live().map(|entry| entry.key).find(SegmentKey::is_attached);
        Some(first.map_or(attachment.offsets.end, |key| key.start))
    }

    /// Lists the earlier partition, and returns the entries to add to this view. The future is boxed because the
    /// earlier partition may have an attachment too.
    pub(super) fn attached_names<'a>(&'a self, view: &'a IndexView) -> BoxFuture<'a, Result<Vec<IndexName>>> {
        async move {
            if !view.has_attachment() || view.is_deleted() || view.is_deleted_by_kafka() {
                return Ok(Vec::new());
            }
            let attachment = match self.attached_history() {
                Some(attached) => attached.attachment.clone(),
                None => self.read_attachment().await?,
            };
            // A clone must outlive its source once Kafka has deleted the attached records.
            let end = LogStart { offset: attachment.offsets.end, epoch: LeaderEpoch::ZERO };
            if attachment.archive.is_some() && view.facts().kafka_starts().iter().any(|start| start.includes(&end)) {
                return Ok(Vec::new());
            }
            let AttachedHistory { attachment, source } =
                self.attached.get_or_try_init(|| self.open_source(attachment)).await?;
            let source_view = source.confirmed_view().await.context("the topic that this one was restored from")?;
            if source_view.since_ms().is_none() {
                bail!(DataLoss, "{} was restored from topic id {}, which is not archived", self.id, source.id.topic_id);
            }
            let attach = |entry: &Entry| Entry {
                key: entry.key.attached_to(self.id.topic_id),
                first_epoch: LeaderEpoch::ZERO,
                // A transaction in the segment may be aborted in a later one.
                has_aborts: true,
                ..*entry
            };
            // Without these segments, Kafka would move its log start past them for good.
            let is_missed = |entry: &&Entry| {
                let key = attach(entry).key;
                entry.origin == Origin::Plugin
                    && key.start < attachment.offsets.end
                    && key.end > attachment.offsets.start
                    && !view.facts().kafka_starts().iter().any(|start| start.covers(&key))
            };
            if let Some(lost) = source_view.lost_entries.iter().find(is_missed) {
                bail!(
                    DataLoss,
                    "{} was restored from topic id {}, whose index has lost the segment from offset {}; run `coldlog \
                     verify --repair` on that topic's archive",
                    self.id,
                    source.id.topic_id,
                    lost.key.start
                );
            }
            // Kafka's delete also removes the earlier segment, so its entry stays until that is done. Another archive
            // is never changed, so there the log start must hide the entry after its tombstone has expired.
            let is_needed = |entry: &Entry| match (view.tombstone(&entry.key), &attachment.archive) {
                (Some(tombstone), archive) => archive.is_none() && tombstone.reason == DeleteReason::Kafka,
                (None, Some(_)) => !view.facts().kafka_starts().iter().any(|start| start.covers(&entry.key)),
                (None, None) => true,
            };
            let tiered = source_view.only_tiered(&attachment.history, attachment.offsets.clone());
            Ok(tiered.live().map(attach).filter(is_needed).map(IndexName::Live).collect())
        }
        .boxed()
    }

    async fn read_attachment(&self) -> Result<Attachment> {
        let store = self.archive.stores.default_store();
        let key = layout::attachment(&self.id);
        let bytes = store.read(&key).await.map_err(|error| match error.kind {
            Kind::NotFound => error.with_kind(Kind::DataLoss),
            _ => error,
        })?;
        let attachment = serde_json::from_slice(&bytes).map_err(|error| Error::new(Kind::DataLoss, error));
        let attachment: Attachment = attachment.context(format_args!("{store}/{key}"))?;
        if attachment.topic_id == self.id.topic_id {
            bail!(DataLoss, "{store}/{key} attaches the partition to itself");
        }
        Ok(attachment)
    }

    async fn open_source(&self, attachment: Attachment) -> Result<AttachedHistory> {
        let archive = self.archive.or_other(attachment.archive.as_deref()).await?;
        let id = PartitionId { topic_id: attachment.topic_id, ..self.id.clone() };
        Ok(AttachedHistory { attachment, source: Arc::new(Partition::new(id, archive, Visibility::default())) })
    }
}
