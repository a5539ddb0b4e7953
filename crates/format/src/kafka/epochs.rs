//! Leader epoch histories, as in Kafka's `leader-epoch-checkpoint` file.
//!
//! After an unclean leader election, two different records can have the same offset. Their leader epochs tell them
//! apart.

use std::ops::Range;

use coldlog_common::error::{Error, Result, bail};
use serde::{Deserialize, Serialize};

use super::{LeaderEpoch, Offset};

/// The start of one leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochStart {
    /// The leader epoch.
    pub epoch: LeaderEpoch,
    /// The offset of the epoch's first record.
    pub start: Offset,
}

/// A leader epoch history. Epochs and start offsets both ascend, and neither is negative. The last epoch has no end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<EpochStart>")]
pub struct Epochs(Vec<EpochStart>);

impl TryFrom<Vec<EpochStart>> for Epochs {
    type Error = Error;

    fn try_from(entries: Vec<EpochStart>) -> Result<Self> {
        Self::new(entries)
    }
}

impl Epochs {
    /// Validates a history, and drops the epochs that have no records.
    pub fn new(entries: impl IntoIterator<Item = EpochStart>) -> Result<Self> {
        let mut kept: Vec<EpochStart> = Vec::new();
        for entry in entries {
            if entry.epoch < LeaderEpoch::ZERO || entry.start < Offset::ZERO {
                bail!(Invalid, "epoch {} from offset {} is negative", entry.epoch, entry.start);
            }
            if let Some(last) = kept.last() {
                if entry.epoch <= last.epoch || entry.start < last.start {
                    bail!(Invalid, "epoch {} from offset {} is out of order", entry.epoch, entry.start);
                }
                // The previous leader wrote nothing, so its epoch is dropped.
                if entry.start == last.start {
                    kept.pop();
                }
            }
            kept.push(entry);
        }
        Ok(Self(kept))
    }

    /// Returns a history of one epoch.
    pub fn single(epoch: LeaderEpoch, start: Offset) -> Self {
        Self(vec![EpochStart { epoch, start }])
    }

    /// Returns the epochs, oldest first.
    pub fn entries(&self) -> &[EpochStart] {
        &self.0
    }

    /// Returns the oldest epoch.
    pub fn first(&self) -> Option<EpochStart> {
        self.0.first().copied()
    }

    /// Returns the newest epoch.
    pub fn last(&self) -> Option<EpochStart> {
        self.0.last().copied()
    }

    /// Returns the offsets of an epoch, if the history has it. The last epoch ends at `Offset::MAX`.
    pub fn range_of(&self, epoch: LeaderEpoch) -> Option<Range<Offset>> {
        let at = self.0.binary_search_by_key(&epoch, |entry| entry.epoch).ok()?;
        Some(self.0[at].start..self.0.get(at + 1).map_or(Offset::MAX, |next| next.start))
    }

    /// Returns the epoch of the record at an offset, if the history reaches back that far.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0.iter().rfind(|entry| entry.start <= offset).map(|entry| entry.epoch)
    }

    /// Returns the epochs that start before `end`.
    pub fn before(&self, end: Offset) -> Self {
        Self(self.0.iter().copied().take_while(|entry| entry.start < end).collect())
    }

    /// Returns the epochs of the segment with these offsets. The first epoch's start is set to the segment's start. The
    /// result is empty if the history begins after the segment.
    pub fn within(&self, offsets: Range<Offset>) -> Self {
        let mut inside = self.before(offsets.end).0;
        let superseded = inside.partition_point(|entry| entry.start <= offsets.start).saturating_sub(1);
        inside.drain(..superseded);
        if let Some(first) = inside.first_mut() {
            first.start = offsets.start;
        }
        Self(inside)
    }

    /// Prepends the part of an older history that precedes this one.
    pub fn extend_back(&mut self, older: &Self) {
        for entry in older.0.iter().rev() {
            match self.0.first_mut() {
                Some(first) if entry.start >= first.start || entry.epoch > first.epoch => {}
                Some(first) if entry.epoch == first.epoch => first.start = entry.start,
                _ => self.0.insert(0, *entry),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::kafka::{Offset, fixtures::epochs};

    #[test]
    fn a_segment_gets_the_epochs_that_overlap_it() {
        let history = epochs(&[(0, 0), (2, 50), (3, 120), (7, 200)]);
        assert_eq!(history.within(Offset(100)..Offset(200)), epochs(&[(2, 100), (3, 120)]));
        assert_eq!(history.within(Offset(120)..Offset(121)), epochs(&[(3, 120)]));
        assert_eq!(epochs(&[(4, 500)]).within(Offset::ZERO..Offset(100)), epochs(&[]));
    }

    #[test]
    fn an_epoch_with_no_records_is_dropped() {
        assert_eq!(epochs(&[(0, 0), (1, 9), (2, 9)]), epochs(&[(0, 0), (2, 9)]));
    }

    #[test]
    fn extending_back_keeps_the_known_epochs() {
        let mut history = epochs(&[(3, 100), (5, 200)]);
        history.extend_back(&epochs(&[(1, 0), (3, 40), (4, 150)]));
        assert_eq!(history, epochs(&[(1, 0), (3, 40), (5, 200)]));
    }
}
