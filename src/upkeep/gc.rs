//! Finds what a partition no longer needs. Nothing is inferred: each object goes on the word of the index, or because it
//! can never become a segment. Whatever is younger than the grace period may belong to work under way, and is spared.

use std::{collections::BTreeSet, time::Duration};

use super::{
    delete::{delete_segment, is_kept, remove_copy, remove_replaced},
    repair::{entry_of, is_deleted, was_retried},
};
use crate::{
    ambient,
    error::{Result, bail},
    index::{DataObject, Index, Inventory},
    kafka::PartitionId,
    segment::{
        Entry, IndexName, Reason, StoreId,
        layout::{self, DataName, Tree},
    },
    store::Unfinished,
};

#[derive(Debug)]
pub struct Garbage {
    pub store: StoreId,
    pub key: String,
    pub reason: &'static str,
    removal: Removal,
}

#[derive(Debug)]
enum Removal {
    Object,
    Unfinished(Unfinished),
    /// With its objects and its entry.
    Copy(PartitionId, Entry),
    Replaced {
        partition: PartitionId,
        copy: Entry,
        by: Entry,
    },
    Segment(PartitionId, Entry),
}

#[derive(Debug, Default)]
pub struct Survey {
    /// In the order in which to remove it.
    pub garbage: Vec<Garbage>,
    /// Data that may be the only copy, for `verify --repair`.
    pub unindexed: Vec<(StoreId, String)>,
}

pub struct Gc<'a> {
    pub index: &'a Index,
    pub grace: Duration,
}

