//! Rebuilds a partition's index from its data objects. It adds an entry only for a copy whose objects are complete.
//!
//! Facts and tombstones are written first, so that no deleted segment reappears. The marker that declares the
//! partition's index complete is written last, so an interrupted repair leaves a lost index "not ready". A repair can
//! be repeated, and can run during uploads.

use std::ops::Range;

use bytes::Bytes;
use coldlog_common::{
    error::{Kind, Result},
    runtime,
};
use coldlog_format::{
    kafka::{Offset, PartitionId},
    segment::{Entry, IndexName, Origin, StoredMeta, Tombstone, layout::Tree},
};
use futures::{StreamExt, TryStreamExt, stream};

use super::delete::is_kept;
use crate::index::{Archive, DataObject, IndexView, Inventory};

const PARALLEL_REQUESTS: usize = 32;

/// The result of repairing one partition.
pub struct RepairResult {
    /// The number of segments that were added to the index.
    pub added: usize,
    /// Each `.log` or `.meta` that lacks its counterpart, and whose offsets no segment covers. The list is empty unless
    /// the index was lost.
    pub unpaired: Vec<DataObject>,
}

/// Adds the partition's missing index entries, facts and tombstones.
pub async fn repair(archive: &Archive, partition: &PartitionId) -> Result<RepairResult> {
    let inventory = archive.objects.inventory(partition).await?;
    let store = archive.stores.default_store();
    if inventory.is_index_lost() {
        // With a store missing, the rebuilt index would be incomplete but marked as complete.
        archive.stores.check_all_configured().await?;
    }
    let key = |name: &IndexName| Tree::Index.name(partition, name);
    let with_notes = inventory.combined_view();
    for fact in with_notes.facts().effective_names().filter(|fact| !inventory.view.contains(fact)) {
        store.put(&key(&fact), Bytes::new()).await?;
    }
    let tombstones = with_notes.tombstones().iter().copied().map(IndexName::Gone);
    let missing: Vec<String> =
        tombstones.filter(|name| !inventory.view.contains(name)).map(|name| key(&name)).collect();
    let puts: Vec<_> = missing.iter().map(|key| store.put(key, Bytes::new())).collect();
    stream::iter(puts).buffer_unordered(PARALLEL_REQUESTS).try_collect::<()>().await?;
    let add = async |entry: Entry| -> Result<Option<Entry>> {
        store.put(&key(&IndexName::Live(entry)), Bytes::new()).await?;
        // A concurrent upload may have removed its objects since they were checked.
        if archive.objects.is_intact(partition, &entry).await? {
            return Ok(Some(entry));
        }
        store.delete(&key(&IndexName::Live(entry))).await.map(|()| None)
    };
    let adds: Vec<_> = indexable_copies(archive, &inventory).await?.into_iter().map(add).collect();
    let added: Vec<Option<Entry>> = stream::iter(adds).buffered(PARALLEL_REQUESTS).try_collect().await?;
    let added: Vec<Entry> = added.into_iter().flatten().collect();
    for entry in retained_deleted_copies(archive, &inventory).await? {
        store.put(&key(&IndexName::Live(entry)), Bytes::new()).await?;
    }
    let mut unpaired = Vec::new();
    if inventory.is_index_lost() {
        unpaired = unpaired_objects(&inventory, &added);
        let first = added.iter().chain(inventory.view.copies()).map(|entry| entry.stored_at_ms).min();
        store.put(&key(&IndexName::Since(first.unwrap_or_else(runtime::now_ms))), Bytes::new()).await?;
    }
    Ok(RepairResult { added: added.len(), unpaired })
}

/// Returns the unpaired `.log` and `.meta` objects whose offsets are not accounted for.
///
/// While the index is intact, such objects are left over from crashed uploads. After the index is lost, they may be all
/// that remains of a segment.
fn unpaired_objects(inventory: &Inventory, added: &[Entry]) -> Vec<DataObject> {
    let view = inventory.combined_view();
    let added = IndexView::from_names(added.iter().copied().map(IndexName::Live));
    let accounted = [AccountedOffsets::new(&view), AccountedOffsets::new(&added)];
    let is_lost = |object: &DataObject| {
        inventory.objects_of_attempt(object).len() == 1
            && !accounted.iter().any(|offsets| offsets.contains(object.name.start))
    };
    inventory.unindexed().into_iter().filter(is_lost).collect()
}

/// The offsets that a segment contains, or for which a deletion explains why none does.
pub(super) struct AccountedOffsets<'a> {
    view: &'a IndexView,
    /// The offsets of the live segments, ascending and disjoint.
    live: Vec<Range<Offset>>,
}

