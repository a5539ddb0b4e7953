//! Looks up the plugin's segments by leader epoch and offset, as Kafka's remote log metadata manager requires.
//!
//! Where segments overlap, the segment that was stored last is used. Its broker was the later leader, so that segment
//! is less likely to contain records that an election replaced.

use std::{
    collections::{BTreeMap, BinaryHeap, HashMap},
    ops::Range,
    sync::Arc,
};

use coldlog_common::error::{Result, bail};
use coldlog_format::{
    kafka::{
        LeaderEpoch, Offset,
        epochs::{EpochStart, Epochs},
    },
    segment::{Entry, SegmentKey},
};

use super::IndexView;

/// The leader epochs of each segment that has more than one, or `None` if its `.meta` is lost.
///
/// An index name contains only the first and the last epoch.
pub type MultiEpochSegments = HashMap<SegmentKey, Option<Epochs>>;

/// A lookup table of the plugin's segments, built from one view.
pub struct SegmentsByEpoch {
    view: Arc<IndexView>,
    /// The positions of the segments in the view's copies, in order of start offset.
    segments: Vec<u32>,
    multi_epoch: MultiEpochSegments,
    epochs: BTreeMap<LeaderEpoch, EpochRuns>,
    gaps: Vec<Gap>,
}

/// A range of offsets that no segment contains.
struct Gap {
    offsets: Range<Offset>,
    /// The last leader epoch of the segment after the gap.
    following_epoch: LeaderEpoch,
}

/// The offsets of one leader epoch.
#[derive(Default)]
struct EpochRuns {
    /// The runs, ascending and disjoint.
    runs: Vec<Run>,
    /// The runs whose segment contains an abort marker.
    with_aborts: Vec<Run>,
}

/// A range of offsets that one segment supplies.
#[derive(Clone, Copy)]
struct Run {
    start: Offset,
    end: Offset,
    /// The segment's position in the view's copies.
    position: u32,
}

/// A segment that a lookup returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SegmentMatch<'a> {
    /// The segment's index entry.
    pub entry: &'a Entry,
    /// True if a segment with the same offsets and last epoch takes precedence over this one.
    pub is_duplicate: bool,
}

impl SegmentsByEpoch {
    /// Builds the table from a view and the epochs of its multi-epoch segments.
    pub fn new(view: Arc<IndexView>, multi_epoch: MultiEpochSegments) -> Self {
        let mut segments = Vec::with_capacity(view.copies().len());
        segments.extend(view.plugin_segments().map(|entry| view.copies().partition_point(|copy| copy < entry) as u32));
        let mut table = Self { view, segments, multi_epoch, epochs: BTreeMap::new(), gaps: Vec::new() };
        let mut parts = BTreeMap::<LeaderEpoch, Vec<Run>>::new();
        let mut gaps = Vec::new();
        let mut covered_until = None;
        for &position in &table.segments {
            let entry = table.entry(position);
            let epochs = table.epochs_of(entry);
            for EpochStart { epoch, start } in epochs.entries().iter().copied() {
                let end = epochs.range_of(epoch).map_or(start, |range| range.end.min(entry.key.end));
                parts.entry(epoch).or_default().push(Run { start, end, position });
            }
            let gap = covered_until
                .filter(|covered_until| *covered_until < entry.key.start)
                .map(|covered_until| covered_until..entry.key.start);
            gaps.extend(gap.map(|offsets| Gap { offsets, following_epoch: entry.key.last_epoch }));
            covered_until = covered_until.max(Some(entry.key.end));
        }
        let epochs = parts.into_iter().map(|(epoch, parts)| (epoch, table.overlay(parts))).collect();
        table.epochs = epochs;
        table.gaps = gaps;
        table
    }

    /// Turns overlapping runs into disjoint ones, using the segment with the highest precedence at each offset.
    fn overlay(&self, mut parts: Vec<Run>) -> EpochRuns {
        parts.sort_by_key(|part| part.start);
        let mut runs = Vec::<Run>::with_capacity(parts.len());
        let mut active = BinaryHeap::new();
        let mut offset = Offset::ZERO;
        let mut parts = parts.into_iter().peekable();
        loop {
            while let Some(part) = parts.next_if(|part| part.start <= offset) {
                active.push((precedence(self.entry(part.position)), part.end, part.position));
            }
            while active.peek().is_some_and(|(_, end, _)| *end <= offset) {
                active.pop();
            }
            offset = match (active.peek(), parts.peek()) {
                (None, None) => break,
                (None, Some(next)) => next.start,
                (Some(&(_, end, position)), next) => {
                    let end = next.map_or(end, |next| next.start.min(end));
                    runs.push(Run { start: offset, end, position });
                    end
                }
            };
        }
        EpochRuns {
            with_aborts: runs.iter().filter(|run| self.entry(run.position).has_aborts).copied().collect(),
            runs,
        }
    }

    /// Returns true if the table was built from this very view.
    pub fn is_built_from(&self, view: &Arc<IndexView>) -> bool {
        Arc::ptr_eq(&self.view, view)
    }

