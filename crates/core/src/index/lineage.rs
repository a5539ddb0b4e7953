//! One segment for each offset, out of segments that overlap and diverge.
//!
//! Replicas roll at different offsets, and an unclean election writes other records under old offsets. Two logs that
//! have one epoch at one offset agree on everything before it, so a segment counts up to its last offset whose epoch
//! the history shares.

use std::{cmp::Reverse, future::Future, ops::Range, sync::Arc};

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::epochs::Epochs,
    segment::{Entry, LogStart, LogVersion, Origin, Reason},
};
use parking_lot::Mutex;

use super::{View, Visibility, cleaned_log::CleanedLog, facts::log_start_under};

/// The offsets that one segment supplies.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub offsets: Range<i64>,
    pub entry: Entry,
}

impl Span {
    /// Whether an election replaced the rest of the segment.
    pub fn is_cut_short(&self) -> bool {
        self.offsets.end < self.entry.key.end
    }
}

#[derive(Debug)]
pub struct Lineage {
    /// Ascending and disjoint.
    pub spans: Vec<Span>,
    /// The leader epoch history that the spans follow.
    pub history: Epochs,
    /// The version of `tier`'s copies that the spans are from.
    pub version: LogVersion,
    /// Which copies supply the offsets on which the log cleaner has worked.
    pub cleaned_log: CleanedLog,
    /// Where a trim or retention left the log start.
    pub trimmed_until: Option<i64>,
    /// Where Kafka's own log starts, if that was recorded.
    pub kafka_start: Option<i64>,
    /// The highest leader epoch whose archived records an unclean election has replaced.
    pub replaced_epoch: Option<i32>,
    /// The first offset that readers should find. A gap follows it if no span begins there.
    start: Option<i64>,
}

pub struct SegmentEpochs {
    pub contained: Epochs,
    pub broker_history: Epochs,
}

impl SegmentEpochs {
    fn joined(mut self) -> Epochs {
        self.contained.extend_back(&self.broker_history);
        self.contained
    }
}

/// The last few that were worked out for a view. A copy of the view is about to change, so it starts with none.
#[derive(Debug, Default)]
pub(super) struct LineageCache(Mutex<Vec<(Epochs, Arc<Lineage>)>>);

