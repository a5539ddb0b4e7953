//! Builds the index files that a broker gets for an attached segment.
//!
//! The offset and time indexes are the original ones. The others would show the broker leader epochs and producers of
//! the earlier cluster.

use std::sync::Arc;

use coldlog_common::error::{Result, bail};
use coldlog_format::{
    kafka::{LeaderEpoch, checkpoint, epochs::Epochs, indexes, snapshot},
    segment::{IndexFiles, SegmentKey, TransactionOutcome},
};

use super::{Reader, outcomes::OutcomeFinder};
use crate::index::Partition;

impl Reader {
    /// Returns the index files that a broker needs for a segment.
    pub async fn index_files(self: &Arc<Self>, partition: &Arc<Partition>, key: &SegmentKey) -> Result<IndexFiles> {
        let log = self.open(partition, key).await?;
        let files = log.meta().indexes.clone();
        let Some(attached) = partition.attached_history().filter(|_| key.is_attached()) else { return Ok(files) };
        let attachment = &attached.attachment;
        let transactions = &log.meta().transactions;
        let mut aborted: Vec<_> = transactions.aborted_ranges(key.start).collect();
        if transactions.unfinished().next().is_some() {
            let lineage = self.lineage(partition, partition.view().await?, &Epochs::default()).await?;
            let lineage = lineage.until(attachment.offsets.end);
            if lineage.complete_until(key.end) < attachment.offsets.end {
                bail!(DataLoss, "attached segments of {} after offset {} are missing", partition.id, key.end);
            }
            let mut outcomes = OutcomeFinder::new(self, partition, &lineage);
            for open in transactions.unfinished() {
                let is_aborted = match outcomes.find(open.producer_id, key.end).await? {
                    Some(outcome) => outcome == TransactionOutcome::Aborted,
                    None => attachment.aborted_producers.contains(&open.producer_id),
                };
                aborted.extend(is_aborted.then_some((open.producer_id, open.first_offset..key.end)));
            }
        }
        let epochs = Epochs::single(LeaderEpoch::ZERO, attachment.offsets.start);
        Ok(IndexFiles {
            transaction: Some(indexes::complete_transaction_index(aborted).into()),
            producer_snapshot: Some(snapshot::empty().into()),
            leader_epochs: Some(checkpoint::encode_leader_epochs(&epochs).into()),
            ..files
        })
    }
}
