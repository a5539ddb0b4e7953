//! Decides which objects of a partition are garbage, and removes them in order.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result, bail},
    runtime,
};
use coldlog_format::{
    kafka::{Offset, PartitionId},
    segment::{
        DeleteReason, Entry, IndexName, PartitionFact, SegmentKey, StoreId, Tombstone, layout,
        layout::{DataName, Tree},
    },
};
use coldlog_store::UnfinishedUpload;
use futures::{StreamExt, TryStreamExt, stream};

use super::filters::filter_garbage;
use crate::{
    index::{DataObject, Index, IndexView, Inventory},
    key_filter::{FilterListing, ListedFilter, rewrite_filter},
    maintenance::{
        delete::{delete_all, is_kept, remove_copy, remove_replaced, write_tombstone},
        repair::{AccountedOffsets, is_deleted, read_entry, was_retried},
    },
};

/// The minimum age of any garbage that a running operation could rely on. No upload, move or listing takes this long,
/// and no request is delayed this long.
pub const MINIMUM_AGE: Duration = Duration::from_secs(12 * 3600);

const PARALLEL_OBJECTS: usize = 8;

/// An object, or a copy of a segment, that can be deleted.
#[derive(Debug)]
pub struct Garbage {
    pub store: StoreId,
    pub key: String,
    /// A short phrase that explains why it is not needed. It appears in the JSON output.
    pub reason: &'static str,
    pub(super) removal: Removal,
}

impl Garbage {
    /// Splits one scan's garbage into the groups that are removed together. Consecutive live segments form a group,
    /// because they can share a listing. Everything else is a group of its own.
    pub(in crate::maintenance) fn groups(all: &[Self]) -> impl Iterator<Item = &[Self]> {
        all.chunk_by(|a, b| a.live_segment().is_some() && b.live_segment().is_some())
    }

    /// Returns the segment, if this is one of its replaced copies or revisions.
    pub(super) fn replaced_segment(&self) -> Option<SegmentKey> {
        if let Removal::Replaced { copy, .. } = &self.removal { Some(copy.key) } else { None }
    }

    fn live_segment(&self) -> Option<SegmentKey> {
        if let Removal::Segment(_, entry) = &self.removal { Some(entry.key) } else { None }
    }
}

/// The steps that remove one piece of garbage.
#[derive(Debug)]
pub(super) enum Removal {
    /// Deletes the object.
    Object,
    /// Deletes a plain log start, `start-<offset>`. Its companion `start-<offset>-<epoch>` is rewritten first, so that
    /// the companion's age counts from this removal.
    LogStart { limit_key: String },
    /// Deletes an unindexed object. Its segment gets a tombstone first, because the write of its index entry may still
    /// be in progress.
    TombstoneThenObject(PartitionId, SegmentKey),
    /// Discards an unfinished upload.
    Unfinished(UnfinishedUpload),
    /// Deletes a copy's objects and its index entry.
    Copy(PartitionId, Entry),
    /// Deletes a copy after checking that its replacement is intact.
    Replaced { partition: PartitionId, copy: Entry, replacement: Entry },
    /// Deletes a live segment: writes its tombstone, and then removes its copies.
    Segment(PartitionId, Entry),
    /// Deletes a key filter.
    Filter(PartitionId, ListedFilter),
    /// Replaces a key filter with one that lacks the deleted segments.
    FromFilter(PartitionId, ListedFilter),
}

/// The result of scanning one partition.
#[derive(Debug, Default)]
pub struct PartitionScan {
    /// The garbage, in the order in which it must be removed.
    pub garbage: Vec<Garbage>,
    /// The objects that may be the only copy of their records. `verify --repair` adds them to the index.
    pub unindexed: Vec<UnindexedObject>,
}

/// A data object that no index entry refers to.
#[derive(Debug)]
pub struct UnindexedObject {
    pub store: StoreId,
    pub key: String,
}

/// Finds and deletes garbage.
pub struct GarbageCollector<'a> {
    /// The archive's index.
    pub index: &'a Index,
    /// The grace period. Nothing younger than this is deleted.
    pub grace: Duration,
    /// True if no operator reviews the run. A `.log` or `.meta` without its counterpart is then kept if it may be all
    /// that remains of its records.
    pub is_unattended: bool,
}

