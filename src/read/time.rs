//! The first readable record at or after a time.

use std::{ops::Range, sync::Arc};

use super::{Batch, RESTARTS, Reader, batches::Batches, kept_changing};
use crate::{
    ambient::blocking,
    error::{Kind, Result},
    index::{Lineage, Partition},
    kafka::{epochs::Epochs, records},
};

pub struct TimedOffset {
    pub offset: i64,
    pub timestamp: i64,
    /// A gap just before the record, where an earlier one may have been the answer.
    pub after_gap: Option<Range<i64>>,
}

impl Reader {
    pub async fn offset_for_time(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        history: &Epochs,
        timestamp: i64,
    ) -> Result<Option<TimedOffset>> {
        for _ in 0..RESTARTS {
            let from = partition.view().await?.live().next().map_or(0, |first| first.key.start);
            let lineage = self.current_lineage(partition, history, from).await?;
            match self.search(partition, &lineage, timestamp).await {
                Err(error) if error.kind == Kind::NotFound => {}
                found => return found,
            }
        }
        Err(kept_changing(partition))
    }

    async fn search(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        lineage: &Lineage,
        timestamp: i64,
    ) -> Result<Option<TimedOffset>> {
        for span in lineage.spans.iter().filter(|span| span.entry.max_timestamp >= timestamp) {
            let log = self.open(partition, &span.entry.key).await?;
            let position =
                log.meta().position_of_time(timestamp).max(log.meta().position_of_offset(span.offsets.start));
            let mut batches = Batches::new(log, position, 0);
            while let Some(Batch { header, bytes }) = batches.next().await? {
                if header.max_timestamp < timestamp || header.last_offset < span.offsets.start {
                    continue;
                }
                let offsets = span.offsets.clone();
                let first = blocking(move || {
                    let mut first = None;
                    records::for_each(&header, &bytes, |record| {
                        if record.timestamp >= timestamp && offsets.contains(&record.offset) {
                            first.get_or_insert((record.offset, record.timestamp));
                        }
                        Ok(())
                    })?;
                    Ok(first)
                });
                match first.await? {
                    None if header.last_offset >= span.offsets.end => break,
                    None => {}
                    Some((offset, timestamp)) => {
                        let after_gap = lineage.gaps().find(|gap| gap.end == offset);
                        return Ok(Some(TimedOffset { offset, timestamp, after_gap }));
                    }
                }
            }
        }
        Ok(None)
    }
}
