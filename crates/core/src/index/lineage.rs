//! Chooses one segment for each offset from segments that may overlap or diverge.
//!
//! Replicas roll segments at different offsets, and an unclean leader election writes different records at offsets that
//! were used before. Two logs that have the same leader epoch at an offset agree on everything before it. A segment is
//! therefore valid up to its last offset whose epoch matches the chosen epoch history.

use std::{cmp::Reverse, future::Future, ops::Range, sync::Arc};

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, epochs::Epochs},
    segment::{DeleteReason, Entry, LogStart, LogVersion, Origin},
};
use parking_lot::Mutex;

use super::{IndexView, MarkerlessSpans, Visibility, cleaned_log::CleanedLog, facts::log_start_under};

/// A range of offsets that one segment supplies.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    /// The offsets, which may be only a part of the segment.
    pub offsets: Range<Offset>,
    /// The segment's index entry.
    pub entry: Entry,
}

impl Span {
    /// Returns true if an unclean leader election replaced the rest of the segment.
    pub fn is_truncated(&self) -> bool {
        self.offsets.end < self.entry.key.end
    }
}

/// The log that readers see: the segment that supplies each offset under one leader epoch history.
#[derive(Debug)]
pub struct Lineage {
    /// The spans, ascending and disjoint.
    pub spans: Vec<Span>,
    /// The leader epoch history that the spans follow.
    pub history: Epochs,
    /// The log version from which the copies made by `tier` are taken.
    pub version: LogVersion,
    /// The choice of copies for the offsets that the log cleaner has compacted.
    pub cleaned_log: CleanedLog,
    /// The log start that a trim or retention has set.
    pub trimmed_until: Option<Offset>,
    /// Kafka's log start, if it was recorded.
    pub kafka_start: Option<Offset>,
    /// The highest leader epoch whose archived records an unclean election has replaced.
    pub replaced_epoch: Option<LeaderEpoch>,
    /// The first offset that readers should find. If no span begins there, the log starts with a gap.
    start: Option<Offset>,
    /// The positions of the spans that a gap separates from the span before them, ascending.
    after_gaps: Vec<usize>,
    /// The spans that searches for transaction markers have already ruled out.
    pub(crate) markerless: MarkerlessSpans,
}

/// The leader epochs that a segment's `.meta` records.
pub struct SegmentEpochs {
    /// The epochs of the segment's own records.
    pub contained: Epochs,
    /// The epoch history of the broker that uploaded the segment.
    pub broker_history: Epochs,
}

impl SegmentEpochs {
    /// Returns the segment's epochs, preceded by the older epochs in its broker's history.
    pub fn joined(mut self) -> Epochs {
        self.contained.extend_back(&self.broker_history);
        self.contained
    }
}

/// The last two lineages that were computed for a view, by the history that was requested.
///
/// A view is cloned only to be changed, so a clone starts empty.
#[derive(Debug, Default)]
pub(super) struct LineageCache(Mutex<Vec<(Epochs, Arc<Lineage>)>>);