    /// Returns the epochs of the segments that have more than one.
    pub fn multi_epoch(&self) -> &MultiEpochSegments {
        &self.multi_epoch
    }

    /// Returns a segment's leader epochs. If its `.meta` is lost, only the first and the last are known.
    pub fn epochs_of(&self, entry: &Entry) -> Epochs {
        let SegmentKey { start, end, last_epoch, .. } = entry.key;
        let mut from_name = Epochs::single(last_epoch, end - 1);
        match self.multi_epoch.get(&entry.key) {
            Some(Some(epochs)) => return epochs.clone(),
            _ => from_name.extend_back(&Epochs::single(entry.first_epoch, start)),
        }
        from_name
    }

    /// Returns the segment that contains the offset under this epoch. If none is found, fails if the offset is in a gap
    /// or in a segment whose `.meta` is lost.
    pub fn find(&self, epoch: LeaderEpoch, offset: Offset) -> Result<Option<SegmentMatch<'_>>> {
        match self.epochs.get(&epoch).and_then(|epoch| first_after(&epoch.runs, offset)) {
            Some(run) if run.start <= offset => Ok(Some(self.match_at(run.position))),
            _ => self.check_no_missing_data(epoch, offset, offset).map(|()| None),
        }
    }

    /// Returns the first offset after `offset` for which [`Self::find`] gives another result. That can be before the
    /// end of the segment that `find` returns. Returns `offset` itself if no segment contains it under this epoch.
    pub fn match_end(&self, epoch: LeaderEpoch, offset: Offset) -> Offset {
        let run = self.epochs.get(&epoch).and_then(|epoch| first_after(&epoch.runs, offset));
        run.filter(|run| run.start <= offset).map_or(offset, |run| run.end)
    }

    /// Returns the first segment of this epoch, from `offset` on, that contains an abort marker.
    ///
    /// Fails if the search crosses a gap, because the gap could contain aborts.
    pub fn find_with_aborts(&self, epoch: LeaderEpoch, offset: Offset) -> Result<Option<SegmentMatch<'_>>> {
        let next = self.epochs.get(&epoch).and_then(|epoch| first_after(&epoch.with_aborts, offset));
        let searched_to = next.map(|run| run.start).or(self.highest(epoch)).unwrap_or(offset);
        self.check_no_missing_data(epoch, offset, searched_to.max(offset))?;
        Ok(next.map(|run| self.match_at(run.position)))
    }

    /// Returns the highest offset that is archived under this epoch.
    pub fn highest(&self, epoch: LeaderEpoch) -> Option<Offset> {
        Some(self.epochs.get(&epoch)?.runs.last()?.end - 1)
    }

    /// Returns the number of segments.
    pub fn count(&self) -> usize {
        self.segments.len()
    }

    /// Returns the segments at the positions `among`. If `epoch` is given, only those that contain it are returned.
    pub fn list(&self, among: Range<usize>, epoch: Option<LeaderEpoch>) -> impl Iterator<Item = SegmentMatch<'_>> {
        let has_epoch = move |entry: &Entry, epoch: LeaderEpoch| {
            (entry.first_epoch..=entry.key.last_epoch).contains(&epoch)
                && self.epochs_of(entry).range_of(epoch).is_some()
        };
        let positions = self.segments[among.start..among.end.min(self.count())].iter();
        let positions =
            positions.filter(move |position| epoch.is_none_or(|epoch| has_epoch(self.entry(**position), epoch)));
        positions.map(|position| self.match_at(*position))
    }

    /// Fails if a gap or a lost `.meta` affects the offsets from `first` to `last`, inclusive, under this epoch.
    fn check_no_missing_data(&self, epoch: LeaderEpoch, first: Offset, last: Offset) -> Result<()> {
        // If the segment after a gap has an older epoch, an election replaced it, and the gap does not matter.
        let is_crossed =
            |gap: &&Gap| gap.following_epoch >= epoch && gap.offsets.start <= last && first < gap.offsets.end;
        if let Some(Gap { offsets: gap, .. }) = self.gaps.iter().find(is_crossed) {
            bail!(DataLoss, "offsets {} to {} are not in the index; run `coldlog verify`", gap.start, gap.end - 1);
        }
        let may_be_needed = |key: &SegmentKey| key.last_epoch >= epoch && key.start <= last && first < key.end;
        if let Some((key, _)) = self.multi_epoch.iter().find(|(key, epochs)| epochs.is_none() && may_be_needed(key)) {
            bail!(DataLoss, "the .meta of segment {} is missing or damaged; run `coldlog verify`", key.id);
        }
        Ok(())
    }

    fn entry(&self, position: u32) -> &Entry {
        &self.view.copies()[position as usize]
    }

    fn match_at(&self, position: u32) -> SegmentMatch<'_> {
        let entry = self.entry(position);
        let is_later_duplicate = |other: &Entry| {
            (other.key.end, other.key.last_epoch, other.origin) == (entry.key.end, entry.key.last_epoch, entry.origin)
                && precedence(other) > precedence(entry)
        };
        SegmentMatch { entry, is_duplicate: self.view.live_starting_at(entry.key.start).any(is_later_duplicate) }
    }
}

