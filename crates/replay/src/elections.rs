//! Detects that an unclean election has replaced records that a consumer has already read.
//!
//! A broker leaves this to the client, which needs every partition's leader epoch in each Metadata response. The
//! endpoint would have to list all those partitions, so it compares the epochs itself.

use std::ops::Range;

use coldlog_core::index::{Lineage, Partition};
use coldlog_format::kafka::{LeaderEpoch, Offset};

/// Consecutive records of one leader epoch.
#[derive(Clone)]
pub struct EpochRecords {
    pub epoch: LeaderEpoch,
    pub offsets: Range<Offset>,
}

impl EpochRecords {
    /// Returns the records of the last epoch in `offsets`, if only an election can change that epoch. The epoch history
    /// merely guesses the epochs in a gap, and replicas can disagree on those of a compacted range.
    pub fn last_of(partition: &Partition, lineage: &Lineage, offsets: Range<Offset>) -> Option<Self> {
        let view = partition.cached_view();
        let cleaned_until = view.facts().kafka_cleaned_until(Offset::MAX).unwrap_or(Offset::ZERO);
        let cleaned_until = cleaned_until.max(view.version().cleaned_until);
        if offsets.end <= cleaned_until {
            return None;
        }
        let span = lineage.contiguous_from(offsets.end - 1).next()?;
        let epoch = lineage.history.epoch_at(offsets.end - 1)?;
        let start = lineage.history.range_of(epoch)?.start.max(span.offsets.start).max(cleaned_until);
        Some(Self { epoch, offsets: start.max(offsets.start)..offsets.end })
    }

    /// Returns the record before `offset`, which is the last one that a consumer at that offset has read.
    pub fn before(partition: &Partition, lineage: &Lineage, offset: Offset) -> Option<Self> {
        (offset > Offset::ZERO).then(|| Self::last_of(partition, lineage, offset - 1..offset))?
    }

    /// Returns true if the last of the `current` records is among these, but now has another epoch.
    pub fn are_replaced_by(&self, current: &Self) -> bool {
        self.offsets.contains(&(current.offsets.end - 1)) && self.epoch != current.epoch
    }
}

/// Returns the offset from which the archive differs from the log that a consumer has read, or `None` if it does not.
/// The consumer is at `offset`, and its last record had the epoch `last_epoch`.
pub fn divergence(partition: &Partition, lineage: &Lineage, offset: Offset, last_epoch: LeaderEpoch) -> Option<Offset> {
    let archived = lineage.offsets()?;
    let current = EpochRecords::before(partition, lineage, offset.min(archived.end))?;
    let next_epoch = lineage.history.entries().iter().find(|entry| entry.epoch > last_epoch)?;
    (current.epoch > last_epoch).then(|| next_epoch.start.max(archived.start))
}
