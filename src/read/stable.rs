//! The last stable offset: where a committed read of the archive's end has to stop.

use std::sync::Arc;

use super::{Reader, outcomes::Outcomes};
use crate::{
    error::Result,
    index::{Lineage, Partition},
    kafka::snapshot,
};

/// Among segments with no producer snapshot. A fetch stops at an older open transaction all the same.
const SEGMENTS_SEARCHED: usize = 16;

impl Reader {
    /// The first offset after the last gap whose transaction has no archived outcome, or else the end.
    pub async fn stable_end(self: &Arc<Self>, partition: &Arc<Partition>, lineage: &Lineage) -> Result<i64> {
        let Some(archived) = lineage.offsets() else { return Ok(0) };
        let start = lineage.gaps().last().map_or(archived.start, |gap| gap.end);
        let mut suspects = Vec::new();
        for span in lineage.spans.iter().rev().take_while(|span| span.offsets.end > start).take(SEGMENTS_SEARCHED) {
            let log = self.open(partition, &span.entry.key).await?;
            suspects.extend(log.meta().transactions.unfinished());
            let file = log.meta().indexes.producer_snapshot.as_ref().filter(|_| !span.is_cut_short());
            if let Some(open) = file.and_then(|file| snapshot::open_transactions(file)) {
                suspects.extend(open);
                break;
            }
        }
        suspects.sort_by_key(|(_, offset)| *offset);
        for (producer_id, offset) in suspects {
            let offset = offset.clamp(start, archived.end);
            if Outcomes::new(self, partition, lineage).of(producer_id, offset).await?.is_none() {
                return Ok(offset);
            }
        }
        Ok(archived.end)
    }
}
