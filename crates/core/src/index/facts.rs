//! Derives a partition's log starts, leader epoch history and log version from its facts.
//!
//! A fact is an index name that records something that the segments do not show. Every process interprets facts through
//! this module, so all processes reach the same result.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use coldlog_format::{
    kafka::{
        LeaderEpoch, Offset,
        epochs::{EpochStart, Epochs},
    },
    segment::{IndexName, LogStart, LogVersion, PartitionFact, SegmentKey},
};

/// The facts of one partition and the state that follows from them, which does not depend on their order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartitionFacts {
    facts: BTreeSet<PartitionFact>,
    /// The offsets of the plain `start-` names, which carry no leader epoch.
    plain_starts: BTreeSet<Offset>,
    /// The log starts from trims and retention, except those that another one supersedes.
    trims: Vec<LogStart>,
    /// Kafka's log starts, except those that another one supersedes.
    kafka_starts: Vec<LogStart>,
    history: Epochs,
}

/// The first offset and the predecessor of a leader epoch, as its facts record them.
#[derive(Clone, Copy)]
struct RecordedEpoch {
    start: Offset,
    previous: Option<LeaderEpoch>,
}

impl PartitionFacts {
    /// Adds the facts and the plain `start-` names among `names`, and ignores the rest.
    pub(super) fn add(&mut self, names: &[IndexName]) {
        for name in names {
            match *name {
                IndexName::Start(offset) => _ = self.plain_starts.insert(offset),
                IndexName::Fact(fact) => _ = self.facts.insert(fact),
                _ => {}
            }
        }
        // A partition can have one of these facts for each segment, and nothing below depends on them.
        let is_of_segment = |name: &IndexName| {
            matches!(name, IndexName::Fact(PartitionFact::KafkaCleaned(_) | PartitionFact::RecordTimes { .. }))
        };
        if names.iter().all(is_of_segment) {
            return;
        }
        // A plain log start applies to every epoch unless a fact with the same offset limits it.
        let mut trims: BTreeMap<Offset, LeaderEpoch> =
            self.plain_starts.iter().map(|offset| (*offset, LeaderEpoch::MAX)).collect();
        let mut kafka_starts = BTreeMap::new();
        let mut epochs = BTreeMap::new();
        for fact in &self.facts {
            match *fact {
                PartitionFact::Trim(start) => _ = trims.insert(start.offset, start.epoch),
                PartitionFact::KafkaStart(start) => _ = kafka_starts.insert(start.offset, start.epoch),
                // Kafka truncates an epoch at the log start, so the lowest recorded start is the original one.
                PartitionFact::Epoch { epoch, start, previous } => {
                    let recorded = epochs.entry(epoch).or_insert(RecordedEpoch { start, previous });
                    recorded.previous = recorded.previous.or(previous.filter(|_| recorded.start == start));
                }
                PartitionFact::KafkaCleaned(_)
                | PartitionFact::RecordTimes { .. }
                | PartitionFact::Attached
                | PartitionFact::Version { .. } => {}
            }
        }
        self.trims = without_superseded(trims);
        self.kafka_starts = without_superseded(kafka_starts);
        self.history = chain_history(&epochs);
    }

    /// Returns true if the name was added.
    pub(super) fn contains(&self, name: &IndexName) -> bool {
        match name {
            IndexName::Start(offset) => self.plain_starts.contains(offset),
            IndexName::Fact(fact) => self.facts.contains(fact),
            _ => false,
        }
    }

    /// Returns the names that a rebuilt index needs to reach the same state, in the order in which to write them.
    pub fn effective_names(&self) -> impl Iterator<Item = IndexName> {
        let facts = self.facts.iter().copied().map(IndexName::Fact);
        let names = facts.chain(self.plain_starts.iter().copied().map(IndexName::Start));
        names.filter(|name| !self.supersedes(name, self))
    }

    /// Returns the names of trims among the [`Self::effective_names`], without visiting the other facts.
    pub fn effective_trim_names(&self) -> impl Iterator<Item = IndexName> {
        // Trims sort before all other facts.
        let trims = self.facts.iter().copied().take_while(|fact| matches!(fact, PartitionFact::Trim(_)));
        let names = trims.map(IndexName::Fact).chain(self.plain_starts.iter().copied().map(IndexName::Start));
        names.filter(|name| !self.supersedes(name, self))
    }

