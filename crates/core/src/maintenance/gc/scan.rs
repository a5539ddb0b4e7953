//! Finds what a partition no longer needs. Nothing is inferred: each object goes on the word of the index, or because it
//! can never become a segment. Whatever is younger than the grace period is spared. What work under way
//! could still rely on is spared for `MINIMUM_AGE`, however short the grace period is.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::PartitionId,
    segment::{
        Entry, IndexName, PartitionFact, Reason, SegmentKey, StoreId, Tombstone, layout,
        layout::{DataName, Tree},
    },
};
use coldlog_store::Unfinished;

use crate::{
    index::{DataObject, Index, Inventory, View},
    maintenance::{
        delete::{delete_segment, is_kept, remove_copy, remove_replaced, write_tombstone},
        repair::{entry_of, is_accounted_for, is_deleted, was_retried},
    },
};

/// No upload, move or listing lasts this long, and no request arrives this late.
pub const MINIMUM_AGE: Duration = Duration::from_secs(12 * 3600);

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
    /// A plain log start. Its limit is written again first, so that the limit's age counts from this removal.
    LogStart {
        limit_key: String,
    },
    /// An object that no entry names. Its segment gets a tombstone first, because the entry may still be on its way.
    Erased(PartitionId, SegmentKey),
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
pub struct PartitionScan {
    /// In the order in which to remove it.
    pub garbage: Vec<Garbage>,
    /// Data that may be the only copy, for `verify --repair`.
    pub unindexed: Vec<UnindexedObject>,
}

/// A data object that no index entry refers to.
#[derive(Debug)]
pub struct UnindexedObject {
    pub store: StoreId,
    pub key: String,
}

pub struct GarbageCollector<'a> {
    pub index: &'a Index,
    pub grace: Duration,
    /// With no operator to look, a lone `.log` or `.meta` stays if it could be the last trace of its records.
    pub is_unattended: bool,
}

