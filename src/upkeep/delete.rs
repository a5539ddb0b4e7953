//! Removing segments, and copies that others have replaced.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    ambient,
    error::{Result, bail},
    index::{Archive, Partition},
    segment::{
        Entry, IndexName, Origin, Reason, SegmentKey, StoreId, Tombstone,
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
        let keep_ms = archive.policy(&partition.id.topic).keep_deleted.map_or(0, millis);
        partition.record(IndexName::Gone(Tombstone { key: *key, at_ms: ambient::now_ms(), reason, keep_ms })).await?;
    }
    tokio::try_join!(remove_unused_copies(archive, partition, key), archive.check())?;
    tracing::info!(partition = %partition.id, offsets = ?key.offsets(), reason = reason.name(), "deleted a segment");
    Ok(())
}

/// Every copy of a deleted segment that is not being kept, or else those that the copy in use has replaced.
pub(super) async fn remove_unused_copies(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
) -> Result<()> {
    let (id, view) = (&partition.id, partition.view_of_segment(key).await?);
    let (in_use, tombstone, copies) =
        (view.get(key).copied(), view.tombstone(key).copied(), view.copies_of(key).to_vec());
    drop(view);
    let kept = tombstone.filter(|tombstone| is_kept(tombstone, archive.policy(&id.topic).keep_deleted));
    for copy in &copies {
        match (in_use, kept) {
            // Or an index that is rebuilt from the data would revive it.
            (_, Some(tombstone)) => {
                let name = Tree::Data.name(id, &IndexName::Gone(tombstone));
                archive.checked_store(copy.store).await?.put(&name, Bytes::new()).await?;
            }
            (None, _) => remove_copy(archive, partition, copy).await?,
            // Of two first uploads, the one in use may yet withdraw.
            (Some(in_use), _) if *copy != in_use && (in_use.generation > 1 || copy.attempt == in_use.attempt) => {
                remove_replaced(archive, partition, copy, &in_use).await?;
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn is_kept(tombstone: &Tombstone, keep_deleted: Option<Duration>) -> bool {
    let keep_ms = keep_deleted.map_or(tombstone.keep_ms, millis);
    keep_ms > 0 && ambient::now_ms().saturating_sub(tombstone.at_ms) < keep_ms
}

fn millis(time: Duration) -> i64 {
    time.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Of the deleted segments in the view, removes the data that is due.
pub(super) async fn finish_deletes(archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
    let (view, keep_deleted) = (partition.known(), archive.policy(&partition.id.topic).keep_deleted);
    for copy in view.copies() {
        if let Some(tombstone) = view.tombstone(&copy.key).filter(|tombstone| !is_kept(tombstone, keep_deleted)) {
            remove_copy(archive, partition, copy).await?;
            let reason = tombstone.reason.name();
            tracing::info!(partition = %partition.id, offsets = ?copy.key.offsets(), reason, "removed a deleted segment");
        }
    }
    Ok(())
}

pub(super) async fn remove_replaced(archive: &Archive, partition: &Partition, copy: &Entry, by: &Entry) -> Result<()> {
    if !archive.is_intact(&partition.id, by).await? {
        bail!(Unavailable, "the newest copy of segment {} is missing or damaged, so the older one stays", by.key.id);
    }
    if by.attempt != copy.attempt {
        return remove_copy(archive, partition, copy).await;
    }
    archive.checked_store(copy.store).await?.delete(&layout::meta(&partition.id, copy)).await?;
    partition.erase(copy).await
}

/// The `.live` name goes last, since it is how the next try finds the rest.
pub async fn remove_copy(archive: &Archive, partition: &Partition, copy: &Entry) -> Result<()> {
    let store = archive.checked_store(copy.store).await?;
    store.delete(&layout::meta(&partition.id, copy)).await?;
    store.delete(&layout::log(&partition.id, &copy.key, copy.attempt)).await?;
    partition.erase(copy).await
}

/// Deletes a whole partition on the operator's word, what is Kafka's too.
pub async fn purge(archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
    expire(archive, partition, IndexName::DELETED).await?;
    let keys = partition.known().live().map(|entry| entry.key).collect();
    delete_all(archive, partition, keys, Reason::PartitionDeleted).await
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
        partition.begin().await?;
        for store in view.copies().iter().map(|copy| copy.store).chain([StoreId::DEFAULT]).collect::<BTreeSet<_>>() {
            archive.checked_store(store).await?.put(&Tree::Data.name(&partition.id, &start), Bytes::new()).await?;
        }
        partition.record(start).await?;
        archive.check().await?;
    }
    drop(view);
    let view = if log_start == IndexName::DELETED { partition.confirmed_view().await? } else { partition.known() };
    let expired = |copy: &&Entry| Some(copy.key.end) <= view.log_start() && copy.origin != Origin::Plugin;
    // One that is being kept has nothing more to be done for it.
    let keep_deleted = archive.policy(&partition.id.topic).keep_deleted;
    let is_open = |copy: &&Entry| view.tombstone(&copy.key).is_none_or(|tombstone| !is_kept(tombstone, keep_deleted));
    let keys: BTreeSet<SegmentKey> =
        view.copies().iter().filter(expired).filter(is_open).map(|copy| copy.key).collect();
    let reason = if view.is_deleted() { Reason::PartitionDeleted } else { Reason::Trimmed };
    drop(view);
    delete_all(archive, partition, keys, reason).await
}

async fn delete_all(
    archive: &Archive,
    partition: &Arc<Partition>,
    keys: BTreeSet<SegmentKey>,
    reason: Reason,
) -> Result<()> {
    let delete = |key| async move { delete_segment(archive, partition, &key, reason).await };
    stream::iter(keys).map(delete).buffer_unordered(PARALLEL_DELETES).try_collect().await
}
