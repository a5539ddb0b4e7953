//! An in-memory snapshot of one partition's index.

use std::{ops::Range, sync::Arc};

use coldlog_format::{
    kafka::{LeaderEpoch, Offset},
    segment::{Entry, IndexName, LogStart, LogVersion, Origin, PartitionFact, SegmentKey, Tombstone},
};

use super::{
    facts::{CurrentVersion, PartitionFacts},
    lineage::LineageCache,
};

/// Up to this many new names are inserted one by one. For more, it is quicker to sort all names again.
const MAX_INSERTS: usize = 16;

/// The contents of a partition's index at one moment. The order in which names are added does not affect the result.
#[derive(Clone, Debug, Default)]
pub struct IndexView {
    /// All segment copies in ascending order, including those that are superseded or have a tombstone.
    copies: Vec<Entry>,
    /// The tombstones in ascending order.
    tombstones: Vec<Tombstone>,
    /// The offsets of the segments by their last epoch, in ascending order of epoch.
    epoch_extents: Vec<EpochExtent>,
    since_ms: Option<i64>,
    facts: PartitionFacts,
    version: CurrentVersion,
    /// The complete segments below the first index entry whose own entries are lost, in ascending order.
    pub(super) lost_entries: Vec<Entry>,
    leader_epoch: Option<LeaderEpoch>,
    pub(super) lineages: LineageCache,
}

/// A range of offsets that contains every segment with this last epoch. It does not shrink when a segment is removed.
#[derive(Clone, Debug)]
pub(super) struct EpochExtent {
    pub last_epoch: LeaderEpoch,
    pub offsets: Range<Offset>,
}

impl IndexView {
    /// Builds a view from the names in an index.
    pub fn from_names(names: impl IntoIterator<Item = IndexName>) -> Self {
        let names = names.into_iter();
        let mut view = Self { copies: Vec::with_capacity(names.size_hint().0), ..Self::default() };
        view.add(names);
        view.copies.shrink_to_fit();
        view
    }

    pub(super) fn add(&mut self, names: impl IntoIterator<Item = IndexName>) {
        let sorted_copies = self.copies.len();
        let sorted_tombstones = self.tombstones.len();
        let mut facts = Vec::new();
        for name in names {
            match name {
                IndexName::Live(entry) => {
                    self.extend_epoch_extent(&entry.key);
                    self.copies.push(entry);
                }
                IndexName::Gone(tombstone) => self.tombstones.push(tombstone),
                IndexName::Since(time) => self.since_ms = Some(self.since_ms.map_or(time, |since| since.min(time))),
                IndexName::Start(_) | IndexName::Fact(_) => facts.push(name),
                IndexName::Leader(epoch) => self.leader_epoch = self.leader_epoch.max(Some(epoch)),
            }
        }
        if !facts.is_empty() {
            self.facts.add(&facts);
        }
        sort_in_appended(&mut self.copies, sorted_copies);
        sort_in_appended(&mut self.tombstones, sorted_tombstones);
        let mut lost = std::mem::take(&mut self.lost_entries);
        lost.retain(|entry| !self.contains(&IndexName::Live(*entry)) && !self.has_tombstone(&entry.key));
        self.lost_entries = lost;
        self.update_derived_state();
    }

    fn extend_epoch_extent(&mut self, key: &SegmentKey) {
        let last_epoch = key.last_epoch;
        match self.epoch_extents.binary_search_by_key(&last_epoch, |extent| extent.last_epoch) {
            Ok(position) => {
                let offsets = &mut self.epoch_extents[position].offsets;
                *offsets = offsets.start.min(key.start)..offsets.end.max(key.end);
            }
            Err(position) => self.epoch_extents.insert(position, EpochExtent { last_epoch, offsets: key.offsets() }),
        }
    }

    /// Returns the extent of the segments of each last epoch. A test that holds for an extent need not be repeated for
    /// each of its segments.
    pub(super) fn epoch_extents(&self) -> &[EpochExtent] {
        &self.epoch_extents
    }

    fn update_derived_state(&mut self) {
        self.version = self.facts.version(|version| {
            let is_of_version = |entry: &Entry| entry.origin != Origin::Plugin && LogVersion::of(&entry.key) == version;
            self.live().any(|entry| is_of_version(entry) && !self.facts.is_trimmed(&entry.key))
        });
        self.lineages = LineageCache::default();
    }

    /// Returns true if adding the name would change nothing.
    pub fn contains(&self, name: &IndexName) -> bool {
        match *name {
            IndexName::Live(entry) => self.copies.binary_search(&entry).is_ok(),
            IndexName::Gone(tombstone) => self.tombstones.binary_search(&tombstone).is_ok(),
            IndexName::Since(time) => self.since_ms.is_some_and(|since| since <= time),
            IndexName::Start(_) | IndexName::Fact(_) => self.facts.contains(name),
            IndexName::Leader(epoch) => self.leader_epoch >= Some(epoch),
        }
    }

