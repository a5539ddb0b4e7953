//! A backup's position in one partition, which follows the fetched batches and their leader epochs.

use std::sync::Arc;

use bytes::Bytes;
use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{
        LeaderEpoch, Offset,
        batch::{Header, PREFIX_BYTES},
        epochs::{EpochStart, Epochs},
        records, rewrite,
    },
    segment::LogVersion,
};

use crate::{index::Partition, read::Reader};

/// The next offset to back up, and the log that precedes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    /// The next offset.
    pub next: Offset,
    /// The leader epochs before that offset, as far back as they are known.
    pub history: Epochs,
    /// The log version that new segments belong to.
    pub version: LogVersion,
}

/// The complete batches of a fetch.
#[derive(Default)]
pub struct Accepted {
    /// The batches.
    pub chunks: Vec<Bytes>,
    /// The offset after the last records that the log cleaner had removed from them, if it had removed any.
    pub cleaned_until: Option<Offset>,
}

impl Position {
    /// Returns a position with no known history.
    pub fn at(next: Offset, version: LogVersion) -> Self {
        Self { next, history: Epochs::default(), version }
    }

    /// Returns the position at which the archive lacks the partition's next record, and the time at which the record
    /// before it was stored. Returns `None` if nothing of the partition was ever archived.
    ///
    /// `partition` must show bundled segments. The plugin's segments count only if `relies_on_tiering` is true.
    pub async fn resume(
        reader: &Arc<Reader>,
        partition: &Arc<Partition>,
        relies_on_tiering: bool,
    ) -> Result<Option<(Self, i64)>> {
        let view = partition.confirmed_view().await?;
        let view = if relies_on_tiering { view } else { view.without_plugin_segments() };
        let lineage = reader.lineage(partition, view, &Epochs::default()).await?;
        let stored_at_ms = lineage.spans.last().map_or(0, |span| span.entry.stored_at_ms);
        let position = |end| Self { next: end, history: lineage.history.before(end), version: lineage.version };
        Ok(lineage.offsets().map(|archived| (position(archived.end), stored_at_ms)))
    }

    /// Returns the leader epoch of the record before the position, if it is known.
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.history.last().map(|last| last.epoch)
    }

    /// Verifies the batches of a fetch from this position, and moves past them. A failure changes nothing.
    pub fn accept(&mut self, fetched: Bytes) -> Result<Accepted> {
        let mut accepted = Accepted::default();
        let mut next = self.next;
        let mut epochs = Vec::new();
        let mut last_epoch = self.last_epoch();
        let mut unchanged = 0..0;
        // A broker may cut the last batch short.
        while let Some(rest) = fetched.get(unchanged.end..).filter(|rest| rest.len() >= PREFIX_BYTES)
            && Header::declared_size(rest)? <= rest.len() as i64
        {
            let header = Header::parse(rest)?;
            let batch = fetched.slice_ref(&rest[..header.size]);
            header.check(&batch)?;
            unchanged.end += header.size;
            // The first batch begins before the position if the log start is inside it.
            if next == self.next && records::first_offset(&header, &batch)? < next {
                unchanged.start = unchanged.end;
                if header.last_offset < next {
                    continue;
                }
                accepted.chunks.push(rewrite::from_offset(&header, &batch, next)?.into());
            }
            accepted.cleaned_until = header.cleaned_until(&batch, next)?.or(accepted.cleaned_until);
            // Batches of the old formats have no epoch.
            let epoch = header.leader_epoch.max(LeaderEpoch::ZERO);
            if Some(epoch) > last_epoch {
                epochs.push(EpochStart { epoch, start: next });
                last_epoch = Some(epoch);
            }
            next = header.last_offset + 1;
        }
        if !epochs.is_empty() {
            self.history = Epochs::new(self.history.entries().iter().copied().chain(epochs))?;
        }
        accepted.chunks.extend((!unchanged.is_empty()).then(|| fetched.slice(unchanged)));
        self.next = next;
        Ok(accepted)
    }

    /// Moves back after an unclean election, as a follower does. The leader's newest epoch that is not later than
    /// [`Self::last_epoch`] is `epoch`, and ends at `end` in the leader's log.
    pub fn rewind(&mut self, epoch: LeaderEpoch, end: Offset) {
        let later = self.history.entries().iter().find(|entry| entry.epoch > epoch);
        self.next = self.next.min(end).min(later.map_or(Offset::MAX, |later| later.start));
        self.history = self.history.before(self.next);
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::fixtures;

    use super::*;

    fn log(batches: &[(i64, i32)]) -> Vec<u8> {
        let batch =
            |&(offset, epoch)| rewrite::with_epoch_and_producer(&fixtures::plain(offset, b"v"), LeaderEpoch(epoch), -1);
        batches.iter().flat_map(batch).collect()
    }

    #[test]
    fn only_complete_batches_from_the_position_on_are_accepted() {
        let mut position = Position::at(Offset(5), LogVersion::FIRST);
        let fetched = log(&[(4, 1), (5, 1), (8, 3), (9, 3)]);
        let accepted = position.accept(fetched[..fetched.len() - 1].to_vec().into()).unwrap();
        assert_eq!((accepted.chunks.concat(), accepted.cleaned_until), (log(&[(5, 1), (8, 3)]), Some(Offset(8))));
        assert_eq!((position.next, &position.history), (Offset(9), &fixtures::epochs(&[(1, 5), (3, 6)])));

        let mut damaged = log(&[(9, 4), (10, 4)]);
        *damaged.last_mut().unwrap() ^= 1;
        let before = position.clone();
        assert!(position.accept(damaged.into()).is_err() && position == before);
    }

    #[test]
    fn a_rewind_stops_where_either_log_leaves_the_shared_epoch() {
        for (epoch, end, expected) in [(3, 150, 150), (1, 300, 100), (2, 80, 80)] {
            let history = fixtures::epochs(&[(1, 0), (3, 100)]);
            let mut position = Position { history, ..Position::at(Offset(200), LogVersion::FIRST) };
            position.rewind(LeaderEpoch(epoch), Offset(end));
            assert_eq!(position.next, Offset(expected));
        }
    }
}