impl Clone for LineageCache {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl IndexView {
    /// Returns the lineage of this view under a leader epoch history.
    ///
    /// The lineage follows `history` as far back as that reaches. For older offsets, it follows the epochs of the
    /// segment with the highest epoch.
    ///
    /// If `history` is empty, the history that the index records is used, unless a segment has a newer epoch. In that
    /// case the history is built from the segments. The epochs that `visibility` hides are left out of either.
    ///
    /// `epochs_of` reads a segment's `.meta`. It is called only for segments at which the epoch changes.
    pub async fn lineage<F>(
        &self,
        history: &Epochs,
        visibility: Visibility,
        epochs_of: impl Fn(Entry) -> F,
    ) -> Result<Arc<Lineage>>
    where
        F: Future<Output = Result<SegmentEpochs>>,
    {
        if let Some((_, lineage)) = self.lineages.0.lock().iter().find(|(cached_for, _)| cached_for == history) {
            return Ok(lineage.clone());
        }
        let lineage = Arc::new(Lineage::resolve(self, history, visibility, epochs_of).await?);
        let mut cache = self.lineages.0.lock();
        cache.truncate(1);
        cache.insert(0, (history.clone(), lineage.clone()));
        Ok(lineage)
    }
}

impl Lineage {
    async fn resolve<F>(
        view: &IndexView,
        history: &Epochs,
        visibility: Visibility,
        epochs_of: impl Fn(Entry) -> F,
    ) -> Result<Self>
    where
        F: Future<Output = Result<SegmentEpochs>>,
    {
        let facts = view.facts();
        let version = view.version().version;
        let is_readable = |entry: &&Entry| match entry.origin {
            _ if facts.is_trimmed(&entry.key) => false,
            Origin::Plugin => !view.is_deleted_by_kafka(),
            Origin::Api => true,
            Origin::Tier => LogVersion::of(&entry.key) == version,
        };
        let entries: Vec<Entry> = view.live().filter(is_readable).copied().collect();
        let newest_epoch = entries.iter().map(|entry| entry.key.last_epoch).max();
        let history = match visibility.leader_epoch {
            _ if history.first().is_some() => history.clone(),
            Some(last_epoch) => history_until(last_epoch, facts.history(), &entries, &epochs_of).await?,
            None if facts.history().last().map(|entry| entry.epoch) >= newest_epoch => facts.history().clone(),
            None => Epochs::default(),
        };
        let history = extend_history_back(history, &entries, &epochs_of).await?;
        let trimmed_until = log_start_under(facts.trims(), &history);
        let kafka_start = log_start_under(facts.kafka_starts(), &history).filter(|_| !view.is_deleted_by_kafka());
        let mut candidates = Vec::with_capacity(entries.len());
        let mut replaced_epoch = None;
        for entry in entries {
            let mut end = shared_until(&history, entry.key.last_epoch, entry.key.offsets());
            if end.is_none() && entry.first_epoch != entry.key.last_epoch {
                let contained = epochs_of(entry).await?.contained;
                end = contained.entries().iter().rev().find_map(|epoch| {
                    let range = contained.range_of(epoch.epoch)?;
                    shared_until(&history, epoch.epoch, range.start..range.end.min(entry.key.end))
                });
            }
            if end != Some(entry.key.end) {
                replaced_epoch = replaced_epoch.max(Some(entry.key.last_epoch));
            }
            // Kafka's log start does not show why it moved, so it hides only the plugin's copies. Copies of other
            // origins stay readable as a backup.
            let log_start = trimmed_until.max(kafka_start.filter(|_| entry.origin == Origin::Plugin));
            let start = entry.key.start.max(log_start.unwrap_or(Offset::ZERO));
            candidates.extend(end.filter(|end| *end > start).map(|end| Span { offsets: start..end, entry }));
        }
        candidates.sort_by_key(|span| span.offsets.start);
        // Tombstones count as expiry only once none of the plugin's segments is left. Retention deletes the oldest
        // segments first, so a tombstone above a live segment belongs to a failed upload.
        let expired_until = end_of_expired(view, &history).filter(|_| view.plugin_segments().next().is_none());
        let deleted_until = kafka_start.max(expired_until);
        let cleaned_log = CleanedLog::choose(&mut candidates, view, deleted_until, visibility);
        drop_covered_bundles(&mut candidates);
        let spans = select_spans(&candidates);
        let follows_gap = |position: &usize| spans[position - 1].offsets.end < spans[*position].offsets.start;
        let mut lineage = Self {
            after_gaps: (1..spans.len()).filter(follows_gap).collect(),
            markerless: MarkerlessSpans::default(),
            spans,
            history,
            version,
            cleaned_log,
            trimmed_until,
            kafka_start,
            replaced_epoch,
            start: None,
        };
        lineage.start = lineage.expected_start(view);
        Ok(lineage)
    }

    /// Returns the offset at which the log should start, which is below the first span if segments are missing.
    fn expected_start(&self, view: &IndexView) -> Option<Offset> {
        let kafka_start = self.kafka_start;
        let Some(first) = self.spans.first().map(|span| span.offsets.start) else {
            return self.trimmed_until.max(kafka_start).max(end_of_expired(view, &self.history));
        };
        // A writer records its first offset, so that segments that are not yet uploaded show as a gap.
        let recorded =
            view.version().start.max(self.trimmed_until).filter(|start| *start >= self.cleaned_log.plugin_only_until);
        let is_plugin_only = self.spans.iter().all(|span| span.entry.origin == Origin::Plugin);
        let recorded = recorded.filter(|recorded| !is_plugin_only || Some(*recorded) >= kafka_start);
        let log_start = self.trimmed_until.max(kafka_start).unwrap_or(Offset::ZERO);
        let lost = view.lost_entries.first().map(|entry| entry.key.start.max(log_start));
        [Some(first), recorded, lost].into_iter().flatten().min()
    }

