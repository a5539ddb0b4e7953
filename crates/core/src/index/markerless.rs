//! Remembers which spans of a lineage have no transaction marker of a producer.
//!
//! Each fetch inside a transaction must find that transaction's marker. Without this record, reading a transaction that
//! covers many segments would search all of the later ones again for each segment.

use std::{collections::BTreeMap, ops::Range};

use parking_lot::Mutex;

/// The most ranges that are kept for one lineage. A forgotten range only has to be searched again.
const MAX_RANGES: usize = 10_000;

/// Ranges of positions in a lineage's spans. The key is a producer id and a range's start, and the value is its end.
#[derive(Debug, Default)]
pub struct MarkerlessSpans(Mutex<BTreeMap<(i64, usize), usize>>);

impl MarkerlessSpans {
    /// Returns the first position, from `position` on, whose span may have a marker of the producer.
    pub fn next_candidate(&self, producer_id: i64, position: usize) -> usize {
        let ranges = self.0.lock();
        let nearest = ranges.range((producer_id, 0)..=(producer_id, position)).next_back();
        nearest.map_or(position, |(_, end)| position.max(*end))
    }

    /// Records that the spans at these positions have no marker of the producer.
    pub fn insert(&self, producer_id: i64, positions: Range<usize>) {
        let mut ranges = self.0.lock();
        let key = (producer_id, positions.start);
        if ranges.len() >= MAX_RANGES && !ranges.contains_key(&key) {
            ranges.pop_first();
        }
        let end = ranges.entry(key).or_default();
        *end = positions.end.max(*end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_recorded_spans_of_the_same_producer_are_skipped() {
        let markerless = MarkerlessSpans::default();
        markerless.insert(7, 3..10);
        markerless.insert(7, 3..5);
        markerless.insert(7, 12..20);
        assert_eq!([2, 3, 9, 10, 11, 15].map(|at| markerless.next_candidate(7, at)), [2, 10, 10, 10, 11, 20]);
        assert_eq!([6, 8].map(|producer_id| markerless.next_candidate(producer_id, 15)), [15, 15]);
    }

    #[test]
    fn the_newest_range_is_kept_at_the_limit() {
        let markerless = MarkerlessSpans::default();
        (1..=MAX_RANGES as i64).for_each(|producer_id| markerless.insert(producer_id, 0..5));
        markerless.insert(0, 0..5);
        assert_eq!(markerless.next_candidate(0, 0), 5);
        assert_eq!(markerless.0.lock().len(), MAX_RANGES);
    }
}