impl Clone for LineageCache {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl View {
    /// Follows `history` as far back as it goes, and before that the segment with the highest epoch. With no
    /// history it follows the recorded one, unless a segment is newer, and ignores the epochs that are not visible.
    /// `epochs_of` gives a segment's own epochs and its broker's history; it is asked only where epochs change.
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
        view: &View,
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
            // Kafka's log start does not say why it moved, so the other copies stay as a backup.
            let log_start = trimmed_until.max(kafka_start.filter(|_| entry.origin == Origin::Plugin));
            let start = entry.key.start.max(log_start.unwrap_or(0));
            candidates.extend(end.filter(|end| *end > start).map(|end| Span { offsets: start..end, entry }));
        }
        candidates.sort_by_key(|span| span.offsets.start);
        // Retention deletes from the oldest on, so a deleted segment above a live one is a copy that failed.
        let expired_until = end_of_expired(view, &history).filter(|_| view.kafkas().next().is_none());
        let deleted_until = kafka_start.max(expired_until);
        let cleaned_log = CleanedLog::choose(&mut candidates, view, deleted_until, visibility);
        let mut lineage = Self {
            spans: select_spans(&candidates),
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

    fn expected_start(&self, view: &View) -> Option<i64> {
        let kafka_start = self.kafka_start;
        let Some(first) = self.spans.first().map(|span| span.offsets.start) else {
            return self.trimmed_until.max(kafka_start).max(end_of_expired(view, &self.history));
        };
        // A writer records where it begins, so that segments that are still to come show as a gap.
        let recorded =
            view.version().start.max(self.trimmed_until).filter(|start| *start >= self.cleaned_log.kafkas_until);
        let is_plugin_only = self.spans.iter().all(|span| span.entry.origin == Origin::Plugin);
        let recorded = recorded.filter(|recorded| !is_plugin_only || Some(*recorded) >= kafka_start);
        let log_start = self.trimmed_until.max(kafka_start).unwrap_or(0);
        let lost = view.lost_entries.first().map(|entry| entry.key.start.max(log_start));
        [Some(first), recorded, lost].into_iter().flatten().min()
    }

    /// True if the segment is a copy of this log version that the plugin's copies of a cleaned log replace.
    pub fn is_replaced(&self, entry: &Entry) -> bool {
        let is_of_version = entry.origin != Origin::Plugin && LogVersion::of(&entry.key) == self.version;
        is_of_version && entry.key.end <= self.cleaned_log.kafkas_until
    }

    /// From the log start to the end of the last segment.
    pub fn offsets(&self) -> Option<Range<i64>> {
        let start = self.start?;
        Some(start..self.spans.last().map_or(start, |span| span.offsets.end))
    }

    pub fn gaps(&self) -> impl Iterator<Item = Range<i64>> {
        let ends =
            self.offsets().map(|all| all.start).into_iter().chain(self.spans.iter().map(|span| span.offsets.end));
        ends.zip(&self.spans).map(|(end, next)| end..next.offsets.start).filter(|gap| !gap.is_empty())
    }

    /// The spans from the one that holds `offset` up to the next gap.
    pub fn run_from(&self, offset: i64) -> impl Iterator<Item = &Span> {
        let mut next = offset;
        self.spans[self.spans.partition_point(|span| span.offsets.end <= offset)..].iter().take_while(move |span| {
            let is_contiguous = span.offsets.start <= next;
            next = span.offsets.end;
            is_contiguous
        })
    }

    /// The first offset at or after this one that is neither archived nor trimmed.
    pub fn complete_until(&self, offset: i64) -> i64 {
        let offset = offset.max(self.trimmed_until.unwrap_or(0));
        self.run_from(offset).last().map_or(offset, |span| span.offsets.end)
    }
}

/// Where the segments that Kafka has deleted end. It deletes them up to a minute before it checkpoints its log start.
fn end_of_expired(view: &View, history: &Epochs) -> Option<i64> {
    let expired = view.tombstones().iter().filter(|gone| gone.reason == Reason::Kafka && !view.is_deleted_by_kafka());
    let starts: Vec<_> = expired.map(|gone| LogStart { offset: gone.key.end, epoch: gone.key.last_epoch }).collect();
    log_start_under(&starts, history)
}

/// Where the history stops agreeing with offsets that a segment holds under `epoch`, if it agrees on any.
fn shared_until(history: &Epochs, epoch: i32, offsets: Range<i64>) -> Option<i64> {
    let range = history.range_of(epoch)?;
    let end = range.end.min(offsets.end);
    (end > range.start.max(offsets.start)).then_some(end)
}

/// The history of the latest leader up to `last_epoch`, out of the recorded one and those of the segments.
async fn history_until<F>(
    last_epoch: i32,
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
    // A segment that runs on beyond the history may have branched off at its first epoch.
    let last = history.last().map_or(i32::MAX, |last| last.epoch);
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

/// At each offset takes the candidate that reaches furthest. Candidates ascend by their start.
fn select_spans(candidates: &[Span]) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut next = 0;
    let mut rest = candidates;
    while let Some(first) = rest.first() {
        next = next.max(first.offsets.start);
        let (started, later) = rest.split_at(rest.partition_point(|span| span.offsets.start <= next));
        rest = later;
        let best = started.iter().max_by_key(|span| (span.offsets.end, !span.is_cut_short()));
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

    /// Segments are given by their offsets and their broker's history. Gives the lineage and the number of `.meta` reads.
    async fn resolve(segments: &[(Range<i64>, History)], caller: History, start: Option<i64>) -> (Lineage, usize) {
        let entry_of = |(offsets, history): &(Range<i64>, History)| {
            let contained = epochs(history).within(offsets.clone());
            Entry::example(offsets.clone(), contained.first().unwrap().epoch, contained.last().unwrap().epoch)
        };
        let mut view = View::default();
        view.add(segments.iter().map(entry_of).map(IndexName::Live).chain(start.map(IndexName::Start)));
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

    /// Each span, and the start of its segment.
    fn spans(lineage: &Lineage) -> Vec<(Range<i64>, i64)> {
        lineage.spans.iter().map(|span| (span.offsets.clone(), span.entry.key.start)).collect()
    }

    const ONE: History = &[(0, 0)];

    #[tokio::test]
    async fn overlaps_give_each_offset_once_and_gaps_show() {
        let (lineage, reads) =
            resolve(&[(0..100, ONE), (50..200, ONE), (60..90, ONE), (300..400, ONE)], &[], None).await;
        assert_eq!(spans(&lineage), [(0..100, 0), (100..200, 50), (300..400, 300)]);
        assert_eq!(lineage.gaps().map(|gap| (gap.start, gap.end)).collect::<Vec<_>>(), [(200, 300)]);
        assert_eq!([0, 199, 250, 300].map(|offset| lineage.complete_until(offset)), [200, 200, 250, 400]);
        assert_eq!(reads, 0);
    }

    #[tokio::test]
    async fn an_overlap_does_not_bring_trimmed_offsets_back() {
        let (lineage, _) = resolve(&[(0..100, ONE), (50..200, ONE)], &[], Some(100)).await;
        assert_eq!((spans(&lineage), lineage.offsets()), (vec![(100..200, 50)], Some(100..200)));
    }

    #[tokio::test]
    async fn replaced_records_are_cut_even_across_a_gap() {
        let (lineage, reads) = resolve(&[(0..200, ONE), (250..300, &[(0, 0), (1, 150)])], &[], None).await;
        assert_eq!((spans(&lineage), reads), (vec![(0..150, 0), (250..300, 250)], 1));
    }

    #[tokio::test]
    async fn a_dead_epoch_loses_to_an_older_one_that_went_on() {
        let (dead, alive): (History, History) = (&[(0, 0), (1, 100)], &[(0, 0), (2, 300)]);
        let (lineage, _) =
            resolve(&[(0..150, dead), (150..900, dead), (100..300, alive), (300..400, alive)], &[], None).await;
        assert_eq!(spans(&lineage), [(0..100, 0), (100..300, 100), (300..400, 300)]);
    }

    #[tokio::test]
    async fn a_new_leader_is_not_told_that_its_own_records_are_archived() {
        let (lineage, _) = resolve(&[(0..200, ONE)], &[(0, 0), (1, 150)], None).await;
        assert_eq!(lineage.complete_until(0), 150);
    }

    #[tokio::test]
    async fn short_histories_join_up() {
        let segments: [(_, History); 4] =
            [(0..10, &[(0, 0)]), (10..20, &[(1, 10)]), (20..30, &[(1, 20)]), (30..40, &[(1, 30), (2, 35)])];
        let (lineage, reads) = resolve(&segments, &[(2, 38)], None).await;
        assert_eq!((lineage.complete_until(0), reads), (40, 1));
    }
}
