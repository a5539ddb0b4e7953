//! What a partition's facts add up to. Every role reads the log start, the epoch history and the log version from here.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use coldlog_format::{
    kafka::epochs::{EpochStart, Epochs},
    segment::{IndexName, LogStart, LogVersion, PartitionFact, SegmentKey},
};

/// The result is the same in whatever order the names arrive.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartitionFacts {
    facts: BTreeSet<PartitionFact>,
    plain_starts: BTreeSet<i64>,
    /// Only the log starts that no other includes.
    trims: Vec<LogStart>,
    kafka_starts: Vec<LogStart>,
    history: Epochs,
}

#[derive(Clone, Copy)]
struct RecordedEpoch {
    start: i64,
    previous: Option<i32>,
}

impl PartitionFacts {
    /// Takes the facts and the plain `start-` names out of `names`.
    pub(super) fn add(&mut self, names: &[IndexName]) {
        for name in names {
            match *name {
                IndexName::Start(offset) => _ = self.plain_starts.insert(offset),
                IndexName::Fact(fact) => _ = self.facts.insert(fact),
                _ => {}
            }
        }
        // A plain name with no fact beside it holds under every epoch.
        let mut trims: BTreeMap<i64, i32> = self.plain_starts.iter().map(|offset| (*offset, i32::MAX)).collect();
        let mut kafka_starts = BTreeMap::new();
        let mut epochs = BTreeMap::new();
        for fact in &self.facts {
            match *fact {
                PartitionFact::Trim(start) => _ = trims.insert(start.offset, start.epoch),
                PartitionFact::KafkaStart(start) => _ = kafka_starts.insert(start.offset, start.epoch),
                // Kafka shortens an epoch at the log start, so the lowest start is the true one.
                PartitionFact::Epoch { epoch, start, previous } => {
                    let recorded = epochs.entry(epoch).or_insert(RecordedEpoch { start, previous });
                    recorded.previous = recorded.previous.or(previous.filter(|_| recorded.start == start));
                }
                PartitionFact::KafkaCleaned(_) | PartitionFact::RecordTimes { .. } | PartitionFact::Version { .. } => {}
            }
        }
        self.trims = without_superseded(trims);
        self.kafka_starts = without_superseded(kafka_starts);
        self.history = chain_history(&epochs);
    }

    /// True if the name is among those that were added.
    pub(super) fn contains(&self, name: &IndexName) -> bool {
        match name {
            IndexName::Start(offset) => self.plain_starts.contains(offset),
            IndexName::Fact(fact) => self.facts.contains(fact),
            _ => false,
        }
    }

    /// The names from which a rebuilt index would get the same state, in the order in which to write them.
    pub fn names_in_force(&self) -> impl Iterator<Item = IndexName> {
        let facts = self.facts.iter().copied().map(IndexName::Fact);
        let names = facts.chain(self.plain_starts.iter().copied().map(IndexName::Start));
        names.filter(|name| !self.replaces(name, self))
    }

    /// True if a later log start among these facts makes the name needless. `all` says what a plain name means.
    pub fn replaces(&self, name: &IndexName, all: &Self) -> bool {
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
                let start = all.limit_of(offset).unwrap_or(LogStart { offset, epoch: i32::MAX });
                self.trims.iter().any(|other| other.includes(&start) && other.offset > offset)
            }
            _ => false,
        }
    }

    /// The fact that limits the plain log start at this offset to leader epochs.
    pub fn limit_of(&self, offset: i64) -> Option<LogStart> {
        let bound = |epoch| PartitionFact::Trim(LogStart { offset, epoch });
        match self.facts.range(bound(0)..=bound(i32::MAX)).next_back() {
            Some(PartitionFact::Trim(start)) => Some(*start),
            _ => None,
        }
    }

    /// The log starts from trims and retention that are in force.
    pub fn trims(&self) -> &[LogStart] {
        &self.trims
    }

    /// Kafka's log starts that are in force.
    pub fn kafka_starts(&self) -> &[LogStart] {
        &self.kafka_starts
    }

    /// True if a trim or retention has erased every record of the segment.
    pub fn is_trimmed(&self, key: &SegmentKey) -> bool {
        self.trims.iter().any(|start| start.covers(key))
    }

    /// The newest leader epoch history that was recorded. It may be empty, or older than a segment's.
    pub fn history(&self) -> &Epochs {
        &self.history
    }

    /// The highest offset up to `limit` just below which one of the plugin's segments lacks records.
    pub fn kafka_cleaned_until(&self, limit: i64) -> Option<i64> {
        match self.facts.range(..=PartitionFact::KafkaCleaned(limit)).next_back() {
            Some(PartitionFact::KafkaCleaned(offset)) => Some(*offset),
            _ => None,
        }
    }

    /// The segment's newest record time, if its index is known to miss some records' times.
    pub fn corrected_time(&self, key: &SegmentKey) -> Option<i64> {
        let bound = |max_timestamp| PartitionFact::RecordTimes { start: key.start, end: key.end, max_timestamp };
        match self.facts.range(bound(0)..=bound(i64::MAX)).next_back() {
            Some(PartitionFact::RecordTimes { max_timestamp, .. }) => Some(*max_timestamp),
            _ => None,
        }
    }

    /// The log version that readers see: the highest complete one or, if that has no segments, a later partial one.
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

