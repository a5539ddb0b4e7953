//! Reads every batch in a range of offsets in order, skipping gaps.

use std::{ops::Range, sync::Arc};

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::{Offset, epochs::Epochs};

use super::{Batch, FetchQuery, FetchedBatch, Reader};
use crate::index::{Lineage, Partition};

const FETCH_BYTES: usize = 4 << 20;

/// A range of offsets in one partition.
pub struct Selection {
    /// The partition to read.
    pub partition: Arc<Partition>,
    /// The partition's lineage at the time when the range was chosen.
    pub lineage: Arc<Lineage>,
    /// The offsets to read.
    pub offsets: Range<Offset>,
}

impl Selection {
    /// Returns the gaps that overlap the range.
    pub fn gaps(&self) -> impl Iterator<Item = Range<Offset>> {
        self.lineage.gaps().filter(|gap| gap.start < self.offsets.end && gap.end > self.offsets.start)
    }
}

/// Reads a [`Selection`] from start to end.
pub struct Cursor<'a> {
    reader: &'a Arc<Reader>,
    selection: &'a Selection,
    committed: bool,
    gaps: Vec<Range<Offset>>,
    offset: Offset,
    /// The offset at which the cursor stopped because the outcome of the transaction there is not archived.
    pub undecided_at: Option<Offset>,
}

/// Consecutive batches from one segment.
pub struct BatchRange {
    /// The offsets of the selection that the batches cover.
    pub offsets: Range<Offset>,
    /// The batches. The first and the last may contain records outside the selection.
    pub batches: Vec<FetchedBatch>,
}

impl<'a> Cursor<'a> {
    /// Creates a cursor at the start of the selection. If `committed` is true, the cursor stops at the first
    /// transaction whose outcome is not archived.
    pub fn new(reader: &'a Arc<Reader>, selection: &'a Selection, committed: bool) -> Self {
        let gaps = selection.gaps().collect();
        let offset = selection.offsets.start;
        Self { reader, selection, committed, gaps, offset, undecided_at: None }
    }

    /// Returns the next batches, or `None` at the end. Fails if the records are deleted or replaced during the read.
    pub async fn next(&mut self) -> Result<Option<BatchRange>> {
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
        let now = self.reader.lineage(partition, partition.cached_view(), history).await?;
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
            // A compressed message with magic 0 or 1 has only its last offset in its header.
            let first = if header.magic < 2 { next } else { header.base_offset };
            next = header.last_offset + 1;
            first < *end
        });
        self.offset = fetched.next_offset;
        self.undecided_at = (fetched.undecided && self.offset < *end).then_some(self.offset);
        Ok(Some(BatchRange { offsets: offset..self.offset.min(*end), batches: fetched.batches }))
    }
}