/// Returns a key that is highest for the segment to use where several overlap.
fn precedence(entry: &Entry) -> impl Ord + use<> {
    (entry.stored_at_ms, entry.key.last_epoch, entry.key)
}

/// Returns the run that contains `offset`, or else the first run after it.
fn first_after(runs: &[Run], offset: Offset) -> Option<&Run> {
    runs.get(runs.partition_point(|run| run.end <= offset))
}

#[cfg(test)]
mod tests {
    use coldlog_common::error::Kind;
    use coldlog_format::{
        kafka::{Uuid, fixtures::epochs},
        segment::{IndexName, Origin},
    };

    use super::*;

    type Segment = (Range<i64>, &'static [(i32, i64)], bool);

    /// Builds a table from segments in the order of their upload. Each segment's position is also its upload time.
    fn table(segments: &[Segment]) -> SegmentsByEpoch {
        let mut names = Vec::new();
        let mut multi_epoch = MultiEpochSegments::new();
        for (number, (offsets, segment_epochs, has_aborts)) in (0..).zip(segments) {
            let mut entry =
                Entry::example(offsets.clone(), segment_epochs[0].0, segment_epochs[segment_epochs.len() - 1].0);
            entry.key.id = Uuid([!number; 16]);
            entry.stored_at_ms = number.into();
            names.push(IndexName::Live(Entry { origin: Origin::Plugin, has_aborts: *has_aborts, ..entry }));
            multi_epoch.extend((segment_epochs.len() > 1).then(|| (entry.key, Some(epochs(segment_epochs)))));
        }
        SegmentsByEpoch::new(Arc::new(IndexView::from_names(names)), multi_epoch)
    }

    fn number(found: Result<Option<SegmentMatch>>) -> Result<Option<i64>, Kind> {
        found.map(|found| found.map(|found| found.entry.stored_at_ms)).map_err(|error| error.kind)
    }

    #[test]
    fn the_segment_stored_last_is_used_where_segments_overlap() {
        let table = table(&[
            (0..100, &[(0, 0)], false),
            (100..200, &[(0, 100)], false),
            (50..250, &[(0, 50), (1, 150)], false),
        ]);
        let found = [(0, 49), (0, 50), (0, 120), (0, 150), (1, 149), (1, 150), (1, 250)];
        let expected = [Some(0), Some(2), Some(2), Some(1), None, Some(2), None];
        assert_eq!(
            found.map(|(epoch, offset)| number(table.find(LeaderEpoch(epoch), Offset(offset)))),
            expected.map(Ok)
        );
        let asked = [(0, 0), (0, 100), (0, 150), (1, 149), (1, 150)];
        assert_eq!(
            asked.map(|(epoch, offset)| table.match_end(LeaderEpoch(epoch), Offset(offset))),
            [50, 150, 200, 149, 250].map(Offset)
        );
        assert_eq!(
            [0, 1, 2].map(|epoch| table.highest(LeaderEpoch(epoch))),
            [Some(Offset(199)), Some(Offset(249)), None]
        );
    }

    #[test]
    fn a_gap_is_an_error_for_reads_in_it_and_for_aborts_beyond_it() {
        let table = table(&[(0..10, &[(0, 0)], true), (10..20, &[(0, 10)], false), (30..40, &[(0, 30)], true)]);
        let lost = Err(Kind::DataLoss);
        assert_eq!(
            [19, 20, 29, 30].map(|offset| number(table.find(LeaderEpoch::ZERO, Offset(offset)))),
            [Ok(Some(1)), lost, lost, Ok(Some(2))]
        );
        let with_aborts =
            [0, 10, 30, 40].map(|offset| number(table.find_with_aborts(LeaderEpoch::ZERO, Offset(offset))));
        assert_eq!(with_aborts, [Ok(Some(0)), lost, Ok(Some(2)), Ok(None)]);
    }

    #[test]
    fn a_repeated_copy_counts_once() {
        let table = table(&[(0..10, &[(0, 0)], false), (0..10, &[(0, 0)], false), (0..12, &[(0, 0)], false)]);
        let duplicates = table.list(0..9, Some(LeaderEpoch::ZERO)).filter(|found| found.is_duplicate);
        assert_eq!(duplicates.map(|found| found.entry.stored_at_ms).collect::<Vec<_>>(), [0]);
    }

    #[test]
    fn a_lost_meta_fails_only_the_reads_that_need_it() {
        let whole = table(&[(0..10, &[(0, 0), (1, 3), (2, 6)], false), (10..20, &[(2, 10)], false)]);
        let table = SegmentsByEpoch::new(whole.view, whole.multi_epoch.into_keys().map(|key| (key, None)).collect());
        let found =
            [(1, 4), (2, 7), (2, 10)].map(|(epoch, offset)| number(table.find(LeaderEpoch(epoch), Offset(offset))));
        assert_eq!(found, [Err(Kind::DataLoss), Err(Kind::DataLoss), Ok(Some(1))]);
    }
}