    /// Returns true if a later log start among these facts makes the name redundant.
    ///
    /// The epoch limit of a plain `start-` name is looked up in `all`.
    pub fn supersedes(&self, name: &IndexName, all: &Self) -> bool {
        let has_later =
            |starts: &[LogStart], start: LogStart| starts.iter().any(|other| other.includes(&start) && *other != start);
        match *name {
            IndexName::Fact(PartitionFact::KafkaStart(start)) => has_later(&self.kafka_starts, start),
            IndexName::Fact(PartitionFact::Trim(start)) => has_later(&self.trims, start),
            IndexName::Fact(PartitionFact::KafkaCleaned(offset)) => {
                self.kafka_starts.iter().any(|start| self.kafka_cleaned_until(start.offset) > Some(offset))
            }
            IndexName::Fact(PartitionFact::RecordTimes { end, .. }) => {
                self.trims.iter().any(|start| start.offset >= end)
            }
            IndexName::Start(offset) => {
                let start = all.epoch_limit_of(offset).unwrap_or(LogStart { offset, epoch: LeaderEpoch::MAX });
                self.trims.iter().any(|other| other.includes(&start) && other.offset > offset)
            }
            _ => false,
        }
    }

    /// Returns the fact that limits the plain log start at this offset to certain leader epochs.
    pub fn epoch_limit_of(&self, offset: Offset) -> Option<LogStart> {
        let bound = |epoch| PartitionFact::Trim(LogStart { offset, epoch });
        match self.facts.range(bound(LeaderEpoch::ZERO)..=bound(LeaderEpoch::MAX)).next_back() {
            Some(PartitionFact::Trim(start)) => Some(*start),
            _ => None,
        }
    }

    /// Returns the effective log starts from trims and retention.
    pub fn trims(&self) -> &[LogStart] {
        &self.trims
    }

    /// Returns Kafka's effective log starts.
    pub fn kafka_starts(&self) -> &[LogStart] {
        &self.kafka_starts
    }

    /// Returns true if a trim or retention covers every record of the segment.
    pub fn is_trimmed(&self, key: &SegmentKey) -> bool {
        self.trims.iter().any(|start| start.covers(key))
    }

    /// Returns the newest recorded leader epoch history. It may be empty, or older than the history in a segment.
    pub fn history(&self) -> &Epochs {
        &self.history
    }

    /// Returns the highest `KafkaCleaned` offset that is at most `limit`. Each such offset marks a point just below
    /// which the log cleaner removed records from one of the plugin's segments.
    pub fn kafka_cleaned_until(&self, limit: Offset) -> Option<Offset> {
        match self.facts.range(..=PartitionFact::KafkaCleaned(limit)).next_back() {
            Some(PartitionFact::KafkaCleaned(offset)) => Some(*offset),
            _ => None,
        }
    }

    /// Returns the segment's newest record timestamp, if its index entry is known to miss some records' timestamps.
    pub fn corrected_time(&self, key: &SegmentKey) -> Option<i64> {
        let bound = |max_timestamp| PartitionFact::RecordTimes { start: key.start, end: key.end, max_timestamp };
        match self.facts.range(bound(0)..=bound(i64::MAX)).next_back() {
            Some(PartitionFact::RecordTimes { max_timestamp, .. }) => Some(*max_timestamp),
            _ => None,
        }
    }

    /// Returns the highest number of any log version, even a partial one.
    pub fn last_version_number(&self) -> u32 {
        match self.facts.last() {
            Some(PartitionFact::Version { version, .. }) => version.number,
            _ => 0,
        }
    }

    /// Returns the highest complete log version.
    pub fn complete_version(&self) -> LogVersion {
        self.version(|_| true).version
    }

    /// Returns the highest complete log version or, if that version has no segments, a later partial one.
    pub(super) fn version(&self, has_segments: impl Fn(LogVersion) -> bool) -> CurrentVersion {
        let recorded = self.facts.iter().rev().map_while(|fact| match *fact {
            PartitionFact::Version { version, start, cleaned_until, is_partial } => {
                Some(CurrentVersion { version, start: Some(start), cleaned_until, is_partial })
            }
            _ => None,
        });
        let complete = recorded
            .clone()
            .filter(|candidate| !candidate.is_partial)
            .max_by_key(|candidate| (candidate.version, Reverse(candidate.start)));
        let complete = complete.unwrap_or_default();
        let later = recorded.filter(|candidate| candidate.version > complete.version);
        let partial = later
            .max_by_key(|candidate| (has_segments(candidate.version), candidate.version, Reverse(candidate.start)));
        partial.filter(|_| !has_segments(complete.version)).unwrap_or(complete)
    }
}

