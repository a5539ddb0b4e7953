//! Fetches whole batches from an offset, together with the outcomes of their transactions.

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::{
    kafka::{Offset, epochs::Epochs},
    segment::TransactionOutcome,
};

use super::{
    Batch, MAX_RESTARTS, Reader, batches::BatchReader, miss::ReadMiss, outcomes::OutcomeFinder, too_many_restarts,
};
use crate::index::{Lineage, Partition, Span};

/// The longest time for which a fetch can miss a trim or an election that another process recorded.
pub const MAX_VIEW_AGE: Duration = Duration::from_secs(5);

/// The parameters of a fetch.
pub struct FetchQuery<'a> {
    /// The offset to read from. The first batch may begin before it.
    pub offset: Offset,
    /// The size limit for all batches together. The first batch is returned even if it is larger.
    pub max_bytes: usize,
    /// True to stop before a transaction whose outcome is unknown.
    pub committed: bool,
    /// The caller's leader epoch history. If it is empty, the archive's newest history is used.
    pub history: &'a Epochs,
}

/// The result of a fetch.
#[derive(Default)]
pub struct FetchResult {
    /// Consecutive batches from one segment, including control batches and aborted batches.
    pub batches: Vec<FetchedBatch>,
    /// The offset at which the next fetch continues.
    pub next_offset: Offset,
    /// The aborted transactions that have records in `batches`.
    pub aborted: Vec<AbortedTransaction>,
    /// True if the fetch stopped because the transaction at `next_offset` has no known outcome.
    pub undecided: bool,
    /// True if the fetch is `undecided` and the transaction's marker lies in or beyond a gap, so that waiting for new
    /// segments would never reveal the outcome.
    pub is_outcome_behind_gap: bool,
    /// The range of offsets that the archive has for the partition.
    pub archived: Range<Offset>,
    /// True if any segment that was read is stored encrypted.
    pub is_encrypted: bool,
    /// The size of the batch at `next_offset`, if [`Reader::fetch_within`] returned nothing because of it.
    pub oversized_batch: Option<usize>,
}

/// A batch and the outcome of its transaction.
pub struct FetchedBatch {
    /// The batch.
    pub batch: Batch,
    /// True if the batch belongs to a transaction that is known to be aborted.
    pub is_aborted: bool,
    /// True if the batch belongs to a transaction whose outcome is not archived. A committed read has no such batch.
    pub is_undecided: bool,
}

/// An aborted transaction, in the form that a Kafka fetch response reports it.
#[derive(Clone, Copy)]
pub struct AbortedTransaction {
    /// The id of the transaction's producer.
    pub producer_id: i64,
    /// The base offset of the transaction's first batch in this fetch.
    pub first_offset: Offset,
}

impl Reader {
    /// Returns batches from `query.offset` on.
    ///
    /// Fails with `OutOfRange` for an offset outside the archive, and with `NotFound` for an offset in a gap. The first
    /// attempt uses a cached view. If it finds nothing, the partition is listed and the fetch is repeated.
    pub async fn fetch(self: &Arc<Self>, partition: &Arc<Partition>, query: &FetchQuery<'_>) -> Result<FetchResult> {
        self.fetch_within(partition, query, usize::MAX).await
    }

    /// Fetches like [`fetch`](Self::fetch), but stops before any batch of more than `max_batch_bytes` without loading it.
    /// If that batch is the first, the result has its size, so that the caller can reserve memory for it.
    pub async fn fetch_within(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        query: &FetchQuery<'_>,
        max_batch_bytes: usize,
    ) -> Result<FetchResult> {
        let requested_at = tokio::time::Instant::now();
        let mut view = partition.view_within(MAX_VIEW_AGE).await?;
        let mut has_retried = false;
        for _ in 0..=MAX_RESTARTS {
            let lineage = self.lineage(partition, view, query.history).await?;
            let fetched = self.fetch_from_lineage(partition, &lineage, query, max_batch_bytes).await;
            view = match &fetched {
                // The failed read has already listed the partition, so the cached view shows the deletion.
                Err(error) if ReadMiss::SegmentGone.caused(error) => partition.cached_view(),
                _ if has_retried => return fetched,
                Err(error) if ReadMiss::InGap.caused(error) || error.kind == Kind::OutOfRange => {
                    partition.confirmed_since(requested_at).await?
                }
                // The gap that hides the outcome may have been filled since the last listing.
                Ok(fetched) if fetched.is_outcome_behind_gap => partition.confirmed_since(requested_at).await?,
                Ok(fetched) if fetched.next_offset == query.offset && fetched.oversized_batch.is_none() => {
                    partition.view_within(requested_at.elapsed()).await?
                }
                _ => return fetched,
            };
            has_retried = true;
        }
        Err(too_many_restarts(partition))
    }

    /// Returns the offset after the batch that contains `offset`, regardless of the outcome of its transaction. Only
    /// batch headers are read.
    pub async fn batch_end(self: &Arc<Self>, partition: &Arc<Partition>, offset: Offset) -> Result<Offset> {
        Ok(self.batch_around(partition, offset).await?.end)
    }

