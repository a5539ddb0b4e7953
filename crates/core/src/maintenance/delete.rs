//! Deletes segments, and removes the copies that newer copies have replaced.
//!
//! A delete writes a tombstone first, which hides the segment from readers. It then removes each copy's `.meta`, `.log`
//! and index entry, in that order. The entry is removed last because a retry uses it to find the objects. A delete that
//! is cancelled or crashes after the tombstone leaves objects that a retry, periodic maintenance or `gc` removes.
//!
//! The copies are taken from a listing that begins after the tombstone is written. Segments that are deleted together
//! share one listing, because a directory or HDFS store has to read the whole index for each.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};
use coldlog_format::segment::{DeleteReason, Entry, IndexName, SegmentKey, Tombstone, layout, layout::Tree};
use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};

use crate::index::{Archive, IndexView, Partition};

const PARALLEL_DELETES: usize = 16;

/// Deletes a segment. It writes a tombstone even for an unknown segment, because an upload may still be in progress.
pub async fn delete_segment(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    reason: DeleteReason,
) -> Result<()> {
    delete_all(archive, partition, BTreeSet::from([*key]), reason).await
}

/// Deletes these segments concurrently, and stops at the first error.
pub(crate) async fn delete_all(
    archive: &Archive,
    partition: &Arc<Partition>,
    keys: BTreeSet<SegmentKey>,
    reason: DeleteReason,
) -> Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    let keys = Vec::from_iter(keys);
    let hide = |key| async move { write_tombstone(archive, partition, &key, reason).await };
    let backup_keys: Vec<_> = stream::iter(keys.clone()).map(hide).buffered(PARALLEL_DELETES).try_collect().await?;
    let (listed, _) = tokio::try_join!(SegmentCopies::list(partition, &keys), archive.stores.check_marker())?;
    let remove = |(segment, backup_key): (SegmentCopies, Option<String>)| async move {
        let is_retained = segment.remove_unused(archive, partition).await?;
        if let Some(backup_key) = backup_key.filter(|_| !is_retained) {
            archive.stores.default_store().delete(&backup_key).await?;
        }
        let offsets = segment.key.offsets();
        tracing::info!(partition = %partition.id, ?offsets, reason = reason.name(), "deleted a segment");
        Ok(())
    };
    // The newest go first, because removing an entry from the cached view shifts all later ones.
    let newest_first = listed.into_iter().zip(backup_keys).rev();
    stream::iter(newest_first).map(remove).buffer_unordered(PARALLEL_DELETES).try_collect().await
}

/// Hides a segment from readers. Returns the key of the tombstone's backup beside the data, if the reason requires one.
pub(super) async fn write_tombstone(
    archive: &Archive,
    partition: &Arc<Partition>,
    key: &SegmentKey,
    reason: DeleteReason,
) -> Result<Option<String>> {
    let keep_deleted = archive.setup.policy(&partition.id.topic).keep_deleted;
    let known = partition.view().await?.tombstone(key).copied();
    let keep_ms = keep_deleted.map_or(0, millis);
    let tombstone = known.unwrap_or(Tombstone { key: *key, at_ms: runtime::now_ms(), reason, keep_ms });
    // A segment that Kafka deletes is not covered by a log start, so an index that is rebuilt from the data would bring
    // it back. A backup of the tombstone beside the data prevents that until the data is removed.
    let backup_key =
        (reason == DeleteReason::Kafka).then(|| Tree::Data.name(&partition.id, &IndexName::Gone(tombstone)));
    if known.is_none() {
        if let Some(backup_key) = &backup_key {
            partition.ensure_marker().await?;
            archive.stores.default_store().put(backup_key, Bytes::new()).await?;
        }
        partition.record(IndexName::Gone(tombstone)).await?;
    }
    Ok(backup_key)
}

/// The index names of one segment, as a listing found them.
pub(super) struct SegmentCopies {
    key: SegmentKey,
    copies: Vec<Entry>,
    in_use: Option<Entry>,
    tombstone: Option<Tombstone>,
}

impl SegmentCopies {
    /// Lists the index, and returns the names of each of these segments.
    pub async fn list(partition: &Arc<Partition>, keys: &[SegmentKey]) -> Result<Vec<Self>> {
        let view = partition.view_of_segments(keys).await?;
        Ok(keys.iter().map(|key| Self::in_view(&view, key)).collect())
    }

    /// Returns the names of a segment in this view.
    pub fn in_view(view: &IndexView, key: &SegmentKey) -> Self {
        let copies = view.copies_of(key).to_vec();
        Self { key: *key, copies, in_use: view.get(key).copied(), tombstone: view.tombstone(key).copied() }
    }

