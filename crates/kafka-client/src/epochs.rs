//! Tracks the leader epochs of the records that were read, to detect that an unclean election has replaced them.
//!
//! Two logs that share an epoch are identical up to the offset where that epoch ends in either of them. Like a Kafka
//! follower, the reader asks where its last epoch ends in the current log. If the log lacks that epoch, the reader
//! asks about its earlier epochs in turn.

use std::ops::Range;

use coldlog_common::error::Result;
use coldlog_format::kafka::{LeaderEpoch, Offset, epochs::Epochs};
use serde::{Deserialize, Serialize};

/// The most ranges that are kept in memory. The caller may read far ahead of its stored position, and needs the epochs
/// of every offset in between.
const MAX_RANGES_IN_MEMORY: usize = 256;
/// The most ranges that are stored with a position. Every stored position includes them, so few are kept. An election
/// rarely loses more than the last epoch.
const MAX_STORED_RANGES: usize = 4;

/// The leader epochs of the records that were read from one partition, in ascending order of epoch and offset.
///
/// A range includes unread offsets only if they lie between two reads of the same epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReadEpochs(Vec<EpochRange>);

/// A range of offsets that were read under one leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(LeaderEpoch, Offset, Offset)", into = "(LeaderEpoch, Offset, Offset)")]
pub struct EpochRange {
    /// The leader epoch.
    pub epoch: LeaderEpoch,
    /// The first offset.
    pub start: Offset,
    /// The offset after the last one.
    pub end: Offset,
}

/// The end of a leader epoch in the current log.
#[derive(Clone, Copy, Debug)]
pub struct EpochEnd {
    /// Whether the log contains the epoch.
    pub has_epoch: bool,
    /// The offset at which the later epochs of the log begin.
    pub end: Offset,
}

impl From<(LeaderEpoch, Offset, Offset)> for EpochRange {
    fn from((epoch, start, end): (LeaderEpoch, Offset, Offset)) -> Self {
        Self { epoch, start, end }
    }
}

impl From<EpochRange> for (LeaderEpoch, Offset, Offset) {
    fn from(range: EpochRange) -> Self {
        (range.epoch, range.start, range.end)
    }
}

impl ReadEpochs {
    /// Returns true if no epoch has been recorded.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the offset after the last one whose epoch is known.
    pub fn end(&self) -> Offset {
        self.0.last().map_or(Offset::ZERO, |range| range.end)
    }

    /// Records that `offsets` were read under `epoch`. Ignores offsets that are already recorded, and batches that
    /// predate leader epochs.
    pub fn record(&mut self, epoch: LeaderEpoch, offsets: Range<Offset>) {
        let start = offsets.start.max(self.end());
        if epoch < LeaderEpoch::ZERO || start >= offsets.end {
            return;
        }
        match self.0.last_mut() {
            Some(last) if last.epoch == epoch => last.end = offsets.end,
            Some(last) if last.epoch > epoch => {}
            _ => self.0.push(EpochRange { epoch, start, end: offsets.end }),
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_RANGES_IN_MEMORY));
    }

    /// Records that `offsets` were read from a log with this epoch history.
    pub fn record_history(&mut self, history: &Epochs, offsets: Range<Offset>) {
        let entries = history.entries();
        for (index, entry) in entries.iter().enumerate() {
            let end = entries.get(index + 1).map_or(Offset::MAX, |next| next.start);
            self.record(entry.epoch, entry.start.max(offsets.start)..end.min(offsets.end));
        }
    }

    /// Returns the last few ranges below `end`, to be stored with a position whose next offset is `end`.
    pub fn before(&self, end: Offset) -> Self {
        let count = self.0.partition_point(|range| range.start < end);
        let kept = &self.0[count.saturating_sub(MAX_STORED_RANGES)..count];
        Self(kept.iter().map(|range| EpochRange { end: range.end.min(end), ..*range }).collect())
    }

    /// Returns the epoch of the record just before `offset`, which a fetch sends as `last_fetched_epoch`.
    pub fn epoch_before(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0.iter().rfind(|range| range.start < offset && offset <= range.end).map(|range| range.epoch)
    }

    /// Returns the first offset that was read under an epoch later than `epoch`.
    pub fn start_after(&self, epoch: LeaderEpoch) -> Option<Offset> {
        self.0.iter().find(|range| range.epoch > epoch).map(|range| range.start)
    }

    /// Returns the first offset at which the current log differs from the records that were read, if there is one.
    ///
    /// `find_epoch_end` looks up the end of a range's epoch in the current log. It returns `None` if the end is
    /// unknown, which never counts as a divergence.
    pub async fn divergence<F>(&self, find_epoch_end: impl Fn(EpochRange) -> F) -> Result<Option<Offset>>
    where
        F: Future<Output = Result<Option<EpochEnd>>>,
    {
        let mut agreed_until = self.end();
        for &range in self.0.iter().rev() {
            let Some(EpochEnd { has_epoch, end }) = find_epoch_end(range).await? else { break };
            agreed_until = agreed_until.min(end);
            if has_epoch {
                break;
            }
            agreed_until = agreed_until.min(range.start);
        }
        Ok(Some(agreed_until).filter(|offset| *offset < self.end()))
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::fixtures::epochs;

    use super::*;

    /// Reads offsets 0 to 199 under the history `read`, and returns where the history `current` diverges from them.
    async fn divergence(read: &[(i32, i64)], current: &[(i32, i64)]) -> Option<i64> {
        let mut ranges = ReadEpochs::default();
        ranges.record_history(&epochs(read), Offset::ZERO..Offset(200));
        let find_epoch_end = |range: EpochRange| async move {
            let end = current
                .iter()
                .find(|(epoch, _)| *epoch > range.epoch.0)
                .map_or(Offset::MAX, |(_, start)| Offset(*start));
            Ok(Some(EpochEnd { has_epoch: current.iter().any(|(epoch, _)| *epoch == range.epoch.0), end }))
        };
        ranges.divergence(find_epoch_end).await.unwrap().map(|offset| offset.0)
    }

    #[tokio::test]
    async fn a_divergence_begins_at_the_first_record_that_the_current_log_lacks() {
        assert_eq!(divergence(&[(0, 0)], &[(0, 0), (1, 200)]).await, None);
        assert_eq!(divergence(&[(0, 0), (1, 100)], &[(0, 0), (1, 100)]).await, None);
        assert_eq!(divergence(&[(0, 0)], &[(0, 0), (1, 150)]).await, Some(150));
        assert_eq!(divergence(&[(0, 0), (1, 100)], &[(0, 0), (2, 300)]).await, Some(100));
        assert_eq!(divergence(&[(0, 0), (1, 100), (2, 150)], &[(0, 0), (3, 80)]).await, Some(80));
    }

    #[test]
    fn only_the_last_runs_before_a_position_are_stored() {
        let mut ranges = ReadEpochs::default();
        (0..10).for_each(|epoch| {
            ranges.record(LeaderEpoch(epoch), Offset(i64::from(epoch) * 10)..Offset(i64::from(epoch) * 10 + 10))
        });
        ranges.record(LeaderEpoch(3), Offset(30)..Offset(40));
        assert_eq!(
            serde_json::to_string(&ranges.before(Offset(55))).unwrap(),
            "[[2,20,30],[3,30,40],[4,40,50],[5,50,55]]"
        );
        assert_eq!(
            [0, 10, 11, 101].map(|offset| ranges.epoch_before(Offset(offset))),
            [None, Some(LeaderEpoch::ZERO), Some(LeaderEpoch(1)), None]
        );
    }
}
