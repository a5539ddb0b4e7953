//! The leader epochs of the records that a mirror has read, which show when an unclean election has replaced them.
//!
//! Two logs that both have an epoch agree up to where the first of them leaves it. So, like a follower, the mirror asks
//! where its own last epoch ends in the current log, and goes back to its earlier epochs while the log lacks them.

use std::ops::Range;

use coldlog_common::error::Result;
use coldlog_core::index::Lineage;
use coldlog_format::kafka::epochs::Epochs;
use serde::{Deserialize, Serialize};

/// A Debezium scan reads far ahead of what it commits, and needs the epochs at each place in between.
const RUNS_IN_MEMORY: usize = 256;
/// Every snapshot repeats these for each partition. One election rarely loses more than the last epoch.
const RUNS_STORED: usize = 4;

/// Ascending by epoch and by offset. Offsets that were not read lie in no run, or between two reads of one epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReadEpochs(Vec<Run>);

/// The offsets from `start` up to `end` were read under one leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(i32, i64, i64)", into = "(i32, i64, i64)")]
pub struct Run {
    pub epoch: i32,
    pub start: i64,
    pub end: i64,
}

/// What the current log says of a run's epoch: whether it has that epoch, and where its later epochs begin.
#[derive(Clone, Copy, Debug)]
pub struct EpochEnd {
    pub has_epoch: bool,
    pub end: i64,
}

impl From<(i32, i64, i64)> for Run {
    fn from((epoch, start, end): (i32, i64, i64)) -> Self {
        Self { epoch, start, end }
    }
}

impl From<Run> for (i32, i64, i64) {
    fn from(run: Run) -> Self {
        (run.epoch, run.start, run.end)
    }
}

impl ReadEpochs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The offset after the last one whose epoch is known.
    pub fn end(&self) -> i64 {
        self.0.last().map_or(0, |run| run.end)
    }

    /// Offsets that are read a second time change nothing, and neither do batches from before Kafka had epochs.
    pub fn record(&mut self, epoch: i32, offsets: Range<i64>) {
        let start = offsets.start.max(self.end());
        if epoch < 0 || start >= offsets.end {
            return;
        }
        match self.0.last_mut() {
            Some(last) if last.epoch == epoch => last.end = offsets.end,
            Some(last) if last.epoch > epoch => {}
            _ => self.0.push(Run { epoch, start, end: offsets.end }),
        }
        self.0.drain(..self.0.len().saturating_sub(RUNS_IN_MEMORY));
    }

    pub fn record_history(&mut self, history: &Epochs, offsets: Range<i64>) {
        let entries = history.entries();
        for (at, entry) in entries.iter().enumerate() {
            let end = entries.get(at + 1).map_or(i64::MAX, |next| next.start);
            self.record(entry.epoch, entry.start.max(offsets.start)..end.min(offsets.end));
        }
    }

    /// What is stored with a position whose next offset is `end`.
    pub fn before(&self, end: i64) -> Self {
        let count = self.0.partition_point(|run| run.start < end);
        let kept = &self.0[count.saturating_sub(RUNS_STORED)..count];
        Self(kept.iter().map(|run| Run { end: run.end.min(end), ..*run }).collect())
    }

    /// The epoch of the record just before `offset`, which is a fetch's `last_fetched_epoch`.
    pub fn epoch_before(&self, offset: i64) -> Option<i32> {
        self.0.iter().rfind(|run| run.start < offset && offset <= run.end).map(|run| run.epoch)
    }

    /// The first offset that was read under a later epoch than this one.
    pub fn start_after(&self, epoch: i32) -> Option<i64> {
        self.0.iter().find(|run| run.epoch > epoch).map(|run| run.start)
    }

    /// The offset from which the current log has other records than those that were read, if there is one.
    /// `ask` gives `None` where it cannot tell, which never counts as a divergence.
    pub async fn divergence<F>(&self, ask: impl Fn(Run) -> F) -> Result<Option<i64>>
    where
        F: Future<Output = Result<Option<EpochEnd>>>,
    {
        let mut agreed_until = self.end();
        for &run in self.0.iter().rev() {
            let Some(EpochEnd { has_epoch, end }) = ask(run).await? else { break };
            agreed_until = agreed_until.min(end);
            if has_epoch {
                break;
            }
            agreed_until = agreed_until.min(run.start);
        }
        Ok(Some(agreed_until).filter(|offset| *offset < self.end()))
    }
}

impl EpochEnd {
    /// The archive's answer. It knows less than a broker, so it calls an epoch lost only where it has the evidence.
    pub fn in_archive(lineage: &Lineage, run: Run) -> Option<Self> {
        let entries = lineage.history.entries();
        // A segment's first epoch is stretched back to its first offset, so epochs below the log start prove nothing.
        let log_start = lineage.offsets().map_or(0, |offsets| offsets.start);
        if run.end <= log_start || entries.last()?.epoch < run.epoch {
            return None;
        }
        let end = entries.iter().find(|entry| entry.epoch > run.epoch).map_or(i64::MAX, |later| later.start);
        let may_have_epoch = lineage.history.range_of(run.epoch).is_some()
            || entries.first()?.epoch > run.epoch
            || run.start < log_start
            || lineage.gaps().any(|gap| gap.start < run.end && run.start < gap.end);
        Some(Self { has_epoch: may_have_epoch, end: end.max(log_start) })
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::fixtures::epochs;

    use super::*;

    /// Where a reader of `read` up to offset 200 departs from a log with the history `current`.
    async fn divergence(read: &[(i32, i64)], current: &[(i32, i64)]) -> Option<i64> {
        let mut runs = ReadEpochs::default();
        runs.record_history(&epochs(read), 0..200);
        let ask = |run: Run| async move {
            let end = current.iter().find(|(epoch, _)| *epoch > run.epoch).map_or(i64::MAX, |(_, start)| *start);
            Ok(Some(EpochEnd { has_epoch: current.iter().any(|(epoch, _)| *epoch == run.epoch), end }))
        };
        runs.divergence(ask).await.unwrap()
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
        let mut runs = ReadEpochs::default();
        (0..10).for_each(|epoch| runs.record(epoch, i64::from(epoch) * 10..i64::from(epoch) * 10 + 10));
        runs.record(3, 30..40);
        assert_eq!(serde_json::to_string(&runs.before(55)).unwrap(), "[[2,20,30],[3,30,40],[4,40,50],[5,50,55]]");
        assert_eq!([0, 10, 11, 101].map(|offset| runs.epoch_before(offset)), [None, Some(0), Some(1), None]);
    }
}
