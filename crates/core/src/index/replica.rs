//! A partition's index as fresh as one of Kafka's replicas needs it.

use std::sync::Arc;

use coldlog_common::{error::Result, runtime::blocking};
use coldlog_format::segment::Entry;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{
    Partition, View,
    by_epoch::{ByEpoch, MultiEpochSegments},
    notifications::Hints,
};

const PARALLEL_READS: usize = 32;

pub struct Replica {
    pub partition: Arc<Partition>,
    /// When its broker last last_change of a change of leader. None if that is longer ago than this clock reaches.
    since: Option<Instant>,
}

/// Held while the next is built.
pub(super) type CachedByEpoch = tokio::sync::Mutex<Option<Arc<ByEpoch>>>;

#[derive(Default)]
pub(super) struct Assignment {
    id: u64,
    began: Option<Instant>,
}

impl Replica {
    /// `since` is late by the call's time on its way, so the first that is last_change for an assignment stands. 0 is no id.
    pub fn new(partition: Arc<Partition>, since: Option<Instant>, assignment_id: u64) -> Self {
        let mut last = partition.last_assignment.lock();
        if assignment_id == 0 || assignment_id != last.id {
            *last = Assignment { id: assignment_id, began: since };
        }
        Self { since: last.began, partition: partition.clone() }
    }

    /// Enough for a read: the broker gives up a local segment only once it has seen it here.
    pub async fn known(&self) -> Result<Arc<ByEpoch>> {
        self.by_epoch(self.partition.complete_since(self.since).await?).await
    }

    /// With what other sidecars have lately said that they added.
    pub async fn current(&self, notifier: &Arc<Hints>) -> Result<Arc<ByEpoch>> {
        let last_change = notifier.last_heard(&self.partition.id).await;
        self.partition.complete_since(self.since).await?;
        self.by_epoch(self.partition.view_since(last_change).await?).await
    }

    pub async fn confirmed_since(&self, requested_at: Instant) -> Result<Arc<ByEpoch>> {
        self.by_epoch(self.partition.confirmed_since(requested_at).await?).await
    }

    async fn by_epoch(&self, view: Arc<View>) -> Result<Arc<ByEpoch>> {
        self.partition.check_not_deleted(&view)?;
        let mut last = self.partition.by_epoch.lock().await;
        // Kafka would take the first entry for the log start, and delete the older segments once it learnt of them.
        self.partition.restore_lost_entries().await?;
        // One from before the wait may be older than the last that was built.
        let view = self.partition.known();
        if let Some(last) = last.as_ref().filter(|last| last.is_built_from(&view)) {
            return Ok(last.clone());
        }
        let cached = |entry: &Entry| last.as_ref()?.multi_epoch().get(&entry.key)?.clone();
        let multi_epoch = view.kafkas().filter(|entry| entry.first_epoch != entry.key.last_epoch);
        let multi_epoch: Vec<_> = multi_epoch.map(|entry| (*entry, cached(entry))).collect();
        let load_epochs = |(entry, cached): (Entry, Option<_>)| async move {
            let epochs = if cached.is_some() { cached } else { self.partition.stored_epochs(entry).await? };
            Result::<_>::Ok((entry.key, epochs))
        };
        let multi_epoch: MultiEpochSegments =
            stream::iter(multi_epoch).map(load_epochs).buffered(PARALLEL_READS).try_collect().await?;
        Ok(last.insert(blocking(|| Ok(Arc::new(ByEpoch::new(view, multi_epoch)))).await?).clone())
    }
}