impl Gc<'_> {
    pub async fn survey(&self, id: &PartitionId) -> Result<Survey> {
        let inventory = self.index.archive.inventory(id).await?;
        if inventory.is_index_lost() {
            bail!(Refused, "its index is lost, so nothing of it is collected; run `coldlog verify --repair`");
        }
        let mut survey = Survey::default();
        self.copies(&inventory, &mut survey.garbage).await?;
        for object in inventory.unindexed() {
            self.unindexed(&inventory, object, &mut survey).await?;
        }
        self.names(&inventory, &mut survey.garbage).await?;
        Ok(survey)
    }

    /// What writes that never ended left in each store, and what a killed `doctor` did.
    pub async fn leftovers(&self) -> Result<Vec<Garbage>> {
        let mut garbage = Vec::new();
        for (store, site) in self.index.archive.checked_sites().await? {
            for unfinished in site.store.unfinished().await?.into_iter().filter(|write| self.is_old(write.since_ms)) {
                let key = unfinished.key.clone();
                garbage.push(Garbage {
                    store,
                    key,
                    reason: "abandoned upload",
                    removal: Removal::Unfinished(unfinished),
                });
            }
            for name in site.store.list(layout::DOCTOR, crate::store::Filter::All).await? {
                let key = format!("{}{name}", layout::DOCTOR);
                if self.is_old_object(store, &key).await? {
                    garbage.push(Garbage { store, key, reason: "left by doctor", removal: Removal::Object });
                }
            }
        }
        Ok(garbage)
    }

    pub async fn remove(&self, garbage: &Garbage) -> Result<()> {
        let (archive, partition) = (&self.index.archive, |id| self.index.partition(id));
        match &garbage.removal {
            Removal::Object => archive.checked_store(garbage.store).await?.delete(&garbage.key).await,
            Removal::Unfinished(write) => archive.store(garbage.store).await?.discard(write).await,
            Removal::Copy(id, copy) => remove_copy(archive, &partition(id), copy).await,
            Removal::Replaced { partition: id, copy, by } => remove_replaced(archive, &partition(id), copy, by).await,
            Removal::Segment(id, entry) => delete_segment(archive, &partition(id), &entry.key, Reason::Trimmed).await,
        }
    }

    async fn copies(&self, inventory: &Inventory, garbage: &mut Vec<Garbage>) -> Result<()> {
        let Inventory { partition: id, view, .. } = inventory;
        let keep = self.index.archive.policy(&id.topic).keep_deleted;
        for copy in view.copies() {
            let (reason, removal) = match (view.tombstone(&copy.key), view.get(&copy.key)) {
                (Some(tombstone), _) if self.is_old(tombstone.at_ms) && !is_kept(tombstone, keep) => {
                    ("unfinished delete", Removal::Copy(id.clone(), *copy))
                }
                (_, Some(in_use)) if in_use != copy && self.has_stood(id, in_use).await? => {
                    ("replaced", Removal::Replaced { partition: id.clone(), copy: *copy, by: *in_use })
                }
                (_, Some(in_use)) if in_use == copy && is_deleted(view, copy) && self.is_old(copy.stored_at_ms) => {
                    ("below the log start", Removal::Segment(id.clone(), *copy))
                }
                _ => continue,
            };
            let is_revision = matches!(removal, Removal::Replaced { by, .. } if by.attempt == copy.attempt);
            let key = if is_revision { layout::meta(id, copy) } else { layout::log(id, &copy.key, copy.attempt) };
            garbage.push(Garbage { store: copy.store, key, reason, removal });
        }
        Ok(())
    }

    async fn unindexed(&self, inventory: &Inventory, object: DataObject, survey: &mut Survey) -> Result<()> {
        let key = object.name.key(&inventory.partition);
        if !self.is_old_object(object.store, &key).await? {
            return Ok(());
        }
        match self.why_unneeded(inventory, &object).await? {
            Verdict::Remove(reason) => {
                survey.garbage.push(Garbage { store: object.store, key, reason, removal: Removal::Object })
            }
            Verdict::Repair => survey.unindexed.push((object.store, key)),
            Verdict::Leave => {}
        }
        Ok(())
    }

    async fn why_unneeded(&self, inventory: &Inventory, object: &DataObject) -> Result<Verdict> {
        let (archive, Inventory { partition: id, view, .. }) = (&self.index.archive, inventory);
        let DataName { start, id: segment, attempt, .. } = object.name;
        if let Some(tombstone) = view.tombstones_from(start).iter().find(|tombstone| tombstone.key.id == segment) {
            let is_due = self.is_old(tombstone.at_ms) && !is_kept(tombstone, archive.policy(&id.topic).keep_deleted);
            return Ok(if is_due { Verdict::Remove("of a deleted segment") } else { Verdict::Leave });
        }
        // A move or a rekey that is run again writes the very same names, however old they are.
        let in_use = view.live_from(start).find(|entry| entry.key.id == segment);
        let is_later_revision = |entry: &Entry| entry.attempt == attempt && object.name.revision > Some(entry.revision);
        if in_use.is_some_and(|entry| is_later_revision(entry) || entry.moved_to(object.store).attempt == attempt) {
            return Ok(Verdict::Leave);
        }
        let siblings = inventory.of_attempt(object);
        let has_log = siblings.iter().any(|sibling| sibling.name.revision.is_none());
        let meta = if object.name.revision.is_some() { Some(object) } else { siblings.last() };
        let Some(meta) = meta.filter(|meta| meta.name.revision.is_some()) else {
            return Ok(Verdict::Remove("unfinished upload"));
        };
        // It may have been written after the listing passed its place.
        if !has_log && !self.exists(object.store, &DataName { revision: None, ..object.name }.key(id)).await? {
            return Ok(Verdict::Remove("has no log"));
        }
        Ok(match (entry_of(archive, id, meta).await?, in_use) {
            (Some(entry), _) if is_deleted(view, &entry) => Verdict::Remove("below the log start"),
            (Some(_), Some(in_use)) if self.has_stood(id, in_use).await? => Verdict::Remove("replaced"),
            (Some(_), Some(_)) => Verdict::Leave,
            (Some(entry), None) if was_retried(archive, id, view, &entry).await? => Verdict::Remove("replaced"),
            _ => Verdict::Repair,
        })
    }

    /// A tombstone goes only when nothing else of its segment was found, so it goes in a later run than the data.
    async fn names(&self, inventory: &Inventory, garbage: &mut Vec<Garbage>) -> Result<()> {
        let Inventory { partition: id, view, .. } = inventory;
        let with_data: BTreeSet<_> = inventory.data.iter().map(|object| (object.name.start, object.name.id)).collect();
        let in_index = inventory.names.iter().map(|name| (Tree::Index, StoreId::DEFAULT, name));
        for (tree, store, name) in
            inventory.notes.iter().map(|(store, note)| (Tree::Data, *store, note)).chain(in_index)
        {
            let newest = match *name {
                IndexName::Gone(tombstone) => {
                    let key = tombstone.key;
                    let is_alone = view.copies_of(&key).is_empty() && !with_data.contains(&(key.start, key.id));
                    if is_alone && self.is_old(tombstone.at_ms) {
                        garbage.push(Garbage {
                            store,
                            key: tree.name(id, name),
                            reason: "old tombstone",
                            removal: Removal::Object,
                        });
                    }
                    continue;
                }
                IndexName::Start(_) => view.log_start().map(IndexName::Start),
                IndexName::Leader(_) => view.leader_epoch().map(IndexName::Leader),
                _ => None,
            };
            // A listing that began before the newest was written must still find this one.
            if let Some(newest) = newest.filter(|newest| newest != name && view.knows(name))
                && self.is_old_object(store, &tree.name(id, &newest)).await?
            {
                garbage.push(Garbage { store, key: tree.name(id, name), reason: "outdated", removal: Removal::Object });
            }
        }
        Ok(())
    }

    /// Whether a copy is old enough, and sound enough, for others to go in its favour.
    async fn has_stood(&self, id: &PartitionId, entry: &Entry) -> Result<bool> {
        Ok(self.is_old_object(entry.store, &layout::meta(id, entry)).await?
            && self.index.archive.is_intact(id, entry).await?)
    }

    pub fn is_old(&self, time_ms: i64) -> bool {
        ambient::now_ms().saturating_sub(time_ms) >= self.grace.as_millis() as i64
    }

    /// False if it is not there, or the store does not say.
    async fn is_old_object(&self, store: StoreId, key: &str) -> Result<bool> {
        let status = self.index.archive.store(store).await?.status_if_any(key).await?;
        Ok(status.and_then(|status| status.modified_ms).is_some_and(|modified| self.is_old(modified)))
    }

    async fn exists(&self, store: StoreId, key: &str) -> Result<bool> {
        Ok(self.index.archive.store(store).await?.status_if_any(key).await?.is_some())
    }
}

enum Verdict {
    Remove(&'static str),
    Repair,
    Leave,
}