/// The log version that readers see, with the fields of its `PartitionFact::Version`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CurrentVersion {
    /// The version's number and source.
    pub version: LogVersion,
    /// The first offset of the version, or `None` if no writer has recorded it.
    pub start: Option<Offset>,
    /// The offset below which the version's records come from one replica's cleaned log.
    pub cleaned_until: Offset,
    /// True if the version was begun but is not yet recorded as complete.
    pub is_partial: bool,
}

/// Returns the first offset that these log starts leave in a log with this epoch history.
///
/// A log start covers records only up to its own epoch, so it stops at the first record of a later epoch.
pub fn log_start_under(starts: &[LogStart], history: &Epochs) -> Option<Offset> {
    let effective_offset = |start: &LogStart| {
        let later = history.entries().iter().find(|entry| entry.epoch > start.epoch);
        later.map_or(start.offset, |later| later.start.min(start.offset))
    };
    starts.iter().map(effective_offset).max()
}

/// Drops each log start for which another has a higher offset and an epoch that is at least as high.
fn without_superseded(epoch_by_offset: BTreeMap<Offset, LeaderEpoch>) -> Vec<LogStart> {
    let mut starts: Vec<LogStart> = Vec::new();
    for (offset, epoch) in epoch_by_offset.into_iter().rev() {
        if starts.last().is_none_or(|higher| epoch > higher.epoch) {
            starts.push(LogStart { offset, epoch });
        }
    }
    starts
}

/// Builds the history by following predecessors back from the highest epoch. This omits the epochs whose records an
/// unclean election replaced.
fn chain_history(epochs: &BTreeMap<LeaderEpoch, RecordedEpoch>) -> Epochs {
    let mut entries = Vec::new();
    let mut next = epochs.last_key_value().map(|(epoch, entry)| (*epoch, *entry));
    while let Some((epoch, RecordedEpoch { start, previous })) = next {
        entries.push(EpochStart { epoch, start });
        next = previous.map(|previous| {
            // A predecessor with no usable fact is known only to contain the preceding offset.
            let recorded = epochs.get(&previous).copied().filter(|earlier| earlier.start < start);
            (previous, recorded.unwrap_or(RecordedEpoch { start: start - 1, previous: None }))
        });
    }
    Epochs::new(entries.into_iter().rev()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::fixtures::epochs;

    use super::*;

    fn facts(names: &[IndexName]) -> PartitionFacts {
        let mut facts = PartitionFacts::default();
        facts.add(names);
        facts
    }

    fn trim(offset: i64, epoch: i32) -> IndexName {
        IndexName::Fact(PartitionFact::Trim(LogStart { offset: Offset(offset), epoch: LeaderEpoch(epoch) }))
    }

    fn epoch(epoch: i32, start: i64, previous: Option<i32>) -> IndexName {
        IndexName::Fact(PartitionFact::Epoch {
            epoch: LeaderEpoch(epoch),
            start: Offset(start),
            previous: previous.map(LeaderEpoch),
        })
    }

    #[test]
    fn a_log_start_stops_at_the_first_record_of_a_later_epoch() {
        let facts = facts(&[IndexName::Start(Offset(200)), trim(200, 1), IndexName::Start(Offset(120)), trim(120, 2)]);
        let start_under = |history| log_start_under(facts.trims(), &epochs(history));
        assert_eq!(start_under(&[(1, 0), (2, 250)]), Some(Offset(200)));
        assert_eq!(start_under(&[(1, 0), (2, 100)]), Some(Offset(120)));
        assert_eq!(start_under(&[(1, 0), (3, 50)]), Some(Offset(50)));
        assert_eq!(facts.effective_names().count(), 4);
    }

    #[test]
    fn a_plain_log_start_applies_to_every_epoch() {
        let facts = facts(&[IndexName::Start(Offset(200)), IndexName::Start(Offset(120)), trim(120, 2)]);
        assert_eq!(log_start_under(facts.trims(), &epochs(&[(7, 0)])), Some(Offset(200)));
        assert_eq!(facts.effective_names().collect::<Vec<_>>(), [IndexName::Start(Offset(200))]);
    }

    #[test]
    fn the_history_leaves_out_an_epoch_that_the_last_leader_never_had() {
        let facts = facts(&[epoch(1, 100, Some(0)), epoch(2, 300, Some(0)), epoch(4, 350, Some(2))]);
        assert_eq!(*facts.history(), epochs(&[(0, 299), (2, 300), (4, 350)]));
    }
}
