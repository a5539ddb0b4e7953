//! Every batch of a range of offsets, in order and over gaps.

use std::{ops::Range, sync::Arc};

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::epochs::Epochs;

use super::{Batch, FetchQuery, FetchedBatch, Reader};
use crate::index::{Lineage, Partition};

const FETCH_BYTES: usize = 4 << 20;

pub struct Selection {
    pub partition: Arc<Partition>,
    pub lineage: Arc<Lineage>,
    pub offsets: Range<i64>,
}

impl Selection {
    pub fn gaps(&self) -> impl Iterator<Item = Range<i64>> {
        self.lineage.gaps().filter(|gap| gap.start < self.offsets.end && gap.end > self.offsets.start)
    }
}

pub struct Walk<'a> {
    reader: &'a Arc<Reader>,
    selection: &'a Selection,
    committed: bool,
    gaps: Vec<Range<i64>>,
    offset: i64,
    /// Where it stopped, at a transaction whose outcome is not archived.
    pub undecided_at: Option<i64>,
}

/// BatchReader of one segment. The first and the last may reach beyond the selection.
pub struct Stretch {
    pub offsets: Range<i64>,
    /// Each with whether its transaction was aborted.
    pub batches: Vec<FetchedBatch>,
}

impl<'a> Walk<'a> {
    pub fn new(reader: &'a Arc<Reader>, selection: &'a Selection, committed: bool) -> Self {
        let gaps = selection.gaps().collect();
        let offset = selection.offsets.start;
        Self { reader, selection, committed, gaps, offset, undecided_at: None }
    }

    pub async fn next(&mut self) -> Result<Option<Stretch>> {
        let Selection { partition, offsets: Range { end, .. }, .. } = self.selection;
        let offset = self.gaps.iter().find(|gap| gap.contains(&self.offset)).map_or(self.offset, |gap| gap.end);
        if offset >= *end || self.undecided_at.is_some() {
            return Ok(None);
        }
        let committed = self.committed;
        let history = &Epochs::default();
        let query = FetchQuery { offset, max_bytes: FETCH_BYTES, committed, history };
        let mut fetched = self.reader.fetch(partition, &query).await?;
        let mut next = offset;
        let now = self.reader.lineage(partition, partition.known(), history).await?;
        let before = &self.selection.lineage;
        if (now.version, now.cleaned_log.hides_older_copies) != (before.version, before.cleaned_log.hides_older_copies)
        {
            bail!(
                Unavailable,
                "{} changed to another log version during the read; run the command again",
                partition.id
            );
        }
        if fetched.next_offset == offset && !fetched.undecided {
            bail!(NotFound, "offset {offset} of {} was deleted or replaced during the read", partition.id);
        }
        fetched.batches.retain(|FetchedBatch { batch: Batch { header, .. }, .. }| {
            // A compressed message of magic 0 or 1 shows only its last offset.
            let first = if header.magic < 2 { next } else { header.base_offset };
            next = header.last_offset + 1;
            first < *end
        });
        self.offset = fetched.next_offset;
        self.undecided_at = (fetched.undecided && self.offset < *end).then_some(self.offset);
        Ok(Some(Stretch { offsets: offset..self.offset.min(*end), batches: fetched.batches }))
    }
}
