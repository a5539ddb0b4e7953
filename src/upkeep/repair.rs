//! Rebuilds a partition's index from its data. It only ever adds names that the data vouches for.
//!
//! Log starts and tombstones go back first, so nothing deleted is revived. The partition's marker goes last, so a
//! repair that is cut short leaves it "not ready".

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::delete::is_kept;
use crate::{
    ambient,
    error::{Kind, Result},
    index::{Archive, DataObject, Inventory, View},
    kafka::PartitionId,
    segment::{Entry, Envelope, IndexName, Origin, Tombstone, layout::Tree},
};

const PARALLEL_REQUESTS: usize = 32;

/// Gives the entries that it added.
pub async fn repair(archive: &Archive, partition: &PartitionId) -> Result<Vec<Entry>> {
    let (inventory, store) = (archive.inventory(partition).await?, archive.default_store());
    let key = |name: &IndexName| Tree::Index.name(partition, name);
    for (_, note) in inventory.notes.iter().filter(|(_, note)| !inventory.view.knows(note)) {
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
    if inventory.is_index_lost() {
        let first = added.iter().chain(inventory.view.copies()).map(|entry| entry.stored_at_ms).min();
        store.put(&key(&IndexName::Since(first.unwrap_or_else(ambient::now_ms))), Bytes::new()).await?;
    }
    Ok(added)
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
            None => true,
        };
        Result::<_>::Ok((is_needed && archive.has_log(id, &entry).await?).then_some(entry))
    };
    let judged = stream::iter(inventory.unindexed()).map(judge).buffered(PARALLEL_REQUESTS);
    Ok(judged.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

/// The copies of deleted segments that `keep_deleted` still holds. Their tombstones beat their entries.
async fn being_kept(archive: &Archive, inventory: &Inventory) -> Result<Vec<Entry>> {
    let (id, view, mut kept) = (&inventory.partition, inventory.view_with_notes(), Vec::new());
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
    view.is_gone(&entry.key) || entry.origin != Origin::Plugin && Some(entry.key.end) <= view.log_start()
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
