//! A partition's index as fresh as one of Kafka's replicas needs it.

use std::sync::Arc;

use coldlog_common::{error::Result, runtime::blocking};
use coldlog_format::segment::Entry;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{
    Partition, View,
    by_epoch::{ByEpoch, Spanning},
    hints::Hints,
};

const PARALLEL_READS: usize = 32;

pub struct Replica {
    pub partition: Arc<Partition>,
    /// When its broker last heard of a change of leader. None if that is longer ago than this clock reaches.
    since: Option<Instant>,
}

/// Held while the next is built.
pub(super) type LastBuilt = tokio::sync::Mutex<Option<Arc<ByEpoch>>>;

/// The id of the last assignment that asked, and when it began.
pub(super) type LastAssigned = parking_lot::Mutex<(u64, Option<Instant>)>;

impl Replica {
    /// `since` is late by the call's time on its way, so the first that is heard for an assignment stands. 0 is no id.
    pub fn new(partition: Arc<Partition>, since: Option<Instant>, assignment_id: u64) -> Self {
        let mut last = partition.assigned.lock();
        if assignment_id == 0 || assignment_id != last.0 {
            *last = (assignment_id, since);
        }
        Self { since: last.1, partition: partition.clone() }
    }

    /// Enough for a read: the broker gives up a local segment only once it has seen it here.
    pub async fn known(&self) -> Result<Arc<ByEpoch>> {
        self.by_epoch(self.partition.complete_since(self.since).await?).await
    }

    /// With what other sidecars have lately said that they added.
    pub async fn current(&self, hints: &Arc<Hints>) -> Result<Arc<ByEpoch>> {
        let heard = hints.last_heard(&self.partition.id).await;
        self.partition.complete_since(self.since).await?;
        self.by_epoch(self.partition.view_since(heard).await?).await
    }

    pub async fn confirmed_since(&self, asked: Instant) -> Result<Arc<ByEpoch>> {
        self.by_epoch(self.partition.confirmed_since(asked).await?).await
    }

    async fn by_epoch(&self, view: Arc<View>) -> Result<Arc<ByEpoch>> {
        self.partition.check_not_deleted(&view)?;
        let mut last = self.partition.by_epoch.lock().await;
        // Kafka would take the first entry for the log start, and delete the older segments once it learnt of them.
        self.partition.restore_lost_entries().await?;
        // One from before the wait may be older than the last that was built.
        let view = self.partition.known();
        if let Some(last) = last.as_ref().filter(|last| last.is_of(&view)) {
            return Ok(last.clone());
        }
        let known = |entry: &Entry| last.as_ref()?.spanning().get(&entry.key)?.clone();
        let spanning = view.kafkas().filter(|entry| entry.first_epoch != entry.key.last_epoch);
        let spanning: Vec<_> = spanning.map(|entry| (*entry, known(entry))).collect();
        let complete = |(entry, known): (Entry, Option<_>)| async move {
            let epochs = if known.is_some() { known } else { self.partition.stored_epochs(entry).await? };
            Result::<_>::Ok((entry.key, epochs))
        };
        let spanning: Spanning = stream::iter(spanning).map(complete).buffered(PARALLEL_READS).try_collect().await?;
        Ok(last.insert(blocking(|| Ok(Arc::new(ByEpoch::new(view, spanning)))).await?).clone())
    }
}
