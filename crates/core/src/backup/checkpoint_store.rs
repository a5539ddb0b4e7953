//! Writes, reads and thins the checkpoints.

use std::collections::BTreeSet;

use coldlog_common::{
    error::{Kind, Result},
    runtime,
};
use coldlog_format::segment::{BundleId, StoreId, layout::CHECKPOINTS};
use coldlog_store::Filter;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::Checkpoint;
use crate::{compressed_json, index::Archive};

const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
const DAY_MS: i64 = 24 * HOUR_MS;
/// Checkpoints that are older than the first value are thinned to one in each period of the second.
const THINNING: [(i64, i64); 3] = [(30 * DAY_MS, DAY_MS), (DAY_MS, HOUR_MS), (HOUR_MS, MINUTE_MS)];
/// How many of a deleted topic's last checkpoints are kept. A restore may need those before the very last.
const KEPT_FOR_DELETED_TOPIC: usize = 8;
const PARALLEL_REQUESTS: usize = 8;

/// The name of a checkpoint. It has the same form as a bundle's: a time and a random number.
pub type CheckpointId = BundleId;

/// The checkpoints of an archive.
#[derive(Clone, Copy)]
pub struct Checkpoints<'a>(pub &'a Archive);

impl Checkpoints<'_> {
    /// Stores a checkpoint of the cluster as it was at `at_ms`.
    pub async fn write(self, checkpoint: Checkpoint, at_ms: i64) -> Result<CheckpointId> {
        let id = CheckpointId { at_ms, random: runtime::random() };
        self.0.admission.admit_writer(Some(&checkpoint.cluster)).await?;
        compressed_json::write(&*self.0.stores.default_store(), &format!("{CHECKPOINTS}{id}"), checkpoint).await?;
        Ok(id)
    }

    /// Lists the checkpoints, oldest first.
    pub async fn list(self) -> Result<Vec<CheckpointId>> {
        let names = self.0.stores.default_store().list(CHECKPOINTS, Filter::All).await?;
        Ok(names.iter().filter_map(|name| CheckpointId::parse(name)).collect())
    }

    /// Reads the last `count` of these checkpoints, newest first. It passes over those that are damaged or thinned out.
    pub async fn read_last(self, ids: &[CheckpointId], count: usize) -> Result<Vec<(CheckpointId, Checkpoint)>> {
        let read = |id: CheckpointId| async move {
            match compressed_json::read(&*self.0.stores.default_store(), &format!("{CHECKPOINTS}{id}")).await {
                Err(error) if matches!(error.kind, Kind::DataLoss | Kind::NotFound) => {
                    tracing::warn!(%error, "using an earlier checkpoint instead");
                    None
                }
                read => Some(read.map(|checkpoint| (id, checkpoint))),
            }
        };
        let reads = stream::iter(ids.iter().rev().copied().collect::<Vec<_>>()).map(read);
        reads.buffered(count.min(PARALLEL_REQUESTS)).filter_map(future::ready).take(count).try_collect().await
    }

    /// Reads the newest checkpoint, if there is one.
    pub async fn newest(self) -> Result<Option<(CheckpointId, Checkpoint)>> {
        Ok(self.read_last(&self.list().await?, 1).await?.pop())
    }

    /// Deletes more and more of the checkpoints as they fall behind the newest one, which is given.
    pub async fn thin(self, newest_id: CheckpointId, newest: &Checkpoint) -> Result<()> {
        let last_of_topics = newest.deleted_topics.iter().map(|topic| topic.last_checkpoint_ms);
        let surplus = surplus(&self.list().await?, newest_id.at_ms, last_of_topics);
        let store = &self.0.stores.get_checked(StoreId::DEFAULT).await?;
        let delete = |id: CheckpointId| async move { store.delete(&format!("{CHECKPOINTS}{id}")).await };
        stream::iter(surplus).map(delete).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }
}

/// Returns the checkpoints that are neither the last of their period, nor among the last of a deleted topic.
fn surplus(ids: &[CheckpointId], newest_ms: i64, last_of_topics: impl Iterator<Item = i64>) -> Vec<CheckpointId> {
    let last_until =
        |at_ms| ids[..ids.partition_point(|id| id.at_ms <= at_ms)].iter().rev().take(KEPT_FOR_DELETED_TOPIC);
    let kept: BTreeSet<&CheckpointId> = last_of_topics.flat_map(last_until).collect();
    let is_surplus = |pair: &&[CheckpointId]| {
        let rule = THINNING.iter().find(|(age, _)| newest_ms - pair[0].at_ms > *age);
        rule.is_some_and(|(_, period)| pair[0].at_ms / period == pair[1].at_ms / period) && !kept.contains(&pair[0])
    };
    ids.windows(2).filter(is_surplus).map(|pair| pair[0]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_checkpoints_are_thinned_but_a_deleted_topic_keeps_its_last_ones() {
        let ids: Vec<_> = (0..2 * DAY_MS).step_by(3000).map(|at_ms| CheckpointId { at_ms, random: 0 }).collect();
        let deleted_at = 5 * HOUR_MS + 30 * MINUTE_MS;
        let surplus = BTreeSet::from_iter(surplus(&ids, 2 * DAY_MS, [deleted_at].into_iter()));
        let kept: Vec<i64> = ids.iter().filter(|id| !surplus.contains(id)).map(|id| id.at_ms).collect();
        assert_eq!(kept.len(), 24 + KEPT_FOR_DELETED_TOPIC + 23 * 60 + 1200);
        assert!(kept.contains(&deleted_at));
    }
}