    /// Returns the offset after the last batch that ends before `offset`.
    pub async fn batch_start(self: &Arc<Self>, partition: &Arc<Partition>, offset: Offset) -> Result<Offset> {
        Ok(self.batch_around(partition, offset).await?.start.min(offset))
    }

    async fn batch_around(self: &Arc<Self>, partition: &Arc<Partition>, offset: Offset) -> Result<Range<Offset>> {
        let lineage = self.lineage(partition, partition.view().await?, &Epochs::default()).await?;
        for span in lineage.contiguous_from(offset) {
            let log = self.open(partition, &span.entry.key).await?;
            let position = log.meta().position_of_offset(offset);
            let mut batches = BatchReader::new(log, position, 0);
            while let Some(header) = batches.peek().await?.filter(|header| header.base_offset < span.offsets.end) {
                if header.last_offset >= offset.max(span.offsets.start) {
                    return Ok(header.base_offset..(header.last_offset + 1).min(span.offsets.end));
                }
                batches.skip(header)?;
            }
        }
        bail!(Unavailable, "the batch at offset {offset} of {} was deleted during the read; try again", partition.id)
    }

    async fn fetch_from_lineage(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        query: &FetchQuery<'_>,
        max_batch_bytes: usize,
    ) -> Result<FetchResult> {
        let id = &partition.id;
        let offset = query.offset;
        let Some(archived) = lineage.offsets() else { bail!(OutOfRange, "the archive has no records of {id}") };
        if offset < archived.start || offset > archived.end {
            bail!(OutOfRange, "offset {offset} of {id} is outside the archived offsets {archived:?}");
        }
        let mut spans = lineage.contiguous_from(offset).peekable();
        if spans.peek().is_none()
            && let Some(gap) = lineage.gaps().find(|gap| gap.contains(&offset))
        {
            let message =
                format!("offset {offset} of {id} is in a gap: {} to {} are not archived", gap.start, gap.end - 1);
            return Err(Error::new(Kind::NotFound, message).with_source(ReadMiss::InGap));
        }
        let mut fetched = FetchResult { next_offset: offset, archived, ..FetchResult::default() };
        // The loop reaches a second span only if compaction emptied the rest of the first.
        while fetched.batches.is_empty()
            && !fetched.undecided
            && fetched.oversized_batch.is_none()
            && let Some(span) = spans.next()
        {
            self.fetch_span(partition, lineage, span, query, max_batch_bytes, &mut fetched).await?;
        }
        fetched.is_outcome_behind_gap = fetched.undecided && lineage.complete_until(offset) < fetched.archived.end;
        Ok(fetched)
    }

    /// Adds batches from one span to `fetched`, until the size limit, an undecided transaction or the span's end.
    async fn fetch_span(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        span: &Span,
        query: &FetchQuery<'_>,
        max_batch_bytes: usize,
        fetched: &mut FetchResult,
    ) -> Result<()> {
        let from = fetched.next_offset;
        self.cache.prepare_seek(partition, &span.entry, from, query.max_bytes as u64);
        let log = self.open(partition, &span.entry.key).await?;
        fetched.is_encrypted |= log.meta().is_encrypted();
        let position = log.meta().position_of_offset(from);
        let mut batches = BatchReader::new(log, position, query.max_bytes as u64);
        let mut outcomes = OutcomeFinder::new(self, partition, lineage);
        // This caches the outcome of each producer's current transaction until its marker is read.
        let mut open_transactions: HashMap<i64, Option<TransactionOutcome>> = HashMap::new();
        let mut bytes = 0;
        while let Some(header) = batches.peek().await?.filter(|header| header.base_offset < span.offsets.end) {
            if header.last_offset < from {
                batches.skip(header)?;
                continue;
            }
            bytes += header.size;
            if (bytes > query.max_bytes || header.size > max_batch_bytes) && !fetched.batches.is_empty() {
                return Ok(());
            }
            let mut is_aborted = false;
            let mut is_undecided = false;
            if header.is_control() {
                open_transactions.remove(&header.producer_id);
            } else if header.is_transactional() {
                let cached = open_transactions.get(&header.producer_id).copied();
                let outcome = match cached {
                    Some(outcome) => outcome,
                    None => outcomes.find(header.producer_id, header.base_offset.max(from)).await?,
                };
                is_undecided = outcome.is_none();
                if is_undecided && query.committed {
                    fetched.undecided = true;
                    return Ok(());
                }
                open_transactions.insert(header.producer_id, outcome);
                is_aborted = matches!(outcome, Some(TransactionOutcome::Aborted));
                if is_aborted && cached.is_none() {
                    fetched
                        .aborted
                        .push(AbortedTransaction { producer_id: header.producer_id, first_offset: header.base_offset });
                }
            }
            if header.size > max_batch_bytes {
                fetched.oversized_batch = Some(header.size);
                fetched.aborted.clear();
                return Ok(());
            }
            fetched.next_offset = (header.last_offset + 1).min(span.offsets.end);
            fetched.batches.push(FetchedBatch { batch: batches.take(header).await?, is_aborted, is_undecided });
            if bytes >= query.max_bytes {
                return Ok(());
            }
        }
        fetched.next_offset = span.offsets.end;
        Ok(())
    }
}