    /// Removes every copy of a deleted segment, or the replaced copies of a live one. Returns true if `keep_deleted`
    /// retains the copies instead.
    pub async fn remove_unused(&self, archive: &Archive, partition: &Partition) -> Result<bool> {
        let id = &partition.id;
        let kept = self.tombstone.filter(|tombstone| is_kept(tombstone, archive.setup.policy(&id.topic).keep_deleted));
        for copy in &self.copies {
            match (self.in_use, kept) {
                // Without this backup of the tombstone, an index rebuilt from the data would bring the segment back.
                (_, Some(tombstone)) => {
                    let name = Tree::Data.name(id, &IndexName::Gone(tombstone));
                    archive.stores.get_checked(copy.store).await?.put(&name, Bytes::new()).await?;
                }
                (None, _) => remove_copy(archive, partition, copy).await?,
                // A copy is kept if it and the copy in use are separate uploads of generation 1. The copy in use may
                // then still fail its upload's final check and be removed.
                (Some(in_use), _) if *copy != in_use && (in_use.generation > 1 || copy.attempt == in_use.attempt) => {
                    remove_replaced(archive, partition, copy, &in_use).await?;
                }
                _ => {}
            }
        }
        Ok(kept.is_some() && !self.copies.is_empty())
    }
}

/// Returns true if the deleted segment's data must still be retained. The current `keep_deleted` setting applies. If it
/// is unset, the period that was recorded in the tombstone applies.
pub(super) fn is_kept(tombstone: &Tombstone, keep_deleted: Option<Duration>) -> bool {
    let keep_ms = keep_deleted.map_or(tombstone.keep_ms, millis);
    keep_ms > 0 && runtime::now_ms().saturating_sub(tombstone.at_ms) < keep_ms
}

fn millis(time: Duration) -> i64 {
    time.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Removes the data of the known deleted segments that `keep_deleted` no longer retains.
pub(super) async fn finish_deletes(archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
    let view = partition.cached_view();
    let keep_deleted = archive.setup.policy(&partition.id.topic).keep_deleted;
    for copy in view.copies() {
        if let Some(tombstone) = view.tombstone(&copy.key).filter(|tombstone| !is_kept(tombstone, keep_deleted)) {
            remove_copy(archive, partition, copy).await?;
            let reason = tombstone.reason.name();
            tracing::info!(partition = %partition.id, offsets = ?copy.key.offsets(), reason, "removed a deleted segment");
        }
    }
    Ok(())
}

/// Removes `copy`, after checking that its replacement is intact. If they share a `.log`, that object stays.
pub(super) async fn remove_replaced(
    archive: &Archive,
    partition: &Partition,
    copy: &Entry,
    replacement: &Entry,
) -> Result<()> {
    if !archive.objects.is_intact(&partition.id, replacement).await? {
        bail!(
            Unavailable,
            "the newest copy of segment {} is missing or damaged, so the older copy is kept",
            replacement.key.id
        );
    }
    if replacement.attempt != copy.attempt {
        return remove_copy(archive, partition, copy).await;
    }
    archive.stores.get_checked(copy.store).await?.delete(&layout::meta(&partition.id, copy)).await?;
    partition.remove_entry(copy).await
}

/// Removes a copy's objects, and then its index entry.
pub async fn remove_copy(archive: &Archive, partition: &Partition, copy: &Entry) -> Result<()> {
    if copy.key.is_attached() {
        remove_attached_source(partition, &copy.key).await?;
        return partition.remove_entry(copy).await;
    }
    let store = archive.stores.get_checked(copy.store).await?;
    store.delete(&layout::meta(&partition.id, copy)).await?;
    store.delete(&layout::log(&partition.id, &copy.key, copy.attempt)).await?;
    partition.remove_entry(copy).await
}

/// Deletes the segment that an attached one stands for, if Kafka's retention has deleted the attached one.
///
/// The deletion of a restored topic leaves its history alone, so that the restore can be repeated. A clone never
/// deletes from the archive that it was made from.
fn remove_attached_source<'a>(partition: &'a Partition, key: &'a SegmentKey) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let is_expired = partition.cached_view().tombstone(key).is_some_and(|gone| gone.reason == DeleteReason::Kafka);
        let is_own = partition.attached_history().is_some_and(|attached| attached.attachment.archive.is_none());
        match partition.attached_source(key).filter(|_| is_expired && is_own) {
            Some((source, key)) => delete_segment(&source.archive, &source, &key, DeleteReason::Kafka).await,
            None => Ok(()),
        }
    })
}