impl GarbageCollector<'_> {
    pub(in crate::maintenance) async fn scan(&self, id: &PartitionId) -> Result<PartitionScan> {
        let inventory = self.index.archive.inventory(id).await?;
        if inventory.is_index_lost() {
            bail!(Refused, "its index is lost, so nothing of it is collected; run `coldlog verify --repair`");
        }
        let mut scan = PartitionScan::default();
        self.copies(&inventory, &mut scan.garbage).await?;
        for object in inventory.unindexed() {
            self.unindexed(&inventory, object, &mut scan).await?;
        }
        self.tombstones(&inventory, &mut scan.garbage);
        self.outdated(&inventory, &mut scan.garbage).await?;
        Ok(scan)
    }

    /// What writes that never ended left in each store, and what a killed `doctor` did.
    pub(in crate::maintenance) async fn scan_abandoned_writes(&self) -> Result<Vec<Garbage>> {
        let mut garbage = Vec::new();
        for (store, site) in self.index.archive.checked_sites().await? {
            for unfinished in
                site.store.unfinished().await?.into_iter().filter(|write| self.is_past_grace(write.since_ms))
            {
                let key = unfinished.key.clone();
                garbage.push(Garbage {
                    store,
                    key,
                    reason: "abandoned upload",
                    removal: Removal::Unfinished(unfinished),
                });
            }
            for name in site.store.list(layout::DOCTOR, coldlog_store::Filter::All).await? {
                let key = format!("{}{name}", layout::DOCTOR);
                if self.modified_ms(store, &key).await?.is_some_and(|modified| self.is_past_grace(modified)) {
                    garbage.push(Garbage { store, key, reason: "left by doctor", removal: Removal::Object });
                }
            }
        }
        Ok(garbage)
    }

    pub(in crate::maintenance) async fn remove(&self, garbage: &Garbage) -> Result<()> {
        let archive = &self.index.archive;
        let partition = |id| self.index.partition(id);
        match &garbage.removal {
            Removal::Object => archive.checked_store(garbage.store).await?.delete(&garbage.key).await,
            Removal::LogStart { limit_key } => {
                let store = archive.checked_store(garbage.store).await?;
                store.put(limit_key, Bytes::new()).await?;
                store.delete(&garbage.key).await
            }
            Removal::Erased(id, key) => {
                write_tombstone(archive, &partition(id), key, Reason::Trimmed).await?;
                archive.checked_store(garbage.store).await?.delete(&garbage.key).await
            }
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
                (Some(tombstone), _) if self.is_past_grace(tombstone.at_ms) && !is_kept(tombstone, keep) => {
                    ("unfinished delete", Removal::Copy(id.clone(), *copy))
                }
                (_, Some(in_use)) if in_use != copy && self.has_stood(id, in_use).await? => {
                    ("replaced", Removal::Replaced { partition: id.clone(), copy: *copy, by: *in_use })
                }
                (_, Some(in_use))
                    if in_use == copy && is_deleted(view, copy) && self.is_past_grace(copy.stored_at_ms) =>
                {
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

    async fn unindexed(&self, inventory: &Inventory, object: DataObject, scan: &mut PartitionScan) -> Result<()> {
        let key = object.name.key(&inventory.partition);
        let Some(modified_ms) = self.modified_ms(object.store, &key).await?.filter(|time| self.is_past_grace(*time))
        else {
            return Ok(());
        };
        let reason = match self.why_unneeded(inventory, &object).await? {
            Verdict::Deleted => "of a deleted segment",
            Verdict::Erased(segment) => {
                let removal = Removal::Erased(inventory.partition.clone(), segment);
                scan.garbage.push(Garbage { store: object.store, key, reason: "below the log start", removal });
                return Ok(());
            }
            // Once Kafka deletes the later try, a repair could index this one while it is being removed.
            Verdict::Retried(segment) if self.is_settled(modified_ms) => {
                let removal = Removal::Erased(inventory.partition.clone(), segment);
                scan.garbage.push(Garbage { store: object.store, key, reason: "replaced", removal });
                return Ok(());
            }
            Verdict::Half(_) if self.is_unattended && !is_accounted_for(&inventory.view, object.name.start) => {
                return Ok(());
            }
            Verdict::Half(reason) if self.is_settled(modified_ms) => reason,
            Verdict::Replaced if self.is_settled(modified_ms) => "replaced",
            Verdict::Repair => {
                scan.unindexed.push(UnindexedObject { store: object.store, key });
                return Ok(());
            }
            _ => return Ok(()),
        };
        scan.garbage.push(Garbage { store: object.store, key, reason, removal: Removal::Object });
        Ok(())
    }

    async fn why_unneeded(&self, inventory: &Inventory, object: &DataObject) -> Result<Verdict> {
        let archive = &self.index.archive;
        let Inventory { partition: id, view, .. } = inventory;
        let DataName { start, id: segment, attempt, .. } = object.name;
        if let Some(tombstone) = view.tombstones_from(start).iter().find(|tombstone| tombstone.key.id == segment) {
            let is_due =
                self.is_past_grace(tombstone.at_ms) && !is_kept(tombstone, archive.policy(&id.topic).keep_deleted);
            return Ok(if is_due { Verdict::Deleted } else { Verdict::Leave });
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
            return Ok(Verdict::Half("unfinished upload"));
        };
        // It may have been written after the listing passed its place.
        if !has_log && !self.exists(object.store, &DataName { revision: None, ..object.name }.key(id)).await? {
            return Ok(Verdict::Half("has no log"));
        }
        Ok(match (entry_of(archive, id, meta).await?, in_use) {
            (Some(entry), _) if is_deleted(view, &entry) => Verdict::Erased(entry.key),
            (Some(_), Some(in_use)) if self.has_stood(id, in_use).await? => Verdict::Replaced,
            (Some(_), Some(_)) => Verdict::Leave,
            (Some(entry), None) if was_retried(archive, id, view, &entry).await? => Verdict::Retried(entry.key),
            _ => Verdict::Repair,
        })
    }

    /// A tombstone goes only when nothing else of its segment was found, so it goes in a later run than the data.
    fn tombstones(&self, inventory: &Inventory, garbage: &mut Vec<Garbage>) {
        let Inventory { partition: id, view, .. } = inventory;
        let with_data: BTreeSet<_> = inventory.data.iter().map(|object| (object.name.start, object.name.id)).collect();
        let end_mark = end_mark(view);
        for (tree, store, name) in inventory.names_and_notes() {
            let IndexName::Gone(tombstone @ Tombstone { key, .. }) = name else { continue };
            let is_alone = view.copies_of(&key).is_empty() && !with_data.contains(&(key.start, key.id));
            let is_needed = matches!(tree, Tree::Index) && end_mark == Some(tombstone);
            if is_alone && !is_needed && self.is_settled(tombstone.at_ms) {
                let key = tree.name(id, &name);
                garbage.push(Garbage { store, key, reason: "old tombstone", removal: Removal::Object });
            }
        }
    }

    /// Log starts and leaders that later ones replace. A listing that missed the later one must still find these.
    async fn outdated(&self, inventory: &Inventory, garbage: &mut Vec<Garbage>) -> Result<()> {
        let Inventory { partition: id, view, .. } = inventory;
        let with_notes = inventory.view_with_notes();
        let is_replaced = |by: &View, name: &IndexName| match *name {
            IndexName::Leader(epoch) => by.leader_epoch() > Some(epoch),
            _ => by.facts().replaces(name, with_notes.facts()),
        };
        let candidates: Vec<_> = inventory.names_and_notes().filter(|(.., name)| is_replaced(view, name)).collect();
        if candidates.is_empty() {
            return Ok(());
        }
        let limit_of = |name: &IndexName| match *name {
            IndexName::Start(offset) => with_notes.facts().limit_of(offset).map(PartitionFact::Trim),
            _ => None,
        };
        let mut settled = Vec::new();
        for name in inventory.names.iter().filter(|name| !matches!(name, IndexName::Live(_) | IndexName::Gone(_))) {
            // A plain log start that has a limit counts only through that limit.
            if limit_of(name).is_none() && self.is_settled_object(StoreId::DEFAULT, &Tree::Index.name(id, name)).await?
            {
                settled.push(*name);
            }
        }
        let settled = View::of(settled);
        let plain_starts: BTreeSet<i64> = inventory
            .names_and_notes()
            .filter_map(|(.., name)| if let IndexName::Start(offset) = name { Some(offset) } else { None })
            .collect();
        for (tree, store, name) in candidates {
            if !is_replaced(&settled, &name) {
                continue;
            }
            let key = tree.name(id, &name);
            // Without its limit, a plain log start would hold under every epoch. So the limit stays for as long as a
            // listing that found the plain name on an earlier page can last.
            if let IndexName::Fact(PartitionFact::Trim(limit)) = name
                && (plain_starts.contains(&limit.offset) || !self.is_settled_object(store, &key).await?)
            {
                continue;
            }
            let limit_key = limit_of(&name).map(|limit| tree.name(id, &IndexName::Fact(limit)));
            let removal = limit_key.map_or(Removal::Object, |limit_key| Removal::LogStart { limit_key });
            garbage.push(Garbage { store, key, reason: "outdated", removal });
        }
        Ok(())
    }

    /// Whether a copy is old enough, and sound enough, for others to go in its favour.
    async fn has_stood(&self, id: &PartitionId, entry: &Entry) -> Result<bool> {
        Ok(self.is_settled_object(entry.store, &layout::meta(id, entry)).await?
            && self.index.archive.is_intact(id, entry).await?)
    }

    pub(super) fn is_past_grace(&self, time_ms: i64) -> bool {
        runtime::now_ms().saturating_sub(time_ms) >= self.grace.as_millis() as i64
    }

    /// True if something this old is past the grace period, and no work under way can rely on it.
    fn is_settled(&self, time_ms: i64) -> bool {
        self.is_past_grace(time_ms) && runtime::now_ms().saturating_sub(time_ms) >= MINIMUM_AGE.as_millis() as i64
    }

    async fn is_settled_object(&self, store: StoreId, key: &str) -> Result<bool> {
        Ok(self.modified_ms(store, key).await?.is_some_and(|modified| self.is_settled(modified)))
    }

    /// None if the object is not there, or the store does not say.
    async fn modified_ms(&self, store: StoreId, key: &str) -> Result<Option<i64>> {
        let status = self.index.archive.store(store).await?.status_if_any(key).await?;
        Ok(status.and_then(|status| status.modified_ms))
    }

    async fn exists(&self, store: StoreId, key: &str) -> Result<bool> {
        Ok(self.index.archive.store(store).await?.status_if_any(key).await?.is_some())
    }
}

/// The tombstone to keep after Kafka has deleted all of its segments. Until a log start is recorded, only this shows
/// where the partition ends, and that the plugin's copies of a cleaned log had replaced the older ones.
fn end_mark(view: &View) -> Option<Tombstone> {
    let deleted_by_kafka = view.tombstones().iter().filter(|tombstone| tombstone.reason == Reason::Kafka);
    let last = deleted_by_kafka.max_by_key(|tombstone| tombstone.key.end)?;
    let mut log_starts = view.facts().trims().iter().chain(view.facts().kafka_starts());
    let is_cleaned = view.facts().kafka_cleaned_until(last.key.end).is_some() || view.version().cleaned_until > 0;
    let is_emptied = if is_cleaned { view.kafkas().next().is_none() } else { view.live().next().is_none() };
    (is_emptied && !log_starts.any(|start| start.offset >= last.key.end)).then_some(*last)
}

/// What an object that no entry names is.
enum Verdict {
    /// A tombstone covers it, so no upload of it can be acknowledged as stored.
    Deleted,
    /// A log start covers this segment, which has no tombstone yet.
    Erased(SegmentKey),
    /// Kafka has since copied the offsets of this segment under another id.
    Retried(SegmentKey),
    /// A `.log` or a `.meta` without the other.
    Half(&'static str),
    Replaced,
    Repair,
    Leave,
}