/// What the `PartitionFact::Version` in force says.
#[derive(Clone, Copy, Debug, Default)]
pub struct CurrentVersion {
    pub version: LogVersion,
    /// None if no writer has recorded where it began.
    pub start: Option<i64>,
    pub cleaned_until: i64,
    pub is_partial: bool,
}

/// Where a log with this history starts. Each log start reaches only as far as the first record of a later epoch.
pub fn log_start_under(starts: &[LogStart], history: &Epochs) -> Option<i64> {
    let effective_offset = |start: &LogStart| {
        let later = history.entries().iter().find(|entry| entry.epoch > start.epoch);
        later.map_or(start.offset, |later| later.start.min(start.offset))
    };
    starts.iter().map(effective_offset).max()
}

fn without_superseded(epoch_by_offset: BTreeMap<i64, i32>) -> Vec<LogStart> {
    let mut starts: Vec<LogStart> = Vec::new();
    for (offset, epoch) in epoch_by_offset.into_iter().rev() {
        if starts.last().is_none_or(|higher| epoch > higher.epoch) {
            starts.push(LogStart { offset, epoch });
        }
    }
    starts
}

/// Follows the entries from the highest epoch to each one's predecessor, which leaves out the epochs that were lost.
fn chain_history(epochs: &BTreeMap<i32, RecordedEpoch>) -> Epochs {
    let mut entries = Vec::new();
    let mut next = epochs.last_key_value().map(|(epoch, entry)| (*epoch, *entry));
    while let Some((epoch, RecordedEpoch { start, previous })) = next {
        entries.push(EpochStart { epoch, start });
        next = previous.map(|previous| {
            // Without an entry of its own, the predecessor is known to hold the offset before.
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
        IndexName::Fact(PartitionFact::Trim(LogStart { offset, epoch }))
    }

    fn epoch(epoch: i32, start: i64, previous: Option<i32>) -> IndexName {
        IndexName::Fact(PartitionFact::Epoch { epoch, start, previous })
    }

    #[test]
    fn a_log_start_stops_at_the_first_record_of_a_later_epoch() {
        let facts = facts(&[IndexName::Start(200), trim(200, 1), IndexName::Start(120), trim(120, 2)]);
        let start_under = |history| log_start_under(facts.trims(), &epochs(history));
        assert_eq!(start_under(&[(1, 0), (2, 250)]), Some(200));
        assert_eq!(start_under(&[(1, 0), (2, 100)]), Some(120));
        assert_eq!(start_under(&[(1, 0), (3, 50)]), Some(50));
        assert_eq!(facts.names_in_force().count(), 4);
    }

    #[test]
    fn a_plain_start_holds_under_every_epoch() {
        let facts = facts(&[IndexName::Start(200), IndexName::Start(120), trim(120, 2)]);
        assert_eq!(log_start_under(facts.trims(), &epochs(&[(7, 0)])), Some(200));
        assert_eq!(facts.names_in_force().collect::<Vec<_>>(), [IndexName::Start(200)]);
    }

    #[test]
    fn the_history_leaves_out_an_epoch_that_the_last_leader_never_had() {
        let facts = facts(&[epoch(1, 100, Some(0)), epoch(2, 300, Some(0)), epoch(4, 350, Some(2))]);
        assert_eq!(*facts.history(), epochs(&[(0, 299), (2, 300), (4, 350)]));
    }
}
