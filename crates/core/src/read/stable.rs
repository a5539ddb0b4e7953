//! Computes the last stable offset, at which a read of committed records has to stop.
//!
//! The set of open transactions is carried forward from segment to segment. The computation starts at a recent producer
//! snapshot, at the result that an earlier call saved in memory (a checkpoint), or else at the first segment after the
//! last gap.

use std::{collections::BTreeMap, num::NonZeroUsize, sync::Arc};

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{
        Offset, PartitionId, records,
        rewrite::restored_producer,
        snapshot::{self, OpenTransaction},
    },
    segment::{SegmentKey, Transactions},
};
use futures::{StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;

use super::{Reader, SegmentReader, batches::BatchReader, outcomes::OutcomeFinder};
use crate::index::{Lineage, Partition, Span};

/// The number of newest segments that are searched for a producer snapshot. A snapshot only saves work.
const SNAPSHOT_SEARCH_SEGMENTS: usize = 16;
const PARALLEL_OPENS: usize = 16;
const MAX_CACHED_PARTITIONS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// The first readable offset of each open transaction, by producer id.
type OpenTransactions = BTreeMap<i64, Offset>;

/// The latest checkpoint of each partition. A checkpoint is saved after every segment, so if a call times out, the next
/// call continues where it stopped.
pub(super) struct StableCheckpoints(Mutex<LruCache<PartitionId, Checkpoint>>);

impl Default for StableCheckpoints {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_CACHED_PARTITIONS)))
    }
}

/// The transactions that remain open after the offsets from `start` to `end`.
#[derive(Clone)]
struct Checkpoint {
    start: Offset,
    end: Offset,
    /// The segment that supplies the last of those offsets.
    segment: SegmentKey,
    open: OpenTransactions,
}

impl Checkpoint {
    /// Returns how many spans the checkpoint covers, or `None` if an election, a filled gap or a new log start voids
    /// it.
    fn spans_covered(&self, spans: &[Span], start: Offset) -> Option<usize> {
        let last = spans.binary_search_by_key(&self.end, |span| span.offsets.end).ok()?;
        let is_current = spans[last].entry.key == self.segment
            && self.start <= start
            && self.open.values().all(|offset| *offset >= start);
        is_current.then_some(last + 1)
    }
}

impl Reader {
    /// Returns the first offset of the oldest transaction that has no archived outcome, or the archive's end if there
    /// is no such transaction. Only the offsets after the last gap are considered.
    pub async fn last_stable_offset(self: &Arc<Self>, partition: &Arc<Partition>, lineage: &Lineage) -> Result<Offset> {
        let end = lineage.offsets().map_or(Offset::ZERO, |archived| archived.end);
        Ok(self.open_transactions(partition, lineage).await?.into_values().min().unwrap_or(end))
    }

    /// Returns the first offset of each transaction that is open at the end of the lineage, by producer id.
    pub async fn open_transactions(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
    ) -> Result<OpenTransactions> {
        let Some(archived) = lineage.offsets() else { return Ok(OpenTransactions::new()) };
        let start = lineage.gaps().last().map_or(archived.start, |gap| gap.end);
        let spans = &lineage.spans[lineage.spans.partition_point(|span| span.offsets.end <= start)..];

        let checkpoint = self.stable_checkpoints.0.lock().get(&partition.id).cloned();
        let mut resume_from =
            checkpoint.and_then(|checkpoint| Some((checkpoint.spans_covered(spans, start)?, checkpoint.open)));
        if resume_from.as_ref().is_none_or(|(covered, _)| spans.len() - covered > SNAPSHOT_SEARCH_SEGMENTS) {
            resume_from = self.resume_from_snapshot(partition, lineage, spans, start).await?.or(resume_from);
        }
        let (covered, mut open) = resume_from.unwrap_or_default();

        let rest = &spans[covered..];
        let open_log =
            |position: usize| async move { (&rest[position], self.open(partition, &rest[position].entry.key).await) };
        let mut logs = stream::iter(0..rest.len()).map(open_log).buffered(PARALLEL_OPENS);
        while let Some((span, log)) = logs.next().await {
            apply_span(&mut open, span, log?).await?;
            let checkpoint = Checkpoint { start, end: span.offsets.end, segment: span.entry.key, open: open.clone() };
            self.stable_checkpoints.0.lock().put(partition.id.clone(), checkpoint);
        }
        Ok(open)
    }

