//! A partition's index at one moment.

use std::sync::Arc;

use coldlog_format::segment::{Entry, IndexName, LogStart, LogVersion, Origin, SegmentKey, Tombstone};

use super::{
    facts::{CurrentVersion, PartitionFacts},
    lineage::LineageCache,
};

/// Names only ever add to a view, in any order, with the same result.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Sorted. Superseded and tombstoned copies are here too.
    copies: Vec<Entry>,
    /// Sorted.
    tombstones: Vec<Tombstone>,
    since_ms: Option<i64>,
    facts: PartitionFacts,
    version: CurrentVersion,
    /// Whole segments below the first entry, whose entries are lost. Sorted.
    pub(super) lost_entries: Vec<Entry>,
    leader_epoch: Option<i32>,
    pub(super) lineages: LineageCache,
}

impl View {
    pub fn of(names: impl IntoIterator<Item = IndexName>) -> Self {
        let names = names.into_iter();
        let mut view = Self { copies: Vec::with_capacity(names.size_hint().0), ..Self::default() };
        view.add(names);
        view.copies.shrink_to_fit();
        view
    }

    pub(super) fn add(&mut self, names: impl IntoIterator<Item = IndexName>) {
        let mut facts = Vec::new();
        for name in names {
            match name {
                IndexName::Live(entry) => self.copies.push(entry),
                IndexName::Gone(tombstone) => self.tombstones.push(tombstone),
                IndexName::Since(time) => self.since_ms = Some(self.since_ms.map_or(time, |since| since.min(time))),
                IndexName::Start(_) | IndexName::Fact(_) => facts.push(name),
                IndexName::Leader(epoch) => self.leader_epoch = self.leader_epoch.max(Some(epoch)),
            }
        }
        if !facts.is_empty() {
            self.facts.add(&facts);
        }
        self.copies.sort_unstable();
        self.copies.dedup();
        self.tombstones.sort();
        self.tombstones.dedup();
        let mut lost = std::mem::take(&mut self.lost_entries);
        lost.retain(|entry| !self.knows(&IndexName::Live(*entry)) && !self.is_gone(&entry.key));
        self.lost_entries = lost;
        self.update_derived_state();
    }

    fn update_derived_state(&mut self) {
        self.version = self.facts.version(|version| {
            let is_of_version = |entry: &Entry| entry.origin != Origin::Plugin && LogVersion::of(&entry.key) == version;
            self.live().any(|entry| is_of_version(entry) && !self.facts.is_trimmed(&entry.key))
        });
        self.lineages = LineageCache::default();
    }

    /// Whether adding the name would change nothing.
    pub fn knows(&self, name: &IndexName) -> bool {
        match *name {
            IndexName::Live(entry) => self.copies.binary_search(&entry).is_ok(),
            IndexName::Gone(tombstone) => self.tombstones.binary_search(&tombstone).is_ok(),
            IndexName::Since(time) => self.since_ms.is_some_and(|since| since <= time),
            IndexName::Start(_) | IndexName::Fact(_) => self.facts.contains(name),
            IndexName::Leader(epoch) => self.leader_epoch >= Some(epoch),
        }
    }

