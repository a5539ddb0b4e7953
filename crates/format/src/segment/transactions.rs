//! Reads and builds the table of transaction outcomes in a `.meta` object.
//!
//! The table comes from the markers in the segment itself, and never from the broker's `.txnindex` file.

use std::{collections::BTreeMap, ops::Range};

use super::proto;
use crate::kafka::{Offset, records::TransactionMarker, rewrite::restored_producer, snapshot::OpenTransaction};

/// The way in which a transaction ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionOutcome {
    /// The transaction's records are visible to every consumer.
    Committed,
    /// The transaction's records are hidden from `read_committed` consumers.
    Aborted,
}

/// The outcomes of the transactions that end in one segment.
///
/// The table lists the abort markers and each producer's last marker. A transaction that ends in the segment and is not
/// listed as aborted was committed. Commits are not listed, since a segment can hold millions of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transactions(pub(super) proto::Transactions);

impl Transactions {
    /// Returns true if the segment contains an abort marker.
    pub fn has_aborts(&self) -> bool {
        !self.0.aborts.is_empty()
    }

    /// Returns each transaction that is open at the segment's end, with its first offset in this
    /// segment.
    pub fn unfinished(&self) -> impl Iterator<Item = OpenTransaction> {
        self.0
            .unfinished
            .iter()
            .map(|open| OpenTransaction { producer_id: open.producer_id, first_offset: Offset(open.first_offset) })
    }

    /// Returns each transaction that is aborted in the segment, as its producer and a range that has all of its offsets
    /// in the segment and no other offset of that producer. `start` is the segment's first offset.
    pub fn aborted_ranges(&self, start: Offset) -> impl Iterator<Item = (i64, Range<Offset>)> {
        let after = |offset: i64| Offset(offset).saturating_add(1);
        let aborts = self.0.aborts.iter();
        aborts.map(move |abort| {
            (abort.producer_id, after(abort.previous_marker_offset).max(start)..after(abort.marker_offset))
        })
    }

    /// Returns the outcome of the producer's first marker at or after `offset`, if this segment contains one.
    ///
    /// A transaction that begins in attached history may end in restored batches, under the restored producer id. Those
    /// batches precede all that the new cluster wrote, which may reuse the original id.
    pub fn outcome(&self, producer_id: i64, offset: Offset) -> Option<TransactionOutcome> {
        self.outcome_of(restored_producer(producer_id), offset).or_else(|| self.outcome_of(producer_id, offset))
    }

    fn outcome_of(&self, producer_id: i64, offset: Offset) -> Option<TransactionOutcome> {
        let last = self.0.last_markers.binary_search_by_key(&producer_id, |marker| marker.producer_id).ok()?;
        if self.0.last_markers[last].offset < offset.0 {
            return None;
        }
        let next =
            self.0.aborts.partition_point(|abort| (abort.producer_id, abort.marker_offset) < (producer_id, offset.0));
        Some(match self.0.aborts.get(next) {
            Some(abort) if abort.producer_id == producer_id && abort.previous_marker_offset < offset.0 => {
                TransactionOutcome::Aborted
            }
            _ => TransactionOutcome::Committed,
        })
    }
}

#[derive(Default)]
pub(super) struct TransactionsBuilder {
    last_markers: BTreeMap<i64, Offset>,
    aborts: Vec<proto::Abort>,
    unfinished: BTreeMap<i64, Offset>,
}

impl TransactionsBuilder {
    pub fn add_records(&mut self, producer_id: i64, first_offset: Offset) {
        self.unfinished.entry(producer_id).or_insert(first_offset);
    }

    pub fn add(&mut self, producer_id: i64, marker_offset: Offset, marker: TransactionMarker) {
        self.unfinished.remove(&producer_id);
        let previous_marker_offset = self.last_markers.insert(producer_id, marker_offset).map_or(-1, |offset| offset.0);
        if marker == TransactionMarker::Abort {
            self.aborts.push(proto::Abort { producer_id, previous_marker_offset, marker_offset: marker_offset.0 });
        }
    }

    pub fn finish(mut self) -> Transactions {
        self.aborts.sort_by_key(|abort| (abort.producer_id, abort.marker_offset));
        let last_markers = self.last_markers.into_iter();
        let last_markers = last_markers.map(|(producer_id, Offset(offset))| proto::LastMarker { producer_id, offset });
        let unfinished = self.unfinished.into_iter();
        let unfinished =
            unfinished.map(|(producer_id, Offset(first_offset))| proto::Unfinished { producer_id, first_offset });
        Transactions(proto::Transactions {
            last_markers: last_markers.collect(),
            aborts: self.aborts,
            unfinished: unfinished.collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outcome_is_that_of_the_next_marker() {
        use TransactionMarker::{Abort, Commit};
        let markers =
            [(7, 10, Abort), (8, 12, Commit), (7, 20, Commit), (7, 30, Abort), (9, 33, Abort), (7, 40, Commit)];
        let mut builder = TransactionsBuilder::default();
        markers.iter().for_each(|&(producer, offset, marker)| builder.add(producer, Offset(offset), marker));
        let transactions = builder.finish();
        for (producer, offset) in (6..=10).flat_map(|producer| (0..45).map(move |offset| (producer, offset))) {
            let next = markers.iter().find(|marker| marker.0 == producer && marker.1 >= offset);
            let expected = next.map(|&(.., marker)| match marker {
                Abort => TransactionOutcome::Aborted,
                Commit => TransactionOutcome::Committed,
            });
            assert_eq!(transactions.outcome(producer, Offset(offset)), expected, "producer {producer} at {offset}");
        }
    }
}
