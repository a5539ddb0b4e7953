//! Whole batches from an offset on, with what became of their transactions.

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::{kafka::epochs::Epochs, segment::Outcome};

use super::{
    Batch, MAX_RESTARTS, Reader, batches::BatchReader, miss::ReadMiss, outcomes::OutcomeFinder, too_many_restarts,
};
use crate::index::{Lineage, Partition, Span};

/// How long a trim or an election through another process can go unseen.
pub const VIEW_AGE: Duration = Duration::from_secs(5);

pub struct FetchQuery<'a> {
    pub offset: i64,
    /// The first batch comes even if it is larger.
    pub max_bytes: usize,
    /// Whether to stop before a transaction with no known outcome.
    pub committed: bool,
    pub history: &'a Epochs,
}

#[derive(Default)]
pub struct Fetched {
    /// Each with whether its transaction was aborted.
    pub batches: Vec<FetchedBatch>,
    pub next_offset: i64,
    /// The producer id, and the first offset in `batches`, of each aborted transaction.
    pub aborted: Vec<AbortedTransaction>,
    /// The batch at `next_offset` has no known outcome.
    pub undecided: bool,
    /// That outcome lies in or beyond a gap, so waiting for new segments would never tell it.
    pub awaits_gap: bool,
    pub archived: Range<i64>,
    /// Whether any segment that was read is stored encrypted.
    pub is_encrypted: bool,
}

pub struct FetchedBatch {
    pub batch: Batch,
    pub is_aborted: bool,
}

#[derive(Clone, Copy)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: i64,
}

impl Reader {
    pub async fn fetch(self: &Arc<Self>, partition: &Arc<Partition>, query: &FetchQuery<'_>) -> Result<Fetched> {
        let requested_at = tokio::time::Instant::now();
        let mut view = partition.view_within(VIEW_AGE).await?;
        let mut has_retried = false;
        for _ in 0..=MAX_RESTARTS {
            let lineage = self.lineage(partition, view, query.history).await?;
            let fetched = self.fetch_from_lineage(partition, &lineage, query).await;
            view = match &fetched {
                // The segment was deleted under the read, and the view knows by now.
                Err(error) if ReadMiss::SegmentGone.caused(error) => partition.known(),
                _ if has_retried => return fetched,
                Err(error) if ReadMiss::InGap.caused(error) || error.kind == Kind::OutOfRange => {
                    partition.confirmed_since(requested_at).await?
                }
                // The outcome may lie in a gap that has been filled since.
                Ok(fetched) if fetched.awaits_gap => partition.confirmed_since(requested_at).await?,
                Ok(fetched) if fetched.next_offset == query.offset => {
                    partition.view_within(requested_at.elapsed()).await?
                }
                _ => return fetched,
            };
            has_retried = true;
        }
        Err(too_many_restarts(partition))
    }

    /// Where the batch at `offset` ends, whatever became of its transaction.
    pub async fn batch_end(self: &Arc<Self>, partition: &Arc<Partition>, offset: i64) -> Result<i64> {
        let query = FetchQuery { offset, max_bytes: 1, committed: false, history: &Epochs::default() };
        Ok(self.fetch(partition, &query).await?.next_offset)
    }

    async fn fetch_from_lineage(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        query: &FetchQuery<'_>,
    ) -> Result<Fetched> {
        let id = &partition.id;
        let offset = query.offset;
        let Some(archived) = lineage.offsets() else { bail!(OutOfRange, "nothing of {id} is archived") };
        if offset < archived.start || offset > archived.end {
            bail!(OutOfRange, "offset {offset} of {id} is outside the archive, which has {archived:?}");
        }
        let mut spans = lineage.run_from(offset).peekable();
        if spans.peek().is_none()
            && let Some(gap) = lineage.gaps().find(|gap| gap.contains(&offset))
        {
            let message =
                format!("offset {offset} of {id} is in a gap: {} to {} are not archived", gap.start, gap.end - 1);
            return Err(Error::new(Kind::NotFound, message).with_source(ReadMiss::InGap));
        }
        let mut fetched = Fetched { next_offset: offset, archived, ..Fetched::default() };
        // More than one only where compaction emptied the rest of a segment.
        while fetched.batches.is_empty()
            && !fetched.undecided
            && let Some(span) = spans.next()
        {
            self.fetch_span(partition, lineage, span, query, &mut fetched).await?;
        }
        fetched.awaits_gap = fetched.undecided && lineage.complete_until(offset) < fetched.archived.end;
        Ok(fetched)
    }

    async fn fetch_span(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        span: &Span,
        query: &FetchQuery<'_>,
        fetched: &mut Fetched,
    ) -> Result<()> {
        let from = fetched.next_offset;
        let log = self.open(partition, &span.entry.key).await?;
        fetched.is_encrypted |= log.meta().is_encrypted();
        let position = log.meta().position_of_offset(from);
        let mut batches = BatchReader::new(log, position, query.max_bytes as u64);
        let mut outcomes = OutcomeFinder::new(self, partition, lineage);
        // Each producer's transaction so far, until its marker goes by.
        let mut open_transactions: HashMap<i64, Option<Outcome>> = HashMap::new();
        let mut bytes = 0;
        while let Some(batch) = batches.next().await?.filter(|batch| batch.header.base_offset < span.offsets.end) {
            let header = batch.header;
            if header.last_offset < from {
                continue;
            }
            bytes += header.size;
            if bytes > query.max_bytes && !fetched.batches.is_empty() {
                return Ok(());
            }
            let mut is_aborted = false;
            if header.is_control() {
                open_transactions.remove(&header.producer_id);
            } else if header.is_transactional() {
                let cached = open_transactions.get(&header.producer_id).copied();
                let outcome = match cached {
                    Some(outcome) => outcome,
                    None => outcomes.find(header.producer_id, header.base_offset.max(from)).await?,
                };
                if outcome.is_none() && query.committed {
                    fetched.undecided = true;
                    return Ok(());
                }
                open_transactions.insert(header.producer_id, outcome);
                is_aborted = matches!(outcome, Some(Outcome::Aborted));
                if is_aborted && cached.is_none() {
                    fetched
                        .aborted
                        .push(AbortedTransaction { producer_id: header.producer_id, first_offset: header.base_offset });
                }
            }
            fetched.next_offset = (header.last_offset + 1).min(span.offsets.end);
            fetched.batches.push(FetchedBatch { batch, is_aborted });
            if bytes >= query.max_bytes {
                return Ok(());
            }
        }
        fetched.next_offset = span.offsets.end;
        Ok(())
    }
}
