//! Finds out whether a transaction was committed or aborted. Its marker may be in a later segment.

use std::{ops::Range, sync::Arc};

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::Offset,
    segment::{LogScanner, TransactionOutcome, Transactions},
};
use futures::{StreamExt, stream::FuturesOrdered};

use super::{Reader, SegmentReader, batches::BatchReader};
use crate::{
    cache::TransactionsBefore,
    index::{Lineage, Partition, Span},
};

/// The most segments whose `.meta` a search requests at once. A search starts with one, and doubles the number.
const MAX_PARALLEL_OPENS: usize = 32;

/// Finds the outcomes of transactions that have batches in one span.
pub(super) struct OutcomeFinder<'a> {
    reader: &'a Arc<Reader>,
    partition: &'a Arc<Partition>,
    lineage: &'a Lineage,
    /// The markers of that span, which are loaded on first use.
    first_markers: Option<Markers>,
}

/// The transaction markers that are valid in one span.
enum Markers {
    /// The span reaches the end of its segment, so the summary in the segment's `.meta` applies.
    WholeSegment(SegmentReader),
    /// An election replaced the end of the segment, so the markers before that point were read from its batches.
    BeforeDivergence(Arc<Transactions>),
}

impl<'a> OutcomeFinder<'a> {
    pub fn new(reader: &'a Arc<Reader>, partition: &'a Arc<Partition>, lineage: &'a Lineage) -> Self {
        Self { reader, partition, lineage, first_markers: None }
    }

    /// Returns the outcome of the producer's transaction at `offset`, or `None` if a gap or the archive's end comes
    /// first.
    pub async fn find(&mut self, producer_id: i64, offset: Offset) -> Result<Option<TransactionOutcome>> {
        let positions = self.lineage.contiguous_positions(offset);
        let Some(first) = self.lineage.spans[positions.clone()].first() else { return Ok(None) };
        if self.first_markers.is_none() {
            let log = self.reader.open(self.partition, &first.entry.key).await?;
            self.first_markers = Some(Markers::of(first, log).await?);
        }
        match self.first_markers.as_ref().and_then(|markers| markers.outcome(producer_id, offset)) {
            Some(outcome) => Ok(Some(outcome)),
            None => self.search(producer_id, positions.start + 1..positions.end).await,
        }
    }

    /// Returns the outcome of the producer's first marker in the spans at these positions.
    ///
    /// Each span without a marker is recorded at once, so a search that is cancelled is not repeated either.
    async fn search(&self, producer_id: i64, positions: Range<usize>) -> Result<Option<TransactionOutcome>> {
        let Lineage { spans, markerless, .. } = self.lineage;
        let mut next = positions.start;
        let mut parallel_opens = 1;
        loop {
            next = markerless.next_candidate(producer_id, next);
            if next >= positions.end {
                return Ok(None);
            }
            let group = &spans[next..positions.end.min(next + parallel_opens)];
            let mut logs: FuturesOrdered<_> =
                group.iter().map(|span| self.reader.open(self.partition, &span.entry.key)).collect();
            // A segment beyond the marker can neither fail nor delay the search.
            while let Some(log) = logs.next().await {
                let span = &spans[next];
                if let Some(outcome) = Markers::of(span, log?).await?.outcome(producer_id, span.offsets.start) {
                    return Ok(Some(outcome));
                }
                next += 1;
                markerless.insert(producer_id, positions.start..next);
            }
            parallel_opens = MAX_PARALLEL_OPENS.min(2 * parallel_opens);
        }
    }
}

impl Markers {
    /// Returns the markers of a span, given the reader of its segment.
    async fn of(span: &Span, log: SegmentReader) -> Result<Self> {
        if !span.is_truncated() {
            return Ok(Self::WholeSegment(log));
        }
        // Markers that an election replaced must be ignored. The summary in the `.meta` cannot show which those are,
        // because it lacks the offset of each commit marker, so the batches are scanned.
        let mut cached = log.segment.transactions_before.lock().await;
        if let Some(TransactionsBefore { transactions, .. }) =
            cached.as_ref().filter(|cached| cached.end == span.offsets.end)
        {
            return Ok(Self::BeforeDivergence(transactions.clone()));
        }
        let mut scanner = LogScanner::new(span.entry.key.offsets());
        let mut batches = BatchReader::new(log.clone(), 0, u64::MAX);
        while let Some(header) = batches.peek().await?.filter(|header| header.last_offset < span.offsets.end) {
            if header.is_control() {
                scanner.feed(&batches.take(header).await?.bytes)?;
            } else {
                batches.skip(header)?;
            }
        }
        let transactions = Arc::new(scanner.finish()?.transactions);
        *cached = Some(TransactionsBefore { end: span.offsets.end, transactions: transactions.clone() });
        Ok(Self::BeforeDivergence(transactions))
    }

    fn outcome(&self, producer_id: i64, offset: Offset) -> Option<TransactionOutcome> {
        match self {
            Self::WholeSegment(log) => log.meta().transactions.outcome(producer_id, offset),
            Self::BeforeDivergence(transactions) => transactions.outcome(producer_id, offset),
        }
    }
}

impl Reader {
    /// Returns the outcome of the producer's first marker at or after `offset`, if the lineage has one before a gap.
    pub async fn outcome(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        producer_id: i64,
        offset: Offset,
    ) -> Result<Option<TransactionOutcome>> {
        OutcomeFinder::new(self, partition, lineage).find(producer_id, offset).await
    }
}
