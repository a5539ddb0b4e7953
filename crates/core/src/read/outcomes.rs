//! How a transaction ended, which a later segment may be the one to say.

use std::sync::Arc;

use coldlog_common::error::Result;
use coldlog_format::segment::{Outcome, Scanner, Transactions};

use super::{Log, Reader, batches::Batches};
use crate::index::{Lineage, Partition, Span};

/// Answers for batches of one span, keeping what it had to open.
pub(super) struct Outcomes<'a> {
    reader: &'a Arc<Reader>,
    partition: &'a Arc<Partition>,
    lineage: &'a Lineage,
    first: Option<Markers>,
}

enum Markers {
    Whole(Log),
    Before(Arc<Transactions>),
}

impl Markers {
    fn outcome(&self, producer_id: i64, offset: i64) -> Option<Outcome> {
        match self {
            Self::Whole(log) => log.meta().transactions.outcome(producer_id, offset),
            Self::Before(transactions) => transactions.outcome(producer_id, offset),
        }
    }
}

impl<'a> Outcomes<'a> {
    pub fn new(reader: &'a Arc<Reader>, partition: &'a Arc<Partition>, lineage: &'a Lineage) -> Self {
        Self { reader, partition, lineage, first: None }
    }

    /// None if the marker lies beyond a gap or the end of the archive.
    pub async fn of(&mut self, producer_id: i64, offset: i64) -> Result<Option<Outcome>> {
        let lineage = self.lineage;
        let mut spans = lineage.run_from(offset);
        let Some(first) = spans.next() else { return Ok(None) };
        if self.first.is_none() {
            self.first = Some(self.markers(first).await?);
        }
        let mut outcome = self.first.as_ref().and_then(|markers| markers.outcome(producer_id, offset));
        while outcome.is_none()
            && let Some(span) = spans.next()
        {
            outcome = self.markers(span).await?.outcome(producer_id, span.offsets.start);
        }
        Ok(outcome)
    }

    async fn markers(&self, span: &Span) -> Result<Markers> {
        let log = self.reader.open(self.partition, &span.entry.key).await?;
        if !span.is_cut_short() {
            return Ok(Markers::Whole(log));
        }
        // Markers that an election replaced decide nothing, and the summary does not say where each commit lies.
        let mut known = log.segment.transactions_before.lock().await;
        if let Some((_, transactions)) = known.as_ref().filter(|(end, _)| *end == span.offsets.end) {
            return Ok(Markers::Before(transactions.clone()));
        }
        let mut scanner = Scanner::new(span.entry.key.offsets());
        let mut batches = Batches::new(log.clone(), 0, u64::MAX);
        while let Some(batch) = batches.next().await?.filter(|batch| batch.header.last_offset < span.offsets.end) {
            if batch.header.is_control() {
                scanner.feed(&batch.bytes)?;
            }
        }
        let transactions = Arc::new(scanner.finish()?.transactions);
        *known = Some((span.offsets.end, transactions.clone()));
        Ok(Markers::Before(transactions))
    }
}
