//! Rebuilds a partition's index from its data. It only ever adds names that the data vouches for.
//!
//! Facts and tombstones go back first, so nothing deleted is revived. The partition's marker goes last, so a
//! repair that is cut short leaves it "not ready".

use bytes::Bytes;
use coldlog_common::{
    error::{Kind, Result},
    runtime,
};
use coldlog_format::{
    kafka::PartitionId,
    segment::{Entry, Envelope, IndexName, Origin, Tombstone, layout::Tree},
};
use futures::{StreamExt, TryStreamExt, stream};

use super::delete::is_kept;
use crate::index::{Archive, DataObject, Inventory, View};

const PARALLEL_REQUESTS: usize = 32;

pub struct Repaired {
    pub added: usize,
    /// Of a lost index: each `.log` or `.meta` that lacks the other, and whose offsets no segment has.
    pub halves: Vec<DataObject>,
}

pub async fn repair(archive: &Archive, partition: &PartitionId) -> Result<Repaired> {
    let inventory = archive.inventory(partition).await?;
    let store = archive.default_store();
    if inventory.is_index_lost() {
        // Or a part of the index would pass for the whole.
        archive.check_has_every_store().await?;
    }
    let key = |name: &IndexName| Tree::Index.name(partition, name);
    let with_notes = inventory.view_with_notes();
    let tombstones = with_notes.tombstones().iter().copied().map(IndexName::Gone);
    let notes: Vec<IndexName> = with_notes.facts().names_in_force().chain(tombstones).collect();
    for note in notes.iter().filter(|note| !inventory.view.knows(note)) {
        store.put(&key(note), Bytes::new()).await?;
    }
    let add = async |entry: Entry| -> Result<Option<Entry>> {
        store.put(&key(&IndexName::Live(entry)), Bytes::new()).await?;
        // An upload that was still running may have withdrawn since.
        if archive.is_intact(partition, &entry).await? {
            return Ok(Some(entry));
        }
        store.delete(&key(&IndexName::Live(entry))).await.map(|()| None)
    };
    let adds: Vec<_> = candidates(archive, &inventory).await?.into_iter().map(add).collect();
    let added: Vec<Option<Entry>> = stream::iter(adds).buffered(PARALLEL_REQUESTS).try_collect().await?;
    let added: Vec<Entry> = added.into_iter().flatten().collect();
    for entry in being_kept(archive, &inventory).await? {
        store.put(&key(&IndexName::Live(entry)), Bytes::new()).await?;
    }
    let mut halves = Vec::new();
    if inventory.is_index_lost() {
        halves = halves_of(&inventory, &added);
        let first = added.iter().chain(inventory.view.copies()).map(|entry| entry.stored_at_ms).min();
        store.put(&key(&IndexName::Since(first.unwrap_or_else(runtime::now_ms))), Bytes::new()).await?;
    }
    Ok(Repaired { added: added.len(), halves })
}

/// With a sound index these are what a crashed upload left. With none, they may be all that is left of a segment.
fn halves_of(inventory: &Inventory, added: &[Entry]) -> Vec<DataObject> {
    let view = inventory.view_with_notes();
    let is_lost = |object: &DataObject| {
        let start = object.name.start;
        inventory.of_attempt(object).len() == 1
            && !is_accounted_for(&view, start)
            && !added.iter().any(|entry| entry.key.offsets().contains(&start))
    };
    inventory.unindexed().into_iter().filter(is_lost).collect()
}

/// True if a segment has the offset, or a deletion explains why none has.
pub(super) fn is_accounted_for(view: &View, offset: i64) -> bool {
    let mut log_starts = view.facts().trims().iter().chain(view.facts().kafka_starts());
    log_starts.any(|start| start.offset > offset)
        || !view.tombstones_from(offset).is_empty()
        || view.live().any(|entry| entry.key.offsets().contains(&offset))
}

/// The whole copies that the index lacks, of segments that it has no sound copy of and that were not deleted.
pub(super) async fn candidates(archive: &Archive, inventory: &Inventory) -> Result<Vec<Entry>> {
    let id = &inventory.partition;
    let view = &inventory.view_with_notes();
    let judge = |object: DataObject| async move {
        let Some(entry) = entry_of(archive, id, &object).await?.filter(|entry| !is_deleted(view, entry)) else {
            return Ok(None);
        };
        let is_needed = match view.get(&entry.key) {
            Some(in_use) => entry > *in_use && !archive.is_intact(id, in_use).await?,
            None => !was_retried(archive, id, view, &entry).await?,
        };
        Result::<_>::Ok((is_needed && archive.has_log(id, &entry).await?).then_some(entry))
    };
    let judged = stream::iter(inventory.unindexed()).map(judge).buffered(PARALLEL_REQUESTS);
    Ok(judged.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

/// The copies of deleted segments that `keep_deleted` still holds. Their tombstones beat their entries.
async fn being_kept(archive: &Archive, inventory: &Inventory) -> Result<Vec<Entry>> {
    let id = &inventory.partition;
    let view = inventory.view_with_notes();
    let mut kept = Vec::new();
    let keep_deleted = archive.policy(&id.topic).keep_deleted;
    for object in inventory.unindexed() {
        let is_held = |tombstone: &Tombstone| tombstone.key.id == object.name.id && is_kept(tombstone, keep_deleted);
        if view.tombstones_from(object.name.start).iter().any(is_held)
            && let Some(entry) = entry_of(archive, id, &object).await?
            && view.copies_of(&entry.key).is_empty()
            && archive.has_log(id, &entry).await?
        {
            kept.push(entry);
        }
    }
    Ok(kept)
}

pub(super) fn is_deleted(view: &View, entry: &Entry) -> bool {
    view.is_gone(&entry.key) || view.is_erased(&entry.key, entry.origin)
}

/// Whether Kafka has since copied the very same offsets. It takes a new id for each try, and reads the last.
pub(super) async fn was_retried(archive: &Archive, id: &PartitionId, view: &View, entry: &Entry) -> Result<bool> {
    let stretch = |entry: &Entry| (entry.origin, entry.key.end, entry.key.last_epoch);
    let is_retry = |other: &&Entry| stretch(other) == stretch(entry) && other.stored_at_ms > entry.stored_at_ms;
    match view.live_from(entry.key.start).filter(is_retry).last() {
        Some(retry) if entry.origin == Origin::Plugin => archive.is_intact(id, retry).await,
        _ => Ok(false),
    }
}

/// The entry that a sound `.meta` names, if that is its own.
pub(super) async fn entry_of(archive: &Archive, partition: &PartitionId, object: &DataObject) -> Result<Option<Entry>> {
    if object.name.revision.is_none() {
        return Ok(None);
    }
    let bytes = archive.store(object.store).await?.read(&object.name.key(partition)).await;
    match bytes.and_then(|bytes| Envelope::decode(&bytes)) {
        Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
        envelope => Ok(Some(envelope?.entry).filter(|entry| entry.store == object.store && object.name.is_of(entry))),
    }
}
