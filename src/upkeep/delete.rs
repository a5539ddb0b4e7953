//! Removing segments, and copies that others have replaced.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    ambient,
    error::{Result, bail},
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
    tokio::try_join!(remove_unused_copies(archive, partition, key), archive.check())?;
    tracing::info!(partition = %partition.id, offsets = ?key.offsets(), reason = reason.name(), "deleted a segment");
    Ok(())
}

/// Every copy of a deleted segment, or else those that the copy in use has replaced.
pub(super) async fn remove_unused_copies(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
) -> Result<()> {
    let view = partition.view_of_segment(key).await?;
    let (in_use, copies) = (view.get(key).copied(), view.copies_of(key).to_vec());
    drop(view);
    // Of two first uploads, the one in use may yet withdraw.
    let is_unused = |copy: &Entry| {
        in_use.is_none_or(|in_use| *copy != in_use && (in_use.generation > 1 || copy.attempt == in_use.attempt))
    };
    if let Some(in_use) = in_use.filter(|_| copies.iter().any(is_unused))
        && !archive.is_intact(&partition.id, &in_use).await?
    {
        bail!(Unavailable, "the newest copy of segment {} is missing or damaged, so the older one stays", key.id);
    }
    for copy in copies.iter().filter(|copy| is_unused(copy)) {
        if in_use.is_some_and(|in_use| in_use.attempt == copy.attempt) {
            archive.checked_store(copy.store).await?.delete(&layout::meta(&partition.id, copy)).await?;
            partition.erase(copy).await?;
        } else {
            remove_copy(archive, partition, copy).await?;
        }
    }
    Ok(())
}

/// The `.live` name goes last, since it is how the next try finds the rest.
pub async fn remove_copy(archive: &Archive, partition: &Partition, copy: &Entry) -> Result<()> {
    let store = archive.checked_store(copy.store).await?;
    store.delete(&layout::meta(&partition.id, copy)).await?;
    store.delete(&layout::log(&partition.id, &copy.key, copy.attempt)).await?;
    partition.erase(copy).await
}

/// `expire`, for a leader.
pub async fn trim(archive: &Archive, partition: &Arc<Partition>, leader_epoch: i32, log_start: i64) -> Result<()> {
    let view = partition.fence(partition.view_within(Duration::ZERO).await?, leader_epoch).await?;
    if log_start != IndexName::DELETED {
        partition.check_not_deleted(&view)?;
    }
    drop(view);
    expire(archive, partition, log_start).await
}

/// Moves the log start up, then deletes the segments below it, but for those whose retention is Kafka's.
pub(super) async fn expire(archive: &Archive, partition: &Arc<Partition>, log_start: i64) -> Result<()> {
    let view = partition.view().await?;
    if log_start > view.log_start().unwrap_or(0) {
        let start = IndexName::Start(log_start);
        // Beside the data too, so that an index rebuilt from the data honours it.
        for store in view.copies().iter().map(|copy| copy.store).collect::<BTreeSet<_>>() {
            archive.checked_store(store).await?.put(&Tree::Data.name(&partition.id, &start), Bytes::new()).await?;
        }
        partition.record(start).await?;
        archive.check().await?;
    }
    drop(view);
    let view = if log_start == IndexName::DELETED { partition.confirmed_view().await? } else { partition.known() };
    let expired = |copy: &&Entry| Some(copy.key.end) <= view.log_start() && copy.origin != Origin::Plugin;
    let keys: BTreeSet<SegmentKey> = view.copies().iter().filter(expired).map(|copy| copy.key).collect();
    let reason = if view.is_deleted() { Reason::PartitionDeleted } else { Reason::Trimmed };
    drop(view);
    let delete = |key| async move { delete_segment(archive, partition, &key, reason).await };
    stream::iter(keys).map(delete).buffer_unordered(PARALLEL_DELETES).try_collect().await
}
