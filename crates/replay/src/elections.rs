//! Detects that an unclean election has replaced records that a consumer has already read.
//!
//! A broker leaves this to the client, which needs every partition's leader epoch in each Metadata response. The
//! endpoint would have to list all those partitions, so it compares the epochs itself.

use std::{ops::Range, sync::Arc};

use coldlog_common::error::Result;
use coldlog_core::{
    index::{IndexView, Lineage, Partition},
    read::Reader,
};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, epochs::Epochs},
    segment::{Entry, SegmentKey},
};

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
        let cleaned_until = cleaned_until(&partition.cached_view());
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
/// The consumer is at `offset`, and says that its last record had the epoch `last_epoch`.
///
/// Some clients send epoch 0 whatever they have read, so that epoch counts only if a replaced segment confirms it.
pub async fn divergence(
    reader: &Arc<Reader>,
    partition: &Arc<Partition>,
    lineage: &Lineage,
    offset: Offset,
    last_epoch: LeaderEpoch,
) -> Result<Option<Offset>> {
    let view = partition.cached_view();
    let Some(archived) = lineage.offsets() else { return Ok(None) };
    if offset <= archived.start.max(cleaned_until(&view)) || lineage.history.epoch_at(offset - 1) == Some(last_epoch) {
        return Ok(None);
    }
    let has_last_record = |key: &SegmentKey| key.offsets().contains(&(offset - 1));
    let may_have_epoch = |entry: &Entry| (entry.first_epoch..=entry.key.last_epoch).contains(&last_epoch);
    let candidates: Vec<Entry> =
        view.live().filter(|entry| has_last_record(&entry.key) && may_have_epoch(entry)).copied().collect();
    let mut consumer_history = None;
    for entry in candidates {
        let history = reader.epochs_of(partition, entry).await?.joined();
        if history.epoch_at(offset - 1) == Some(last_epoch) {
            consumer_history = Some(history.before(offset));
        }
    }
    // If the segment is deleted, only the last epoch of the consumer's log is known.
    let confirms = |key: &SegmentKey| has_last_record(key) && key.last_epoch == last_epoch;
    let is_credible = last_epoch > LeaderEpoch::ZERO && lineage.history.epoch_at(offset - 1) > Some(last_epoch)
        || view.tombstones().iter().any(|tombstone| confirms(&tombstone.key));
    let consumer_history = consumer_history.or_else(|| is_credible.then(|| Epochs::single(last_epoch, Offset::ZERO)));
    let diverged_at = consumer_history.map(|history| end_of_shared(&history, &lineage.history).max(archived.start));
    Ok(diverged_at.filter(|diverged_at| *diverged_at < offset))
}

/// Returns the end of the newest epoch that two logs share, up to which they are the same.
fn end_of_shared(first: &Epochs, second: &Epochs) -> Offset {
    let shared_end = |epoch| Some(first.range_of(epoch)?.end.min(second.range_of(epoch)?.end));
    first.entries().iter().rev().find_map(|entry| shared_end(entry.epoch)).unwrap_or(Offset::ZERO)
}

/// Returns the end of the offsets that the log cleaner may have compacted.
fn cleaned_until(view: &IndexView) -> Offset {
    view.facts().kafka_cleaned_until(Offset::MAX).unwrap_or(Offset::ZERO).max(view.version().cleaned_until)
}
