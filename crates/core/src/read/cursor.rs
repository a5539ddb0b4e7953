//! Reads every batch in a range of offsets in order, skipping gaps.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::{Offset, epochs::Epochs};
use futures::{Stream, StreamExt, stream};

use super::{Batch, FetchQuery, FetchedBatch, Reader};
use crate::index::{Lineage, Partition};

const FETCH_BYTES: usize = 4 << 20;
/// The number of cursors that prefetch at the same time.
const PREFETCHING_CURSORS: usize = 16;
/// The total size of the segments that one cursor prefetches.
const PREFETCH_BYTES: u64 = 4 << 20;
/// The most segments that one cursor prefetches. By then, read-ahead hides the round trips of the following ones.
const PREFETCH_SEGMENTS: usize = 8;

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
    /// Returns a selection of other offsets in the same partition.
    pub fn part(&self, offsets: Range<Offset>) -> Self {
        Self { partition: self.partition.clone(), lineage: self.lineage.clone(), offsets }
    }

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
    /// The offset of the next fetch.
    offset: Offset,
    /// The results that were fetched before they were asked for. Only the last can be an error.
    prefetched: VecDeque<Result<BatchRange>>,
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
        Self { reader, selection, committed, gaps, offset, prefetched: VecDeque::new(), undecided_at: None }
    }

    /// Returns a cursor for each selection, in order. The first segments of the next few selections are fetched
    /// concurrently, so that many small partitions do not each wait for their own round trips.
    pub fn for_each_of(
        reader: &'a Arc<Reader>,
        selections: &'a [Selection],
        committed: bool,
    ) -> impl Stream<Item = Self> {
        let start = move |selection| Self::new(reader, selection, committed).prefetch();
        stream::iter(selections).map(start).buffered(PREFETCHING_CURSORS)
    }

    /// Returns the selection that the cursor reads.
    pub fn selection(&self) -> &'a Selection {
        self.selection
    }

    /// Returns the next batches, or `None` at the end. Fails if the records are deleted or replaced during the read.
    pub async fn next(&mut self) -> Result<Option<BatchRange>> {
        match self.prefetched.pop_front() {
            Some(range) => range.map(Some),
            None => self.fetch().await,
        }
    }

    /// Fetches the first segments, for as long as they fit in [`PREFETCH_BYTES`]. The limit applies to whole segments,
    /// because a fetch returns its first batch however large that is.
    async fn prefetch(mut self) -> Self {
        let Selection { partition, lineage, offsets } = self.selection;
        let mut bytes = 0;
        while self.prefetched.len() < PREFETCH_SEGMENTS
            && self.next_offset() < offsets.end
            && let Some(span) = lineage.contiguous_from(self.next_offset()).next()
        {
            bytes += span.entry.size;
            if bytes > PREFETCH_BYTES {
                // This only loads the `.meta` into the cache. If that fails, the fetch tries again and reports it.
                _ = self.reader.open(partition, &span.entry.key).await;
                break;
            }
            let Some(range) = self.fetch().await.transpose() else { break };
            let has_failed = range.is_err();
            self.prefetched.push_back(range);
            if has_failed {
                break;
            }
        }
        self
    }

    /// Returns the offset of the next fetch, or the end of the gap that it lies in.
    fn next_offset(&self) -> Offset {
        let gap = self.gaps.get(self.gaps.partition_point(|gap| gap.end <= self.offset));
        gap.filter(|gap| gap.contains(&self.offset)).map_or(self.offset, |gap| gap.end)
    }

    async fn fetch(&mut self) -> Result<Option<BatchRange>> {
        let Selection { partition, offsets: Range { end, .. }, .. } = self.selection;
        let offset = self.next_offset();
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
