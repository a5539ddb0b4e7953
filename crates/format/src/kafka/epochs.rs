//! Leader epoch histories, which tell records that an unclean election replaced from those that replaced them.

use std::ops::Range;

use coldlog_common::error::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochStart {
    pub epoch: i32,
    pub start: i64,
}

/// Epochs and their start offsets both ascend, and neither is negative. The last epoch has no end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Epochs(Vec<EpochStart>);

impl Epochs {
    pub fn new(entries: impl IntoIterator<Item = EpochStart>) -> Result<Self> {
        let mut kept: Vec<EpochStart> = Vec::new();
        for entry in entries {
            if entry.epoch < 0 || entry.start < 0 {
                bail!(Invalid, "epoch {} from offset {} is negative", entry.epoch, entry.start);
            }
            if let Some(last) = kept.last() {
                if entry.epoch <= last.epoch || entry.start < last.start {
                    bail!(Invalid, "epoch {} from offset {} is out of order", entry.epoch, entry.start);
                }
                // A leader that wrote nothing.
                if entry.start == last.start {
                    kept.pop();
                }
            }
            kept.push(entry);
        }
        Ok(Self(kept))
    }

    pub fn single(epoch: i32, start: i64) -> Self {
        Self(vec![EpochStart { epoch, start }])
    }

    pub fn entries(&self) -> &[EpochStart] {
        &self.0
    }

    pub fn first(&self) -> Option<EpochStart> {
        self.0.first().copied()
    }

    pub fn last(&self) -> Option<EpochStart> {
        self.0.last().copied()
    }

    pub fn range_of(&self, epoch: i32) -> Option<Range<i64>> {
        let at = self.0.binary_search_by_key(&epoch, |entry| entry.epoch).ok()?;
        Some(self.0[at].start..self.0.get(at + 1).map_or(i64::MAX, |next| next.start))
    }

    /// The epoch of the record at this offset, if the history reaches back that far.
    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        self.0.iter().rfind(|entry| entry.start <= offset).map(|entry| entry.epoch)
    }

    pub fn before(&self, end: i64) -> Self {
        Self(self.0.iter().copied().take_while(|entry| entry.start < end).collect())
    }

    /// The epochs of a segment, the first of them starting where it starts. Empty if the history begins after it.
    pub fn within(&self, offsets: Range<i64>) -> Self {
        let mut inside = self.before(offsets.end).0;
        let superseded = inside.partition_point(|entry| entry.start <= offsets.start).saturating_sub(1);
        inside.drain(..superseded);
        if let Some(first) = inside.first_mut() {
            first.start = offsets.start;
        }
        Self(inside)
    }

    /// Reaches further back with what another history says of the offsets before this one.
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
    use crate::kafka::fixtures::epochs;

    #[test]
    fn a_segment_takes_the_epochs_that_touch_it() {
        let history = epochs(&[(0, 0), (2, 50), (3, 120), (7, 200)]);
        assert_eq!(history.within(100..200), epochs(&[(2, 100), (3, 120)]));
        assert_eq!(history.within(120..121), epochs(&[(3, 120)]));
        assert_eq!(epochs(&[(4, 500)]).within(0..100), epochs(&[]));
    }

    #[test]
    fn an_epoch_with_no_records_is_dropped() {
        assert_eq!(epochs(&[(0, 0), (1, 9), (2, 9)]), epochs(&[(0, 0), (2, 9)]));
    }

    #[test]
    fn reaching_back_keeps_what_is_known() {
        let mut history = epochs(&[(3, 100), (5, 200)]);
        history.extend_back(&epochs(&[(1, 0), (3, 40), (4, 150)]));
        assert_eq!(history, epochs(&[(1, 0), (3, 40), (5, 200)]));
    }
}