    /// Returns the part of the lineage below `end`, which must be a batch boundary.
    pub fn until(&self, end: Offset) -> Self {
        let kept = self.spans.iter().take_while(|span| span.offsets.start < end);
        let spans: Vec<Span> =
            kept.map(|span| Span { offsets: span.offsets.start..span.offsets.end.min(end), ..*span }).collect();
        Self {
            after_gaps: self.after_gaps.iter().copied().filter(|position| *position < spans.len()).collect(),
            spans,
            history: self.history.before(end),
            markerless: MarkerlessSpans::default(),
            start: self.start.map(|start| start.min(end)),
            ..*self
        }
    }

    /// Returns true if the segment belongs to this log version but is replaced by the plugin's copies of a cleaned log.
    pub fn is_replaced(&self, entry: &Entry) -> bool {
        let is_of_version = entry.origin != Origin::Plugin && LogVersion::of(&entry.key) == self.version;
        is_of_version && entry.key.end <= self.cleaned_log.plugin_only_until
    }

    /// Returns the range from the log start to the end of the last span, or `None` if neither is known.
    pub fn offsets(&self) -> Option<Range<Offset>> {
        let start = self.start?;
        Some(start..self.spans.last().map_or(start, |span| span.offsets.end))
    }

    /// Returns the ranges within [`Self::offsets`] that no span covers.
    pub fn gaps(&self) -> impl Iterator<Item = Range<Offset>> {
        let leading = self.start.zip(self.spans.first()).map(|(start, first)| start..first.offsets.start);
        let gap_before = |position: &usize| self.spans[position - 1].offsets.end..self.spans[*position].offsets.start;
        leading.filter(|gap| !gap.is_empty()).into_iter().chain(self.after_gaps.iter().map(gap_before))
    }

    /// Returns the spans from the one that contains `offset` up to the next gap.
    pub fn contiguous_from(&self, offset: Offset) -> impl DoubleEndedIterator<Item = &Span> {
        self.spans[self.contiguous_positions(offset)].iter()
    }

    /// Returns the positions in `spans` from the span that contains `offset` up to the next gap.
    pub fn contiguous_positions(&self, offset: Offset) -> Range<usize> {
        let first = self.spans.partition_point(|span| span.offsets.end <= offset);
        if self.spans.get(first).is_none_or(|span| span.offsets.start > offset) {
            return first..first;
        }
        let next_gap = self.after_gaps.get(self.after_gaps.partition_point(|position| *position <= first));
        first..next_gap.copied().unwrap_or(self.spans.len())
    }