    /// Returns true if one of the lineage's last segments has a transaction. If none has, the partition's end is taken
    /// not to split one.
    pub async fn ends_with_transactions(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
    ) -> Result<bool> {
        let last: Vec<SegmentKey> =
            lineage.spans.iter().rev().take(SNAPSHOT_SEARCH_SEGMENTS).map(|span| span.entry.key).collect();
        let logs = futures::future::try_join_all(last.iter().map(|key| self.open(partition, key))).await?;
        Ok(logs.iter().any(|log| log.meta().transactions != Transactions::default()))
    }

    /// Returns the position of the newest span with a usable producer snapshot, and the transactions open at its end.
    async fn resume_from_snapshot(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        spans: &[Span],
        start: Offset,
    ) -> Result<Option<(usize, OpenTransactions)>> {
        for position in (spans.len().saturating_sub(SNAPSHOT_SEARCH_SEGMENTS)..spans.len()).rev() {
            let log = self.open(partition, &spans[position].entry.key).await?;
            let file = log.meta().indexes.producer_snapshot.as_ref().filter(|_| !spans[position].is_truncated());
            let Some(listed) = file.and_then(|file| snapshot::open_transactions(file)) else { continue };
            let mut open = OpenTransactions::new();
            for OpenTransaction { producer_id, first_offset: offset } in listed {
                // This transaction began outside the offsets that are considered. The snapshot does not show whether or
                // where it has a readable record.
                if !(start..spans[position].offsets.end).contains(&offset) {
                    return Ok(None);
                }
                if OutcomeFinder::new(self, partition, lineage).find(producer_id, offset).await?.is_none() {
                    open.insert(producer_id, offset);
                }
            }
            return Ok(Some((position, open)));
        }
        Ok(None)
    }
}

/// Updates the open transactions with one span. Its batches are read only if the segment's summary is not enough.
async fn apply_span(open: &mut OpenTransactions, span: &Span, log: SegmentReader) -> Result<()> {
    let summary = &log.meta().transactions;
    if *summary == Transactions::default() {
        return Ok(());
    }
    let start = span.offsets.start;
    if !span.is_truncated() {
        open.retain(|producer_id, offset| summary.outcome(*producer_id, start.max(*offset)).is_none());
        if summary.unfinished().all(|OpenTransaction { producer_id, first_offset: offset }| {
            offset >= start || open.contains_key(&producer_id)
        }) {
            for OpenTransaction { producer_id, first_offset: offset } in summary.unfinished() {
                open.entry(producer_id).or_insert(offset);
            }
            return Ok(());
        }
    }
    // The summary describes the whole segment, but an election or the log start leaves only a part of it.
    let position = log.meta().position_of_offset(start);
    let mut batches = BatchReader::new(log, position, u64::MAX);
    while let Some(header) = batches.peek().await?.filter(|header| header.base_offset < span.offsets.end) {
        if !header.is_transactional() || header.last_offset < start {
            batches.skip(header)?;
        } else if !header.is_control() {
            open.entry(header.producer_id).or_insert(header.base_offset.max(start));
            batches.skip(header)?;
        } else if records::marker(&header, &batches.take(header).await?.bytes)?.is_some() {
            // A transaction that began in attached history ends under the restored producer id.
            open.retain(|id, _| *id != header.producer_id && restored_producer(*id) != header.producer_id);
        }
    }
    Ok(())
}
