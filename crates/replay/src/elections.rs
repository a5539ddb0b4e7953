//! Detects that an unclean election has replaced records that a consumer has already read, by comparing leader epochs.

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

/// The archived log of one partition, for comparison with the log that a consumer has read.
pub struct ArchivedLog<'a> {
    pub reader: &'a Arc<Reader>,
    pub partition: &'a Arc<Partition>,
    pub lineage: Arc<Lineage>,
}

impl ArchivedLog<'_> {
    /// Returns the offset up to which the archive has the same log as a consumer whose last record had this epoch.
    /// The result is `Offset::MAX` if the archive knows no later epoch.
    pub async fn end_of_epoch(&self, epoch: LeaderEpoch) -> Result<Offset> {
        let history = &self.lineage.history;
        let is_superseded = history.last().is_some_and(|newest| newest.epoch > epoch);
        let Some(archived) = self.lineage.offsets().filter(|_| is_superseded) else { return Ok(Offset::MAX) };
        if let Some(offsets) = history.range_of(epoch) {
            return Ok(offsets.end);
        }
        // The whole epoch is replaced. Without a segment that shows where it began, any record may be.
        let consumer_history = self.history_of_segment(epoch, |_| true).await?;
        let read = consumer_history.and_then(|other| Some(other.before(other.range_of(epoch)?.end)));
        Ok(read.map_or(Offset::ZERO, |read| end_of_shared(&read, history)).max(archived.start))
    }

    /// Returns the epoch to store with a commit of `offset`, which the client has sent with the epoch `claimed`.
    ///
    /// Some clients commit epoch 0, or the epoch with which they started, whatever they have read since. An older epoch
    /// than the archive's therefore counts only if a replaced segment confirms it.
    pub async fn epoch_of_commit(&self, offset: Offset, claimed: LeaderEpoch) -> Result<Option<LeaderEpoch>> {
        let current = self.epoch_before(offset);
        if current.is_some_and(|current| claimed >= current) {
            return Ok(Some(claimed));
        }
        let has_last_record = |key: &SegmentKey| key.start < offset && offset <= key.end;
        let replaced = self.history_of_segment(claimed, has_last_record).await?;
        let is_deleted_with_epoch = |key: &SegmentKey| has_last_record(key) && key.last_epoch == claimed;
        let is_confirmed = replaced.is_some_and(|history| history.epoch_at(offset - 1) == Some(claimed))
            || self.partition.cached_view().tombstones().iter().any(|tombstone| is_deleted_with_epoch(&tombstone.key));
        Ok(if is_confirmed { Some(claimed) } else { current })
    }

    /// Returns the epoch of the archived record before `offset`.
    pub fn epoch_before(&self, offset: Offset) -> Option<LeaderEpoch> {
        let archived = self.lineage.offsets()?;
        (Offset::ZERO < offset && offset <= archived.end).then(|| self.lineage.history.epoch_at(offset - 1))?
    }

    /// Returns the epoch history of a stored segment that has records of this epoch, even if it has been replaced.
    async fn history_of_segment(
        &self,
        epoch: LeaderEpoch,
        is_wanted: impl Fn(&SegmentKey) -> bool,
    ) -> Result<Option<Epochs>> {
        let may_have_epoch = |entry: &&Entry| (entry.first_epoch..=entry.key.last_epoch).contains(&epoch);
        let view = self.partition.cached_view();
        let candidates: Vec<Entry> =
            view.live().filter(may_have_epoch).filter(|entry| is_wanted(&entry.key)).copied().collect();
        for entry in candidates {
            let history = self.reader.epochs_of(self.partition, entry).await?.joined();
            if history.range_of(epoch).is_some() {
                return Ok(Some(history));
            }
        }
        Ok(None)
    }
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