impl GarbageCollector<'_> {
    /// Finds the garbage of one partition. Fails if the partition's index is lost.
    pub(in crate::maintenance) async fn scan(&self, id: &PartitionId) -> Result<PartitionScan> {
        let archive = &self.index.archive;
        let mut stores = BTreeSet::new();
        for named in archive.setup.current().stores().cloned().collect::<Vec<_>>() {
            stores.insert(archive.stores.identify(&named).await.context(format_args!("store `{}`", named.name))?);
        }
        let filters = FilterListing::of(archive, id, stores).await?;
        let inventory = archive.objects.inventory(id).await?;
        if inventory.is_index_lost() {
            bail!(
                Refused,
                "the partition's index is lost, so its garbage is not collected; run `coldlog verify --repair`"
            );
        }
        let mut scan = PartitionScan::default();
        self.scan_copies(&inventory, &mut scan.garbage).await?;
        self.scan_all_unindexed(&inventory, &mut scan).await?;
        self.scan_tombstones(&inventory, &mut scan.garbage);
        self.scan_superseded_facts(&inventory, &mut scan.garbage).await?;
        scan.garbage.extend(filter_garbage(&self.index.partition(id), filters, &inventory.view).await?);
        Ok(scan)
    }

    /// Finds the unfinished uploads in every store, and the test objects that an interrupted `doctor` left.
    pub(in crate::maintenance) async fn scan_abandoned_writes(&self) -> Result<Vec<Garbage>> {
        let mut garbage = Vec::new();
        for (store, named) in self.index.archive.stores.all_checked().await? {
            for unfinished in
                named.store.list_unfinished().await?.into_iter().filter(|write| self.is_past_grace(write.since_ms))
            {
                let key = unfinished.key.clone();
                garbage.push(Garbage {
                    store,
                    key,
                    reason: "abandoned upload",
                    removal: Removal::Unfinished(unfinished),
                });
            }
            for name in named.store.list(layout::DOCTOR, coldlog_store::Filter::All).await? {
                let key = format!("{}{name}", layout::DOCTOR);
                if self.modified_ms(store, &key).await?.is_some_and(|modified| self.is_past_grace(modified)) {
                    garbage.push(Garbage { store, key, reason: "left by doctor", removal: Removal::Object });
                }
            }
        }
        Ok(garbage)
    }

    /// Deletes one of the [`Garbage::groups`].
    pub(in crate::maintenance) async fn remove(&self, group: &[Garbage]) -> Result<()> {
        let Some(garbage) = group.first() else { return Ok(()) };
        let archive = &self.index.archive;
        let partition = |id| self.index.partition(id);
        match &garbage.removal {
            Removal::Object => archive.stores.get_checked(garbage.store).await?.delete(&garbage.key).await,
            Removal::LogStart { limit_key } => {
                let store = archive.stores.get_checked(garbage.store).await?;
                store.put(limit_key, Bytes::new()).await?;
                store.delete(&garbage.key).await
            }
            Removal::TombstoneThenObject(id, key) => {
                write_tombstone(archive, &partition(id), key, DeleteReason::Trimmed).await?;
                archive.stores.get_checked(garbage.store).await?.delete(&garbage.key).await
            }
            Removal::Unfinished(write) => archive.stores.get(garbage.store).await?.discard_unfinished(write).await,
            Removal::Copy(id, copy) => remove_copy(archive, &partition(id), copy).await,
            Removal::Replaced { partition: id, copy, replacement } => {
                remove_replaced(archive, &partition(id), copy, replacement).await
            }
            Removal::Segment(id, _) => {
                let keys = group.iter().filter_map(Garbage::live_segment).collect();
                delete_all(archive, &partition(id), keys, DeleteReason::Trimmed).await
            }
            Removal::Filter(id, filter) => filter.delete(&partition(id), false).await,
            Removal::FromFilter(id, filter) => rewrite_filter(&partition(id), *filter).await,
        }
    }

    /// Finds the indexed copies that are deleted, replaced or below the log start.
    async fn scan_copies(&self, inventory: &Inventory, garbage: &mut Vec<Garbage>) -> Result<()> {
        let Inventory { partition: id, view, .. } = inventory;
        let keep = self.index.archive.setup.policy(&id.topic).keep_deleted;
        // All replaced copies of a segment go or stay together, since `move` relies on the oldest going first.
        let mut kept_segment = None;
        for copy in view.copies() {
            let (reason, removal) = match (view.tombstone(&copy.key), view.get(&copy.key)) {
                (Some(tombstone), _) if self.is_past_grace(tombstone.at_ms) && !is_kept(tombstone, keep) => {
                    ("unfinished delete", Removal::Copy(id.clone(), *copy))
                }
                (_, Some(in_use)) if in_use != copy => {
                    if kept_segment == Some(copy.key) || !self.is_safe_replacement(id, in_use).await? {
                        kept_segment = Some(copy.key);
                        continue;
                    }
                    ("replaced", Removal::Replaced { partition: id.clone(), copy: *copy, replacement: *in_use })
                }
                (_, Some(in_use))
                    if in_use == copy && is_deleted(view, copy) && self.is_past_grace(copy.stored_at_ms) =>
                {
                    ("below the log start", Removal::Segment(id.clone(), *copy))
                }
                _ => continue,
            };
            let is_revision =
                matches!(removal, Removal::Replaced { replacement, .. } if replacement.attempt == copy.attempt);
            let key = if is_revision { layout::meta(id, copy) } else { layout::log(id, &copy.key, copy.attempt) };
            garbage.push(Garbage { store: copy.store, key, reason, removal });
        }
        Ok(())
    }

    /// Adds the unindexed objects that are garbage or need a repair to the scan's result, in order.
    async fn scan_all_unindexed(&self, inventory: &Inventory, scan: &mut PartitionScan) -> Result<()> {
        let accounted = &AccountedOffsets::new(&inventory.view);
        let scan_one = |object: DataObject| async move {
            let mut found = PartitionScan::default();
            self.scan_unindexed(inventory, accounted, object, &mut found).await.map(|()| found)
        };
        let mut results = stream::iter(inventory.unindexed()).map(scan_one).buffered(PARALLEL_OBJECTS);
        while let Some(found) = results.try_next().await? {
            scan.garbage.extend(found.garbage);
            scan.unindexed.extend(found.unindexed);
        }
        Ok(())
    }

    /// Adds an unindexed object to the scan's result if it is garbage or needs a repair.
    async fn scan_unindexed(
        &self,
        inventory: &Inventory,
        accounted: &AccountedOffsets<'_>,
        object: DataObject,
        scan: &mut PartitionScan,
    ) -> Result<()> {
        let key = object.name.key(&inventory.partition);
        let Some(modified_ms) = self.modified_ms(object.store, &key).await?.filter(|time| self.is_past_grace(*time))
        else {
            return Ok(());
        };
        let reason = match self.classify_unindexed(inventory, &object).await? {
            UnindexedKind::Deleted => "of a deleted segment",
            UnindexedKind::BelowLogStart(segment) => {
                let removal = Removal::TombstoneThenObject(inventory.partition.clone(), segment);
                scan.garbage.push(Garbage { store: object.store, key, reason: "below the log start", removal });
                return Ok(());
            }
            // This removal writes a tombstone first. Without one, if Kafka deleted the later upload, a repair could
            // index this earlier upload while it is being removed.
            UnindexedKind::Retried(segment) if self.is_past_minimum_age(modified_ms) => {
                let removal = Removal::TombstoneThenObject(inventory.partition.clone(), segment);
                scan.garbage.push(Garbage { store: object.store, key, reason: "replaced", removal });
                return Ok(());
            }
            UnindexedKind::Unpaired(_) if self.is_unattended && !accounted.contains(object.name.start) => {
                return Ok(());
            }
            UnindexedKind::Unpaired(reason) if self.is_past_minimum_age(modified_ms) => reason,
            UnindexedKind::Replaced if self.is_past_minimum_age(modified_ms) => "replaced",
            UnindexedKind::NeedsRepair => {
                scan.unindexed.push(UnindexedObject { store: object.store, key });
                return Ok(());
            }
            _ => return Ok(()),
        };
        scan.garbage.push(Garbage { store: object.store, key, reason, removal: Removal::Object });
        Ok(())
    }

    async fn classify_unindexed(&self, inventory: &Inventory, object: &DataObject) -> Result<UnindexedKind> {
        let archive = &self.index.archive;
        let Inventory { partition: id, view, .. } = inventory;
        let DataName { start, id: segment, attempt, .. } = object.name;
        if let Some(tombstone) = view.tombstones_starting_at(start).iter().find(|tombstone| tombstone.key.id == segment)
        {
            let is_due = self.is_past_grace(tombstone.at_ms)
                && !is_kept(tombstone, archive.setup.policy(&id.topic).keep_deleted);
            return Ok(if is_due { UnindexedKind::Deleted } else { UnindexedKind::Keep });
        }
        // A repeated move or rekey writes these same names again, so they are never safe to delete, however old.
        let in_use = view.live_starting_at(start).find(|entry| entry.key.id == segment);
        let is_later_revision = |entry: &Entry| entry.attempt == attempt && object.name.revision > Some(entry.revision);
        if in_use.is_some_and(|entry| is_later_revision(entry) || entry.moved_to(object.store).attempt == attempt) {
            return Ok(UnindexedKind::Keep);
        }
        let siblings = inventory.objects_of_attempt(object);
        let has_log = siblings.iter().any(|sibling| sibling.name.revision.is_none());
        let meta = if object.name.revision.is_some() { Some(object) } else { siblings.last() };
        let Some(meta) = meta.filter(|meta| meta.name.revision.is_some()) else {
            return Ok(UnindexedKind::Unpaired("unfinished upload"));
        };
        // The `.log` may have been written after the listing passed its name.
        if !has_log && !self.exists(object.store, &DataName { revision: None, ..object.name }.key(id)).await? {
            return Ok(UnindexedKind::Unpaired("has no log"));
        }
        Ok(match (read_entry(archive, id, meta).await?, in_use) {
            (Some(entry), _) if is_deleted(view, &entry) => UnindexedKind::BelowLogStart(entry.key),
            (Some(_), Some(in_use)) if self.is_safe_replacement(id, in_use).await? => UnindexedKind::Replaced,
            (Some(_), Some(_)) => UnindexedKind::Keep,
            (Some(entry), None) if was_retried(archive, id, view, &entry).await? => UnindexedKind::Retried(entry.key),
            _ => UnindexedKind::NeedsRepair,
        })
    }

    /// Finds the tombstones of segments that have no objects left. A tombstone is therefore always removed in a later
    /// run than its data.
    fn scan_tombstones(&self, inventory: &Inventory, garbage: &mut Vec<Garbage>) {
        let Inventory { partition: id, view, .. } = inventory;
        let with_data: BTreeSet<_> = inventory.data.iter().map(|object| (object.name.start, object.name.id)).collect();
        let end_tombstone = end_tombstone(view);
        for (tree, store, name) in inventory.all_names() {
            let IndexName::Gone(tombstone @ Tombstone { key, .. }) = name else { continue };
            let has_no_objects = view.copies_of(&key).is_empty() && !with_data.contains(&(key.start, key.id));
            let is_needed = matches!(tree, Tree::Index) && end_tombstone == Some(tombstone);
            if has_no_objects && !is_needed && self.is_past_minimum_age(tombstone.at_ms) {
                let key = tree.name(id, &name);
                garbage.push(Garbage { store, key, reason: "old tombstone", removal: Removal::Object });
            }
        }
    }

    /// Finds the facts and leader epochs that later ones supersede. The later name must be older than [`MINIMUM_AGE`],
    /// because a running listing that missed the later name must still find the earlier one.
    async fn scan_superseded_facts(&self, inventory: &Inventory, garbage: &mut Vec<Garbage>) -> Result<()> {
        let Inventory { partition: id, view, .. } = inventory;
        let combined_view = inventory.combined_view();
        let is_replaced = |replacement: &IndexView, name: &IndexName| match *name {
            IndexName::Leader(epoch) => replacement.leader_epoch() > Some(epoch),
            _ => replacement.facts().supersedes(name, combined_view.facts()),
        };
        let candidates: Vec<_> = inventory.all_names().filter(|(.., name)| is_replaced(view, name)).collect();
        if candidates.is_empty() {
            return Ok(());
        }
        let limit_of = |name: &IndexName| match *name {
            IndexName::Start(offset) => combined_view.facts().epoch_limit_of(offset).map(PartitionFact::Trim),
            _ => None,
        };
        let mut old_enough = Vec::new();
        for name in inventory.names.iter().filter(|name| !matches!(name, IndexName::Live(_) | IndexName::Gone(_))) {
            // If `start-<offset>` has a companion with a leader epoch, only the companion counts.
            if limit_of(name).is_none()
                && self.is_object_past_minimum_age(StoreId::DEFAULT, &Tree::Index.name(id, name)).await?
            {
                old_enough.push(*name);
            }
        }
        let old_enough = IndexView::from_names(old_enough);
        let plain_starts: BTreeSet<Offset> = inventory
            .all_names()
            .filter_map(|(.., name)| if let IndexName::Start(offset) = name { Some(offset) } else { None })
            .collect();
        for (tree, store, name) in candidates {
            if !is_replaced(&old_enough, &name) {
                continue;
            }
            let key = tree.name(id, &name);
            // Without the fact that limits it, a plain log start would apply under every epoch. The fact therefore
            // stays until every listing that could have seen the plain log start has ended.
            if let IndexName::Fact(PartitionFact::Trim(limit)) = name
                && (plain_starts.contains(&limit.offset) || !self.is_object_past_minimum_age(store, &key).await?)
            {
                continue;
            }
            let limit_key = limit_of(&name).map(|limit| tree.name(id, &IndexName::Fact(limit)));
            let removal = limit_key.map_or(Removal::Object, |limit_key| Removal::LogStart { limit_key });
            garbage.push(Garbage { store, key, reason: "outdated", removal });
        }
        Ok(())
    }

    /// Returns true if a copy is intact and old enough that the copies it replaces can be deleted.
    async fn is_safe_replacement(&self, id: &PartitionId, entry: &Entry) -> Result<bool> {
        Ok(self.is_object_past_minimum_age(entry.store, &layout::meta(id, entry)).await?
            && self.index.archive.objects.is_intact(id, entry).await?)
    }

    /// Returns true if this time is at least the grace period ago.
    pub(super) fn is_past_grace(&self, time_ms: i64) -> bool {
        runtime::now_ms().saturating_sub(time_ms) >= self.grace.as_millis() as i64
    }

    /// Returns true if this time is past the grace period, and so long ago that no running operation can rely on it.
    fn is_past_minimum_age(&self, time_ms: i64) -> bool {
        self.is_past_grace(time_ms) && runtime::now_ms().saturating_sub(time_ms) >= MINIMUM_AGE.as_millis() as i64
    }

    async fn is_object_past_minimum_age(&self, store: StoreId, key: &str) -> Result<bool> {
        Ok(self.modified_ms(store, key).await?.is_some_and(|modified| self.is_past_minimum_age(modified)))
    }

    /// Returns the object's modification time, or `None` if it does not exist or the store does not report one.
    async fn modified_ms(&self, store: StoreId, key: &str) -> Result<Option<i64>> {
        let status = self.index.archive.stores.get(store).await?.status_if_exists(key).await?;
        Ok(status.and_then(|status| status.modified_ms))
    }

    async fn exists(&self, store: StoreId, key: &str) -> Result<bool> {
        Ok(self.index.archive.stores.get(store).await?.status_if_exists(key).await?.is_some())
    }
}

