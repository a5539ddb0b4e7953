//! Finds out whether a transaction was committed or aborted. Its marker may be in a later segment.

use std::sync::Arc;

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::Offset,
    segment::{LogScanner, TransactionOutcome, Transactions},
};

use super::{Reader, SegmentReader, batches::BatchReader};
use crate::{
    cache::TransactionsBefore,
    index::{Lineage, Partition, Span},
};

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

impl Markers {
    fn outcome(&self, producer_id: i64, offset: Offset) -> Option<TransactionOutcome> {
        match self {
            Self::WholeSegment(log) => log.meta().transactions.outcome(producer_id, offset),
            Self::BeforeDivergence(transactions) => transactions.outcome(producer_id, offset),
        }
    }
}

impl<'a> OutcomeFinder<'a> {
    pub fn new(reader: &'a Arc<Reader>, partition: &'a Arc<Partition>, lineage: &'a Lineage) -> Self {
        Self { reader, partition, lineage, first_markers: None }
    }

    /// Returns the outcome of the producer's transaction at `offset`, or `None` if a gap or the archive's end comes
    /// first.
    pub async fn find(&mut self, producer_id: i64, offset: Offset) -> Result<Option<TransactionOutcome>> {
        let lineage = self.lineage;
        let mut spans = lineage.contiguous_from(offset);
        let Some(first) = spans.next() else { return Ok(None) };
        if self.first_markers.is_none() {
            self.first_markers = Some(self.markers(first).await?);
        }
        let mut outcome = self.first_markers.as_ref().and_then(|markers| markers.outcome(producer_id, offset));
        while outcome.is_none()
            && let Some(span) = spans.next()
        {
            outcome = self.markers(span).await?.outcome(producer_id, span.offsets.start);
        }
        Ok(outcome)
    }

    async fn markers(&self, span: &Span) -> Result<Markers> {
        let log = self.reader.open(self.partition, &span.entry.key).await?;
        if !span.is_truncated() {
            return Ok(Markers::WholeSegment(log));
        }
        // Markers that an election replaced must be ignored. The summary in the `.meta` cannot show which those are,
        // because it lacks the offset of each commit marker, so the batches are scanned.
        let mut cached = log.segment.transactions_before.lock().await;
        if let Some(TransactionsBefore { transactions, .. }) =
            cached.as_ref().filter(|cached| cached.end == span.offsets.end)
        {
            return Ok(Markers::BeforeDivergence(transactions.clone()));
        }
        let mut scanner = LogScanner::new(span.entry.key.offsets());
        let mut batches = BatchReader::new(log.clone(), 0, u64::MAX);
        while let Some(batch) = batches.next().await?.filter(|batch| batch.header.last_offset < span.offsets.end) {
            if batch.header.is_control() {
                scanner.feed(&batch.bytes)?;
            }
        }
        let transactions = Arc::new(scanner.finish()?.transactions);
        *cached = Some(TransactionsBefore { end: span.offsets.end, transactions: transactions.clone() });
        Ok(Markers::BeforeDivergence(transactions))
    }
}
