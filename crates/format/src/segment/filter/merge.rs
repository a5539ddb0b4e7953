//! Merges filters into one, a page at a time, so that memory does not grow with their size.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
    ops::Range,
};

use bytes::Bytes;
use coldlog_common::error::Result;

use super::{Filter, FilterEncryption, FilteredSegment, IndexedFields, SegmentDigest, stored::FilterWriter};
use crate::kafka::PartitionId;

/// The size up to which pages are read, and returned, together.
const CHUNK_BYTES: u64 = 1 << 20;

/// A merge in progress. Its caller does the I/O, as [`Merger::step`] tells it to.
pub struct Merger {
    inputs: Vec<Input>,
    writer: FilterWriter,
}

/// What the caller of a merge must do next.
pub enum MergeStep {
    /// Pass a range of an input's `.pages` object to [`Merger::supply`].
    Read {
        /// The input's position in the list of filters.
        input: usize,
        /// The bytes to read.
        range: Range<u64>,
    },
    /// Append these bytes to the new `.pages` object.
    Write(Bytes),
    /// Call [`Merger::finish`].
    Finish,
}

struct Input {
    filter: Filter,
    /// For each of the filter's sets, its number in the new filter, or `None` if it is left out.
    new_sets: Vec<Option<usize>>,
    /// The first page that is not decoded yet.
    next_page: u32,
    /// The opened pages from `next_page` on.
    buffered: VecDeque<Bytes>,
    /// The new page and position of each value that is decoded but not written, with the lowest page last.
    pending: Vec<(u32, u64)>,
}

impl Input {
    /// Returns the pages that the next read covers.
    fn next_chunk(&self) -> Range<u32> {
        let limit = self.filter.page_range(self.next_page).start + CHUNK_BYTES;
        let pages = self.filter.layout.pages();
        let end = (self.next_page + 1..pages).find(|page| self.filter.page_range(*page).end > limit);
        self.next_page..end.unwrap_or(pages)
    }
}

impl Merger {
    /// Starts a merge that keeps the segments for which `is_kept` is true. If several filters cover a segment, it keeps
    /// only those that index a field that the others do not.
    pub fn new(
        filters: Vec<Filter>,
        is_kept: impl Fn(SegmentDigest) -> bool,
        partition: &PartitionId,
        encryption: FilterEncryption,
    ) -> Result<Self> {
        let mut covered = HashMap::<SegmentDigest, Vec<&IndexedFields>>::new();
        for FilteredSegment { digest, fields, .. } in filters.iter().flat_map(Filter::segments) {
            covered.entry(*digest).or_default().push(fields);
        }
        let mut kept = Vec::new();
        let mut set_count = 0;
        let mut all_new_sets = Vec::new();
        for filter in &filters {
            let mut new_sets = Vec::new();
            for segment in filter.segments() {
                // A redundant entry leaves the list, so that the last of several equal ones stays.
                let all = covered.entry(segment.digest).or_default();
                let is_redundant = all.iter().filter(|other| other.includes(&segment.fields)).count() > 1;
                if let Some(own) = all.iter().position(|own| **own == *segment.fields).filter(|_| is_redundant) {
                    all.remove(own);
                }
                let sets = segment.set_bits.len();
                if is_redundant || !is_kept(segment.digest) {
                    new_sets.extend(vec![None; sets]);
                } else {
                    new_sets.extend((set_count..set_count + sets).map(Some));
                    set_count += sets;
                    kept.push(segment.clone());
                }
            }
            all_new_sets.push(new_sets);
        }
        let mut inputs = Vec::new();
        for (filter, new_sets) in filters.into_iter().zip(all_new_sets) {
            let buffered =
                filter.only_page().map(|page| filter.open_page(0, page)).into_iter().collect::<Result<_>>()?;
            let next_page = if new_sets.iter().any(Option::is_some) { 0 } else { filter.layout.pages() };
            inputs.push(Input { filter, new_sets, next_page, buffered, pending: Vec::new() });
        }
        Ok(Self { inputs, writer: FilterWriter::new(kept, partition, encryption)? })
    }

    /// Returns true if the new filter would cover no segment.
    pub fn is_empty(&self) -> bool {
        self.writer.layout.segments.is_empty()
    }

    /// Returns an upper bound on the size of the new `.pages` object, or `None` if there will be none.
    pub fn max_page_bytes(&self) -> Option<u64> {
        (self.writer.layout.pages() > 1).then(|| self.writer.layout.max_bytes())
    }

    /// Merges pages until the caller has something to do.
    pub fn step(&mut self) -> Result<MergeStep> {
        let mut out = Vec::new();
        let mut read = None;
        while (out.len() as u64) < CHUNK_BYTES
            && let Some(page) = self.writer.next_page()
        {
            read = self.decode_through(page)?;
            if read.is_some() {
                break;
            }
            let mut positions = Vec::new();
            for Input { pending, .. } in &mut self.inputs {
                let later = pending.partition_point(|place| place.0 > page);
                positions.extend(pending.drain(later..).map(|place| place.1));
            }
            positions.sort_unstable();
            self.writer.write_page(&positions, &mut out)?;
        }
        Ok(if out.is_empty() { read.unwrap_or(MergeStep::Finish) } else { MergeStep::Write(out.into()) })
    }

    /// Decodes every page that has values for the new filter's `page`. Returns the read that is needed first, if any.
    fn decode_through(&mut self, page: u32) -> Result<Option<MergeStep>> {
        let layout = &self.writer.layout;
        for (number, input) in self.inputs.iter_mut().enumerate() {
            let end = (u64::from(page + 1) * u64::from(input.filter.layout.pages())).div_ceil(layout.pages().into());
            while u64::from(input.next_page) < end {
                let Some(bytes) = input.buffered.pop_front() else {
                    let pages = input.next_chunk();
                    let range = input.filter.page_range(pages.start).start..input.filter.page_range(pages.end - 1).end;
                    return Ok(Some(MergeStep::Read { input: number, range }));
                };
                input.filter.for_each_value(input.next_page, bytes, |set, value| {
                    input.pending.extend(input.new_sets[set].map(|set| layout.sets[set].place(value)));
                })?;
                input.pending.sort_unstable_by_key(|place| Reverse(place.0));
                input.next_page += 1;
            }
        }
        Ok(None)
    }

    /// Takes the bytes that [`MergeStep::Read`] asked for. Fails with `DataLoss` if they are damaged.
    pub fn supply(&mut self, input: usize, mut bytes: Bytes) -> Result<()> {
        let input = &mut self.inputs[input];
        for page in input.next_chunk() {
            let Range { start, end } = input.filter.page_range(page);
            let stored = bytes.split_to(((end - start) as usize).min(bytes.len()));
            input.buffered.push_back(input.filter.open_page(page, stored)?);
        }
        Ok(())
    }

    /// Returns the new `.filter` object.
    pub fn finish(self) -> Result<Bytes> {
        self.writer.finish()
    }
}
