//! Answers a Kafka replica's metadata lookups from an index that is recent enough for that replica.

use std::sync::Arc;

use coldlog_common::{error::Result, runtime::blocking};
use coldlog_format::segment::Entry;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{
    IndexView, Partition,
    by_epoch::{MultiEpochSegments, SegmentsByEpoch},
    notifications::ChangeNotifier,
};

const PARALLEL_READS: usize = 32;

/// A partition's index as one Kafka replica uses it.
pub struct ReplicaIndex {
    /// The partition that the replica belongs to.
    pub partition: Arc<Partition>,
    /// The time at which the broker learned of the last leader change, or `None` if that time is too long ago for an
    /// `Instant` to represent.
    since: Option<Instant>,
}

/// A partition's latest lookup table. The lock is held while the next table is built.
pub(super) type CachedByEpoch = tokio::sync::Mutex<Option<Arc<SegmentsByEpoch>>>;

/// The replica assignment that made the last lookup, and the time at which it began.
#[derive(Default)]
pub(super) struct Assignment {
    id: u64,
    began: Option<Instant>,
}

impl ReplicaIndex {
    /// Creates the index for a replica whose broker learned of the last leader change at `since`.
    ///
    /// `since` is later than the true time by the request's transit time, so it differs with each request. The first
    /// value that is received for an `assignment_id` is therefore kept. An `assignment_id` of 0 means that the request
    /// has no id.
    pub fn new(partition: Arc<Partition>, since: Option<Instant>, assignment_id: u64) -> Self {
        let mut last = partition.last_assignment.lock();
        if assignment_id == 0 || assignment_id != last.id {
            *last = Assignment { id: assignment_id, began: since };
        }
        Self { since: last.began, partition: partition.clone() }
    }

    /// Returns a table from any full listing since the last leader change.
    ///
    /// Such a table is recent enough for a read, because the broker deletes a local segment only after a lookup in this
    /// index has returned that segment.
    pub async fn cached(&self) -> Result<Arc<SegmentsByEpoch>> {
        self.by_epoch(self.partition.full_view_since(self.since).await?).await
    }

    /// Returns a table that also contains the segments that other sidecars have sent change notifications for.
    pub async fn current(&self, notifier: &Arc<ChangeNotifier>) -> Result<Arc<SegmentsByEpoch>> {
        let last_change = notifier.last_change(&self.partition.id).await;
        self.partition.full_view_since(self.since).await?;
        self.by_epoch(self.partition.view_since(last_change).await?).await
    }

    /// Returns a table from a full listing that began after `requested_at`.
    pub async fn confirmed_since(&self, requested_at: Instant) -> Result<Arc<SegmentsByEpoch>> {
        self.by_epoch(self.partition.confirmed_since(requested_at).await?).await
    }

    async fn by_epoch(&self, view: Arc<IndexView>) -> Result<Arc<SegmentsByEpoch>> {
        self.partition.check_not_deleted(&view)?;
        let mut last = self.partition.by_epoch.lock().await;
        // If the oldest entries stayed lost, Kafka would treat the first remaining entry as the log start, and would
        // later delete the older segments.
        self.partition.restore_lost_entries().await?;
        // The view from before the lock was taken may be older than the cached table.
        let view = self.partition.cached_view();
        if let Some(last) = last.as_ref().filter(|last| last.is_built_from(&view)) {
            return Ok(last.clone());
        }
        let cached = |entry: &Entry| last.as_ref()?.multi_epoch().get(&entry.key)?.clone();
        let multi_epoch = view.plugin_segments().filter(|entry| entry.first_epoch != entry.key.last_epoch);
        let multi_epoch: Vec<_> = multi_epoch.map(|entry| (*entry, cached(entry))).collect();
        let load_epochs = |(entry, cached): (Entry, Option<_>)| async move {
            let epochs = if cached.is_some() { cached } else { self.partition.stored_epochs(entry).await? };
            Result::<_>::Ok((entry.key, epochs))
        };
        let multi_epoch: MultiEpochSegments =
            stream::iter(multi_epoch).map(load_epochs).buffered(PARALLEL_READS).try_collect().await?;
        Ok(last.insert(blocking(|| Ok(Arc::new(SegmentsByEpoch::new(view, multi_epoch)))).await?).clone())
    }
}