/// Returns the tombstone that must stay after Kafka has deleted all of the partition's segments. It is the tombstone
/// with the highest end offset.
///
/// Until a log start is recorded, only this tombstone shows where the partition ends. If the log was compacted, the
/// tombstone is
// also the only evidence that the plugin's copies had replaced those from `tier` or the API.
fn end_tombstone(view: &IndexView) -> Option<Tombstone> {
    let deleted_by_kafka = view.tombstones().iter().filter(|tombstone| tombstone.reason == DeleteReason::Kafka);
    let last = deleted_by_kafka.max_by_key(|tombstone| tombstone.key.end)?;
    let mut log_starts = view.facts().trims().iter().chain(view.facts().kafka_starts());
    let is_cleaned =
        view.facts().kafka_cleaned_until(last.key.end).is_some() || view.version().cleaned_until > Offset::ZERO;
    let is_emptied = if is_cleaned { view.plugin_segments().next().is_none() } else { view.live().next().is_none() };
    (is_emptied && !log_starts.any(|start| start.offset >= last.key.end)).then_some(*last)
}

/// The classification of an object that no index entry refers to.
enum UnindexedKind {
    /// A tombstone covers the object, so no upload of it can be acknowledged.
    Deleted,
    /// A log start covers this segment, which has no tombstone yet.
    BelowLogStart(SegmentKey),
    /// Kafka later uploaded the offsets of this segment under another id.
    Retried(SegmentKey),
    /// The object is a `.log` or a `.meta` without its counterpart. The field is the reason to report.
    Unpaired(&'static str),
    /// Another copy of the segment is in use, and is intact and old enough.
    Replaced,
    /// The object may be the only copy of its segment.
    NeedsRepair,
    /// The object may still be needed, or is not old enough.
    Keep,
}
