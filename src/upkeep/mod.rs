//! Removing what is no longer wanted. Each step is safe to repeat, and a crash between steps leaks objects but never
//! brings a segment or an offset back.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    ambient,
    error::Result,
    index::{Archive, Partition},
    segment::{
        Entry, IndexName, Origin, Reason, SegmentKey, Tombstone,
        layout::{self, Tree},
    },
};

const PARALLEL_DELETES: usize = 16;

/// The tombstone comes first, and is written for an unknown segment too: a copy of it may still be on its way.
pub async fn delete_segment(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    reason: Reason,
) -> Result<()> {
    if !partition.view().await?.is_gone(key) {
        partition.record(IndexName::Gone(Tombstone { key: *key, at_ms: ambient::now_ms(), reason })).await?;
    }
    let (view, _) = tokio::try_join!(partition.view_of_segment(key), archive.check())?;
    for copy in view.copies_of(key) {
        remove_copy(archive, partition, copy).await?;
    }
    tracing::info!(partition = %partition.id, offsets = ?key.offsets(), reason = reason.name(), "deleted a segment");
    Ok(())
}

/// The `.live` name goes last, since it is how the next try finds the rest.
pub async fn remove_copy(archive: &Archive, partition: &Partition, copy: &Entry) -> Result<()> {
    let store = archive.store(copy.store).await?;
    store.delete(&layout::meta(&partition.id, copy)).await?;
    store.delete(&layout::log(&partition.id, &copy.key, copy.attempt)).await?;
    partition.erase(copy).await
}

/// Moves the log start up, then deletes the segments below it, but for those whose retention is Kafka's.
pub async fn trim(archive: &Archive, partition: &Arc<Partition>, leader_epoch: i32, log_start: i64) -> Result<()> {
    let view = partition.fence(partition.view_within(Duration::ZERO).await?, leader_epoch).await?;
    if log_start != IndexName::DELETED {
        partition.check_not_deleted(&view)?;
    }
    if log_start > view.log_start().unwrap_or(0) {
        let start = IndexName::Start(log_start);
        // Beside the data too, so that an index rebuilt from the data honours it.
        archive.default_store().put(&Tree::Data.name(&partition.id, &start), Bytes::new()).await?;
        partition.record(start).await?;
        archive.check().await?;
    }
    let view = if log_start == IndexName::DELETED { partition.confirmed_view().await? } else { partition.known() };
    let expired = |copy: &&Entry| Some(copy.key.end) <= view.log_start() && copy.origin != Origin::Plugin;
    let mut keys: Vec<SegmentKey> = view.copies().iter().filter(expired).map(|copy| copy.key).collect();
    keys.dedup();
    let reason = if view.is_deleted() { Reason::PartitionDeleted } else { Reason::Trimmed };
    drop(view);
    let delete = |key| async move { delete_segment(archive, partition, &key, reason).await };
    stream::iter(keys).map(delete).buffer_unordered(PARALLEL_DELETES).try_collect().await
}