impl<'a> AccountedOffsets<'a> {
    pub fn new(view: &'a IndexView) -> Self {
        let mut live: Vec<Range<Offset>> = Vec::new();
        for entry in view.live() {
            match live.last_mut() {
                Some(last) if last.end >= entry.key.start => last.end = last.end.max(entry.key.end),
                _ => live.push(entry.key.offsets()),
            }
        }
        Self { view, live }
    }

    pub fn contains(&self, offset: Offset) -> bool {
        let mut log_starts = self.view.facts().trims().iter().chain(self.view.facts().kafka_starts());
        let next_live = self.live.get(self.live.partition_point(|range| range.end <= offset));
        log_starts.any(|start| start.offset > offset)
            || !self.view.tombstones_starting_at(offset).is_empty()
            || next_live.is_some_and(|range| range.contains(&offset))
    }
}

/// Returns the complete copies that should be added to the index. Their segments were not deleted, and have no intact
/// copy in the index.
pub(super) async fn indexable_copies(archive: &Archive, inventory: &Inventory) -> Result<Vec<Entry>> {
    let id = &inventory.partition;
    let view = &inventory.combined_view();
    let check = |object: DataObject| async move {
        let Some(entry) = read_entry(archive, id, &object).await?.filter(|entry| !is_deleted(view, entry)) else {
            return Ok(None);
        };
        let is_needed = match view.get(&entry.key) {
            Some(in_use) => entry > *in_use && !archive.objects.is_intact(id, in_use).await?,
            None => !was_retried(archive, id, view, &entry).await?,
        };
        Result::<_>::Ok((is_needed && archive.objects.has_log(id, &entry).await?).then_some(entry))
    };
    let checked = stream::iter(inventory.unindexed()).map(check).buffered(PARALLEL_REQUESTS);
    Ok(checked.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

/// Returns the unindexed copies of deleted segments that `keep_deleted` still retains. Indexing them is safe, because a
/// tombstone takes precedence over an entry.
async fn retained_deleted_copies(archive: &Archive, inventory: &Inventory) -> Result<Vec<Entry>> {
    let id = &inventory.partition;
    let view = inventory.combined_view();
    let mut kept = Vec::new();
    let keep_deleted = archive.setup.policy(&id.topic).keep_deleted;
    for object in inventory.unindexed() {
        let retains_object =
            |tombstone: &Tombstone| tombstone.key.id == object.name.id && is_kept(tombstone, keep_deleted);
        if view.tombstones_starting_at(object.name.start).iter().any(retains_object)
            && let Some(entry) = read_entry(archive, id, &object).await?
            && view.copies_of(&entry.key).is_empty()
            && archive.objects.has_log(id, &entry).await?
        {
            kept.push(entry);
        }
    }
    Ok(kept)
}

/// Returns true if a tombstone or a log start covers the copy.
pub(super) fn is_deleted(view: &IndexView, entry: &Entry) -> bool {
    view.has_tombstone(&entry.key) || view.is_erased(&entry.key, entry.origin)
}

/// Returns true if Kafka later uploaded the same offsets successfully. Kafka uses a new segment id for each attempt,
/// and reads only the last.
pub(super) async fn was_retried(archive: &Archive, id: &PartitionId, view: &IndexView, entry: &Entry) -> Result<bool> {
    let identity = |entry: &Entry| (entry.origin, entry.key.end, entry.key.last_epoch);
    let is_retry = |other: &&Entry| identity(other) == identity(entry) && other.stored_at_ms > entry.stored_at_ms;
    match view.live_starting_at(entry.key.start).filter(is_retry).last() {
        Some(retry) if entry.origin == Origin::Plugin => archive.objects.is_intact(id, retry).await,
        _ => Ok(false),
    }
}

/// Returns the entry in a `.meta` object. Returns `None` if the object is not a `.meta`, is missing or damaged, or
/// describes a copy with a different name or store.
pub(super) async fn read_entry(
    archive: &Archive,
    partition: &PartitionId,
    object: &DataObject,
) -> Result<Option<Entry>> {
    if object.name.revision.is_none() {
        return Ok(None);
    }
    let bytes = archive.stores.get(object.store).await?.read(&object.name.key(partition)).await;
    match bytes.and_then(|bytes| StoredMeta::decode(&bytes)) {
        Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
        envelope => {
            Ok(Some(envelope?.entry).filter(|entry| entry.store == object.store && object.name.belongs_to(entry)))
        }
    }
}