    pub(super) fn remove_copy(&mut self, copy: &Entry) {
        if let Ok(position) = self.copies.binary_search(copy) {
            self.copies.remove(position);
        }
        self.lost_entries.retain(|entry| entry != copy);
        self.update_derived_state();
    }

    pub(super) fn has_same_names(&self, other: &Self) -> bool {
        let markers = |view: &Self| (view.since_ms, view.leader_epoch);
        self.facts == other.facts
            && self.lost_entries == other.lost_entries
            && self.copies == other.copies
            && self.tombstones == other.tombstones
            && markers(self) == markers(other)
    }

    /// Returns the number of copies and tombstones. Facts and markers are not counted.
    pub(super) fn name_count(&self) -> usize {
        self.copies.len() + self.tombstones.len()
    }

    /// Returns the current copy of each segment that has no tombstone, in order of start offset.
    pub fn live(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.live_among(&self.copies)
    }

    /// Returns the live segments that Kafka uploaded through the plugin.
    pub fn plugin_segments(&self) -> impl Iterator<Item = &Entry> {
        self.live().filter(|entry| entry.origin == Origin::Plugin)
    }

    /// Returns the live segments that are stored under this partition, which leaves out the attached ones.
    pub fn own_segments(&self) -> impl Iterator<Item = &Entry> {
        self.live().filter(|entry| !entry.key.is_attached())
    }

    /// Returns true if the partition was restored, and serves an earlier partition's segments.
    pub fn has_attachment(&self) -> bool {
        self.contains(&IndexName::Fact(PartitionFact::Attached))
    }

    /// Returns true if complete segments are stored below the first index entry, which means that their entries are
    /// lost.
    pub fn has_lost_entries(&self) -> bool {
        !self.lost_entries.is_empty()
    }

    fn live_among<'a>(&'a self, copies: &'a [Entry]) -> impl DoubleEndedIterator<Item = &'a Entry> {
        copies
            .chunk_by(|a, b| a.key == b.key)
            .filter_map(<[Entry]>::last)
            .filter(|entry| !self.has_tombstone(&entry.key))
    }

    /// Returns the current copy of a segment, or `None` if the segment is unknown or has a tombstone.
    pub fn get(&self, key: &SegmentKey) -> Option<&Entry> {
        self.live_among(self.copies_of(key)).next()
    }

    /// Returns every copy that has a `.live` name, including superseded and deleted ones.
    pub fn copies(&self) -> &[Entry] {
        &self.copies
    }

    /// Returns every copy of one segment. The current copy is the last.
    pub fn copies_of(&self, key: &SegmentKey) -> &[Entry] {
        let from = self.copies.partition_point(|entry| entry.key < *key);
        &self.copies[from..self.copies.partition_point(|entry| entry.key <= *key)]
    }

    /// Returns true if the segment has a tombstone.
    pub fn has_tombstone(&self, key: &SegmentKey) -> bool {
        self.tombstone(key).is_some()
    }

    /// Returns the segment's earliest tombstone.
    pub fn tombstone(&self, key: &SegmentKey) -> Option<&Tombstone> {
        self.tombstones
            .get(self.tombstones.partition_point(|tombstone| tombstone.key < *key))
            .filter(|found| found.key == *key)
    }

    /// Returns the tombstones of the segments whose first offset is `start`.
    pub fn tombstones_starting_at(&self, start: Offset) -> &[Tombstone] {
        let from = self.tombstones.partition_point(|tombstone| tombstone.key.start < start);
        &self.tombstones[from..self.tombstones.partition_point(|tombstone| tombstone.key.start <= start)]
    }

    /// Returns the live segments whose first offset is `start`.
    pub fn live_starting_at(&self, start: Offset) -> impl Iterator<Item = &Entry> {
        let from = self.copies.partition_point(|entry| entry.key.start < start);
        self.live_among(&self.copies[from..self.copies.partition_point(|entry| entry.key.start <= start)])
    }

    /// Returns all tombstones in ascending order.
    pub fn tombstones(&self) -> &[Tombstone] {
        &self.tombstones
    }

    /// Returns a tombstone for each copy that is deleted but still has its `.live` name.
    pub fn tombstones_with_data(&self) -> impl Iterator<Item = &Tombstone> {
        self.copies.iter().filter_map(|copy| self.tombstone(&copy.key))
    }

    /// Returns the view without the plugin's segments. Kafka may delete those segments at any time, so other writers
    /// cannot count their records as archived.
    pub fn without_plugin_segments(self: Arc<Self>) -> Arc<Self> {
        if self.copies.iter().all(|copy| copy.origin != Origin::Plugin) {
            return self;
        }
        let mut filtered = Arc::unwrap_or_clone(self);
        filtered.copies.retain(|copy| copy.origin != Origin::Plugin);
        filtered.lost_entries.clear();
        filtered.lineages = LineageCache::default();
        Arc::new(filtered)
    }