    /// Returns the first offset, at or after `offset`, that is neither archived nor trimmed.
    pub fn complete_until(&self, offset: Offset) -> Offset {
        let offset = offset.max(self.trimmed_until.unwrap_or(Offset::ZERO));
        self.contiguous_from(offset).next_back().map_or(offset, |span| span.offsets.end)
    }
}

/// Returns the end of the segments that Kafka has deleted.
///
/// This is needed in addition to Kafka's log start, because Kafka deletes segments up to a minute before it checkpoints
/// that offset.
fn end_of_expired(view: &IndexView, history: &Epochs) -> Option<Offset> {
    let expired =
        view.tombstones().iter().filter(|gone| gone.reason == DeleteReason::Kafka && !view.is_deleted_by_kafka());
    let starts: Vec<_> = expired.map(|gone| LogStart { offset: gone.key.end, epoch: gone.key.last_epoch }).collect();
    log_start_under(&starts, history)
}

/// Returns the end of the part of `offsets` that the history also assigns to `epoch`, if there is such a part.
fn shared_until(history: &Epochs, epoch: LeaderEpoch, offsets: Range<Offset>) -> Option<Offset> {
    let range = history.range_of(epoch)?;
    let end = range.end.min(offsets.end);
    (end > range.start.max(offsets.start)).then_some(end)
}

/// Returns the epoch history as it was at `last_epoch`. The candidates are the recorded history and the segments'
/// histories, cut off after `last_epoch`. The candidate that ends with the highest epoch is chosen.
async fn history_until<F>(
    last_epoch: LeaderEpoch,
    recorded: &Epochs,
    entries: &[Entry],
    epochs_of: impl Fn(Entry) -> F,
) -> Result<Epochs>
where
    F: Future<Output = Result<SegmentEpochs>>,
{
    let (ended, continuing): (Vec<&Entry>, Vec<&Entry>) =
        entries.iter().partition(|entry| entry.key.last_epoch <= last_epoch);
    let newest = ended.into_iter().max_by_key(|entry| (entry.key.last_epoch, entry.key.end));
    let mut latest = recorded.clone();
    for entry in continuing.into_iter().chain(newest) {
        let segment_history = epochs_of(*entry).await?.joined();
        let candidate =
            Epochs::new(segment_history.entries().iter().copied().take_while(|entry| entry.epoch <= last_epoch))?;
        if candidate.last().map(|entry| entry.epoch) > latest.last().map(|entry| entry.epoch) {
            latest = candidate;
        }
    }
    Ok(latest)
}

/// Extends a history to older offsets with the epochs of the segments, preferring segments with higher epochs.
async fn extend_history_back<F>(
    mut history: Epochs,
    entries: &[Entry],
    epochs_of: impl Fn(Entry) -> F,
) -> Result<Epochs>
where
    F: Future<Output = Result<SegmentEpochs>>,
{
    let Some(oldest_epoch) = entries.iter().map(|entry| entry.first_epoch).min() else { return Ok(history) };
    let mut newest_first: Vec<&Entry> = entries.iter().collect();
    // A segment whose last epoch is beyond the history may have diverged right after its first epoch.
    let last = history.last().map_or(LeaderEpoch::MAX, |last| last.epoch);
    let rank = |entry: &Entry| if entry.key.last_epoch <= last { entry.key.last_epoch } else { entry.first_epoch };
    newest_first.sort_by_key(|entry| Reverse((rank(entry), entry.key.end)));
    for entry in newest_first {
        let oldest = history.first();
        if oldest.is_some_and(|oldest| entry.key.start >= oldest.start || entry.first_epoch > oldest.epoch) {
            continue;
        }
        let epoch = entry.key.last_epoch;
        let continues = epoch == oldest_epoch || oldest.is_some_and(|oldest| oldest.epoch == epoch);
        if entry.first_epoch == epoch && continues {
            history.extend_back(&Epochs::single(epoch, entry.key.start));
        } else {
            let segment_history = epochs_of(*entry).await?.joined();
            history.extend_back(&segment_history);
        }
    }
    Ok(history)
}

/// Drops the bundled candidates whose offsets other segments cover. Their data may be deleted already, since a delayed
/// request can write a manifest again after its fold. The candidates are sorted by their start.
fn drop_covered_bundles(candidates: &mut Vec<Span>) {
    if candidates.iter().all(|span| !span.entry.is_bundled()) {
        return;
    }
    let mut covered: Vec<Range<Offset>> = Vec::new();
    for Span { offsets, .. } in candidates.iter().filter(|span| !span.entry.is_bundled()) {
        match covered.last_mut().filter(|last| offsets.start <= last.end) {
            Some(last) => last.end = last.end.max(offsets.end),
            None => covered.push(offsets.clone()),
        }
    }
    candidates.retain(|Span { offsets, entry }| {
        let found = covered.get(covered.partition_point(|range| range.end < offsets.end));
        !entry.is_bundled() || found.is_none_or(|range| range.start > offsets.start)
    });
}

/// Chooses, at each offset, the candidate that reaches furthest. The candidates must be sorted by their start.
fn select_spans(candidates: &[Span]) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut next = Offset::ZERO;
    let mut rest = candidates;
    while let Some(first) = rest.first() {
        next = next.max(first.offsets.start);
        let (started, later) = rest.split_at(rest.partition_point(|span| span.offsets.start <= next));
        rest = later;
        let best = started.iter().max_by_key(|span| (span.offsets.end, !span.is_truncated()));
        if let Some(best) = best.filter(|best| best.offsets.end > next) {
            spans.push(Span { offsets: next..best.offsets.end, entry: best.entry });
            next = best.offsets.end;
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use coldlog_format::{kafka::fixtures::epochs, segment::IndexName};

    use super::*;

    type History = &'static [(i32, i64)];

    /// Resolves segments given by their offsets and their broker's history, and counts the `.meta` reads.
    async fn resolve(segments: &[(Range<i64>, History)], caller: History, start: Option<i64>) -> (Lineage, usize) {
        let entry_of = |(offsets, history): &(Range<i64>, History)| {
            let contained = epochs(history).within(Offset(offsets.start)..Offset(offsets.end));
            Entry::example(offsets.clone(), contained.first().unwrap().epoch.0, contained.last().unwrap().epoch.0)
        };
        let mut view = IndexView::default();
        view.add(segments.iter().map(entry_of).map(IndexName::Live).chain(start.map(Offset).map(IndexName::Start)));
        let reads = Cell::new(0);
        let epochs_of = |entry: Entry| {
            reads.set(reads.get() + 1);
            let history = epochs(segments.iter().find(|segment| entry_of(segment) == entry).unwrap().1);
            async move {
                Ok(SegmentEpochs {
                    contained: history.within(entry.key.offsets()),
                    broker_history: history.before(entry.key.end),
                })
            }
        };
        (Lineage::resolve(&view, &epochs(caller), Visibility::default(), epochs_of).await.unwrap(), reads.get())
    }

    /// Returns the offsets of each span and the first offset of its segment.
    fn spans(lineage: &Lineage) -> Vec<(Range<i64>, i64)> {
        lineage.spans.iter().map(|span| (span.offsets.start.0..span.offsets.end.0, span.entry.key.start.0)).collect()
    }

    const ONE: History = &[(0, 0)];

    #[tokio::test]
    async fn overlaps_give_each_offset_once_and_gaps_show() {
        let (lineage, reads) =
            resolve(&[(0..100, ONE), (50..200, ONE), (60..90, ONE), (300..400, ONE)], &[], None).await;
        assert_eq!(spans(&lineage), [(0..100, 0), (100..200, 50), (300..400, 300)]);
        assert_eq!(lineage.gaps().map(|gap| (gap.start.0, gap.end.0)).collect::<Vec<_>>(), [(200, 300)]);
        assert_eq!(
            [0, 199, 250, 300].map(|offset| lineage.complete_until(Offset(offset))),
            [200, 200, 250, 400].map(Offset)
        );
        assert_eq!(reads, 0);
    }

    #[tokio::test]
    async fn an_overlap_does_not_bring_trimmed_offsets_back() {
        let (lineage, _) = resolve(&[(0..100, ONE), (50..200, ONE)], &[], Some(100)).await;
        assert_eq!((spans(&lineage), lineage.offsets()), (vec![(100..200, 50)], Some(Offset(100)..Offset(200))));
    }

    #[tokio::test]
    async fn replaced_records_are_cut_even_across_a_gap() {
        let (lineage, reads) = resolve(&[(0..200, ONE), (250..300, &[(0, 0), (1, 150)])], &[], None).await;
        assert_eq!((spans(&lineage), reads), (vec![(0..150, 0), (250..300, 250)], 1));
    }

    #[tokio::test]
    async fn an_abandoned_epoch_is_replaced_by_the_branch_that_continued() {
        let (dead, alive): (History, History) = (&[(0, 0), (1, 100)], &[(0, 0), (2, 300)]);
        let (lineage, _) =
            resolve(&[(0..150, dead), (150..900, dead), (100..300, alive), (300..400, alive)], &[], None).await;
        assert_eq!(spans(&lineage), [(0..100, 0), (100..300, 100), (300..400, 300)]);
    }

    #[tokio::test]
    async fn replaced_records_do_not_count_as_archived_for_a_new_leader() {
        let (lineage, _) = resolve(&[(0..200, ONE)], &[(0, 0), (1, 150)], None).await;
        assert_eq!(lineage.complete_until(Offset::ZERO), Offset(150));
    }

    #[tokio::test]
    async fn partial_epoch_histories_are_joined() {
        let segments: [(_, History); 4] =
            [(0..10, &[(0, 0)]), (10..20, &[(1, 10)]), (20..30, &[(1, 20)]), (30..40, &[(1, 30), (2, 35)])];
        let (lineage, reads) = resolve(&segments, &[(2, 38)], None).await;
        assert_eq!((lineage.complete_until(Offset::ZERO), reads), (Offset(40), 1));
    }
}