    pub(super) fn remove_copy(&mut self, copy: &Entry) {
        self.copies.retain(|entry| entry != copy);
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

    pub(super) fn name_count(&self) -> usize {
        self.copies.len() + self.tombstones.len()
    }

    /// The copy in use of each segment that is not deleted, by start offset.
    pub fn live(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.live_among(&self.copies)
    }

    pub fn kafkas(&self) -> impl Iterator<Item = &Entry> {
        self.live().filter(|entry| entry.origin == Origin::Plugin)
    }

    /// True if the data has whole segments below the first entry.
    pub fn has_lost_entries(&self) -> bool {
        !self.lost_entries.is_empty()
    }

    fn live_among<'a>(&'a self, copies: &'a [Entry]) -> impl DoubleEndedIterator<Item = &'a Entry> {
        copies.chunk_by(|a, b| a.key == b.key).filter_map(<[Entry]>::last).filter(|entry| !self.is_gone(&entry.key))
    }

    pub fn get(&self, key: &SegmentKey) -> Option<&Entry> {
        self.live_among(self.copies_of(key)).next()
    }

    /// Every copy that has a `.live` name, deleted or not.
    pub fn copies(&self) -> &[Entry] {
        &self.copies
    }

    pub fn copies_of(&self, key: &SegmentKey) -> &[Entry] {
        let from = self.copies.partition_point(|entry| entry.key < *key);
        &self.copies[from..self.copies.partition_point(|entry| entry.key <= *key)]
    }

    pub fn is_gone(&self, key: &SegmentKey) -> bool {
        self.tombstone(key).is_some()
    }

    /// The earliest, if there are several.
    pub fn tombstone(&self, key: &SegmentKey) -> Option<&Tombstone> {
        self.tombstones
            .get(self.tombstones.partition_point(|tombstone| tombstone.key < *key))
            .filter(|found| found.key == *key)
    }

    /// Those of the segments that begin at `start`.
    pub fn tombstones_from(&self, start: i64) -> &[Tombstone] {
        let from = self.tombstones.partition_point(|tombstone| tombstone.key.start < start);
        &self.tombstones[from..self.tombstones.partition_point(|tombstone| tombstone.key.start <= start)]
    }

    /// The segments that begin at `start`.
    pub fn live_from(&self, start: i64) -> impl Iterator<Item = &Entry> {
        let from = self.copies.partition_point(|entry| entry.key.start < start);
        self.live_among(&self.copies[from..self.copies.partition_point(|entry| entry.key.start <= start)])
    }

    pub fn tombstones(&self) -> &[Tombstone] {
        &self.tombstones
    }

    pub fn tombstones_with_data(&self) -> impl Iterator<Item = &Tombstone> {
        self.copies.iter().filter_map(|copy| self.tombstone(&copy.key))
    }

    /// Without the segments that Kafka may delete at any time, which nobody else can count on.
    pub fn lasting(self: Arc<Self>) -> Arc<Self> {
        if self.copies.iter().all(|copy| copy.origin != Origin::Plugin) {
            return self;
        }
        let mut filtered = Arc::unwrap_or_clone(self);
        filtered.copies.retain(|copy| copy.origin != Origin::Plugin);
        filtered.lost_entries.clear();
        filtered.lineages = LineageCache::default();
        Arc::new(filtered)
    }

    /// A guess at the segment that a reader of this one goes on to.
    pub fn successor(&self, key: &SegmentKey) -> Option<&Entry> {
        const MAX_CANDIDATES: usize = 8;
        let candidates = &self.copies[..self.copies.partition_point(|entry| entry.key.start <= key.end)];
        let nearest = self.live_among(candidates).rev().take(MAX_CANDIDATES);
        nearest.filter(|entry| entry.key.end > key.end).max_by_key(|entry| (entry.key.last_epoch, entry.key.start))
    }

    pub fn since_ms(&self) -> Option<i64> {
        self.since_ms
    }

    pub fn facts(&self) -> &PartitionFacts {
        &self.facts
    }

    /// The log version that readers see.
    pub fn version(&self) -> CurrentVersion {
        self.version
    }

    /// True after `DeletePartition` or a purge, which delete the copies of every origin.
    pub fn is_deleted(&self) -> bool {
        self.facts.trims().contains(&LogStart::DELETED)
    }

    /// True once Kafka has deleted the topic. The copies that `tier` made stay.
    pub fn is_deleted_by_kafka(&self) -> bool {
        self.facts.kafka_starts().contains(&LogStart::DELETED)
    }

    /// True if a deletion covers the whole segment, even if it has no tombstone yet.
    pub fn is_erased(&self, key: &SegmentKey, origin: Origin) -> bool {
        match origin {
            Origin::Plugin => self.is_deleted() || self.is_deleted_by_kafka(),
            Origin::Api | Origin::Tier => self.facts.is_trimmed(key),
        }
    }

    /// The highest leader epoch that the archive has seen.
    pub fn highest_epoch(&self) -> i32 {
        let keys = self.copies.iter().map(|copy| copy.key).chain(self.tombstones.iter().map(|gone| gone.key));
        let recorded = self.facts.history().last().map(|last| last.epoch);
        keys.map(|key| key.last_epoch).chain(recorded).chain(self.leader_epoch).max().unwrap_or(0)
    }

    pub fn leader_epoch(&self) -> Option<i32> {
        self.leader_epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_generation_wins_and_a_tombstone_beats_them_all() {
        let first = Entry::example(0..10, 0, 0);
        let moved = Entry { generation: 2, attempt: 1, ..first };
        let mut view = View::default();
        view.add([IndexName::Live(moved), IndexName::Live(first)]);
        assert_eq!(view.live().collect::<Vec<_>>(), [&moved]);

        let gone = Tombstone { key: first.key, at_ms: 0, reason: coldlog_format::segment::Reason::Kafka, keep_ms: 0 };
        view.add([IndexName::Gone(gone), IndexName::Live(Entry { generation: 3, ..first })]);
        assert_eq!((view.get(&first.key), view.copies_of(&first.key).len()), (None, 3));
    }

    #[test]
    fn progress_never_goes_back() {
        let mut view = View::default();
        view.add([IndexName::Start(9), IndexName::Leader(4), IndexName::Start(3), IndexName::Leader(2)]);
        assert_eq!((view.facts().trims()[0].offset, view.leader_epoch()), (9, Some(4)));
    }
}
