//! Removing segments, and copies that others have replaced.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};
use coldlog_format::segment::{Entry, IndexName, Reason, SegmentKey, Tombstone, layout, layout::Tree};
use futures::{StreamExt, TryStreamExt, stream};

use crate::index::{Archive, Partition};

const PARALLEL_DELETES: usize = 16;

/// The tombstone comes first, and is written for an unknown segment too: a copy of it may still be on its way.
pub async fn delete_segment(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    reason: Reason,
) -> Result<()> {
    let note = write_tombstone(archive, partition, key, reason).await?;
    let (are_kept, _) = tokio::try_join!(remove_unused_copies(archive, partition, key), archive.check())?;
    if let Some(note) = note.filter(|_| !are_kept) {
        archive.default_store().delete(&note).await?;
    }
    tracing::info!(partition = %partition.id, offsets = ?key.offsets(), reason = reason.name(), "deleted a segment");
    Ok(())
}

/// Hides a segment from readers. Returns the name of the tombstone's copy beside the data, if it needs one.
pub(super) async fn write_tombstone(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    reason: Reason,
) -> Result<Option<String>> {
    let keep_deleted = archive.policy(&partition.id.topic).keep_deleted;
    let known = partition.view().await?.tombstone(key).copied();
    let keep_ms = keep_deleted.map_or(0, millis);
    let tombstone = known.unwrap_or(Tombstone { key: *key, at_ms: runtime::now_ms(), reason, keep_ms });
    // No log start covers one of Kafka's deletes. Until the data is gone, a note keeps a rebuilt index from reviving it.
    let note = (reason == Reason::Kafka).then(|| Tree::Data.name(&partition.id, &IndexName::Gone(tombstone)));
    if known.is_none() {
        if let Some(note) = &note {
            partition.begin().await?;
            archive.default_store().put(note, Bytes::new()).await?;
        }
        partition.record(IndexName::Gone(tombstone)).await?;
    }
    Ok(note)
}

/// Removes every copy of a deleted segment, or else those that the copy in use has replaced.
/// Returns true if `keep_deleted` holds the copies instead.
pub(super) async fn remove_unused_copies(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
) -> Result<bool> {
    let id = &partition.id;
    let view = partition.view_of_segment(key).await?;
    let in_use = view.get(key).copied();
    let tombstone = view.tombstone(key).copied();
    let copies = view.copies_of(key).to_vec();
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
    Ok(kept.is_some() && !copies.is_empty())
}

pub(super) fn is_kept(tombstone: &Tombstone, keep_deleted: Option<Duration>) -> bool {
    let keep_ms = keep_deleted.map_or(tombstone.keep_ms, millis);
    keep_ms > 0 && runtime::now_ms().saturating_sub(tombstone.at_ms) < keep_ms
}

fn millis(time: Duration) -> i64 {
    time.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Of the deleted segments in the view, removes the data that is due.
pub(super) async fn finish_deletes(archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
    let view = partition.known();
    let keep_deleted = archive.policy(&partition.id.topic).keep_deleted;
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

pub(super) async fn delete_all(
    archive: &Archive,
    partition: &Arc<Partition>,
    keys: BTreeSet<SegmentKey>,
    reason: Reason,
) -> Result<()> {
    let delete = |key| async move { delete_segment(archive, partition, &key, reason).await };
    stream::iter(keys).map(delete).buffer_unordered(PARALLEL_DELETES).try_collect().await
}