    /// Predicts the segment that a sequential reader will read after this one.
    pub fn successor(&self, key: &SegmentKey) -> Option<&Entry> {
        const MAX_CANDIDATES: usize = 8;
        let candidates = &self.copies[..self.copies.partition_point(|entry| entry.key.start <= key.end)];
        let nearest = self.live_among(candidates).rev().take(MAX_CANDIDATES);
        nearest.filter(|entry| entry.key.end > key.end).max_by_key(|entry| (entry.key.last_epoch, entry.key.start))
    }

    /// Returns the time in the partition's earliest `since-` marker, or `None` if it has no marker.
    pub fn since_ms(&self) -> Option<i64> {
        self.since_ms
    }

    /// Returns the partition's log starts, epoch history and other facts.
    pub fn facts(&self) -> &PartitionFacts {
        &self.facts
    }

    /// Returns the log version that readers see.
    pub fn version(&self) -> CurrentVersion {
        self.version
    }

    /// Returns true after `DeletePartition` or a purge, both of which delete the copies of every origin.
    pub fn is_deleted(&self) -> bool {
        self.facts.trims().contains(&LogStart::DELETED)
    }

    /// Returns true if Kafka has deleted the topic. The copies that `tier` made remain.
    pub fn is_deleted_by_kafka(&self) -> bool {
        self.facts.kafka_starts().contains(&LogStart::DELETED)
    }

    /// Returns true if a deletion covers the whole segment, even if the segment has no tombstone yet.
    pub fn is_erased(&self, key: &SegmentKey, origin: Origin) -> bool {
        match origin {
            Origin::Plugin => self.is_deleted() || self.is_deleted_by_kafka(),
            Origin::Api | Origin::Tier => self.facts.is_trimmed(key),
        }
    }

    /// Returns the highest leader epoch in any name of the partition, or 0 if there is none.
    pub fn highest_epoch(&self) -> LeaderEpoch {
        let keys = self.copies.iter().map(|copy| copy.key).chain(self.tombstones.iter().map(|gone| gone.key));
        let recorded = self.facts.history().last().map(|last| last.epoch);
        keys.map(|key| key.last_epoch).chain(recorded).chain(self.leader_epoch).max().unwrap_or(LeaderEpoch::ZERO)
    }

    /// Returns the highest leader epoch that was recorded for fencing.
    pub fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.leader_epoch
    }
}

/// Makes `items` ascending and distinct again. Its first `sorted` items are so already.
fn sort_in_appended<T: Ord>(items: &mut Vec<T>, sorted: usize) {
    if items.len() - sorted > MAX_INSERTS {
        items.sort_unstable();
        return items.dedup();
    }
    for item in items.split_off(sorted) {
        if let Err(position) = items.binary_search(&item) {
            items.insert(position, item);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, cmp::Ordering};

    use super::*;

    /// A number that counts how often it is compared.
    struct Counted<'a>(u32, &'a Cell<usize>);

    impl Ord for Counted<'_> {
        fn cmp(&self, other: &Self) -> Ordering {
            self.1.set(self.1.get() + 1);
            self.0.cmp(&other.0)
        }
    }

    impl PartialOrd for Counted<'_> {
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
            Some(self.cmp(other))
        }
    }

    impl PartialEq for Counted<'_> {
        fn eq(&self, other: &Self) -> bool {
            self.cmp(other).is_eq()
        }
    }

    impl Eq for Counted<'_> {}

    #[test]
    fn adding_a_name_does_not_compare_it_with_every_other() {
        let comparisons = Cell::new(0);
        let mut items = Vec::new();
        for number in (0..2000).map(|step| step * 7 % 1000) {
            let sorted = items.len();
            items.push(Counted(number, &comparisons));
            sort_in_appended(&mut items, sorted);
        }
        assert!(items.iter().map(|item| item.0).eq(0..1000));
        assert!(comparisons.get() <= 2000 * 12, "{comparisons:?}");
    }

    #[test]
    fn the_highest_generation_is_used_unless_there_is_a_tombstone() {
        let first = Entry::example(0..10, 0, 0);
        let moved = Entry { generation: 2, attempt: 1, ..first };
        let mut view = IndexView::default();
        view.add([IndexName::Live(moved), IndexName::Live(first)]);
        assert_eq!(view.live().collect::<Vec<_>>(), [&moved]);

        let gone =
            Tombstone { key: first.key, at_ms: 0, reason: coldlog_format::segment::DeleteReason::Kafka, keep_ms: 0 };
        view.add([IndexName::Gone(gone), IndexName::Live(Entry { generation: 3, ..first })]);
        assert_eq!((view.get(&first.key), view.copies_of(&first.key).len()), (None, 3));
    }

    #[test]
    fn log_start_and_leader_epoch_never_decrease() {
        let mut view = IndexView::default();
        view.add([
            IndexName::Start(Offset(9)),
            IndexName::Leader(LeaderEpoch(4)),
            IndexName::Start(Offset(3)),
            IndexName::Leader(LeaderEpoch(2)),
        ]);
        assert_eq!((view.facts().trims()[0].offset, view.leader_epoch()), (Offset(9), Some(LeaderEpoch(4))));
    }
}
