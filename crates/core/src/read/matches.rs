//! Reads the records that match a query, from the start of a range or from its last few.
//!
//! A plain committed read stops at a transaction whose outcome is not archived. A search does not read every batch, so
//! it cannot know where that is. It leaves out the records of such a transaction, and goes on.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use coldlog_common::error::{Context, Result};
use coldlog_format::{
    kafka::{
        Offset, PartitionId,
        records::{self, Record},
    },
    segment::filter::RecordQuery,
};

use super::{BatchRange, Cursor, Reader, Selection};

/// The records that a reader wants.
pub struct RecordFilter {
    /// The keys and headers that they must have.
    pub query: RecordQuery,
    /// True to include the records of aborted transactions, and of those whose outcome is not archived.
    pub includes_uncommitted: bool,
}

impl RecordFilter {
    /// Calls `visit` with each wanted record in the range. Returns the offset of the first record that was left out
    /// only because the outcome of its transaction is not archived.
    pub fn for_each(
        &self,
        partition: &PartitionId,
        range: &BatchRange,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<Option<Offset>> {
        let mut undecided_at = None;
        let mut wanted = range.offsets.clone();
        for fetched in &range.batches {
            let header = &fetched.batch.header;
            if !header.is_control() && (self.includes_uncommitted || !fetched.is_aborted) {
                let visit_if_wanted = |record: Record| {
                    if !wanted.contains(&record.offset) || !self.query.matches(&record) {
                        Ok(())
                    } else if fetched.is_undecided && !self.includes_uncommitted {
                        undecided_at.get_or_insert(record.offset);
                        Ok(())
                    } else {
                        visit(record)
                    }
                };
                records::for_each(header, &fetched.batch.bytes, visit_if_wanted)
                    .context(format_args!("{partition} at offset {}", header.base_offset))?;
            }
            wanted.start = header.last_offset + 1;
        }
        Ok(undecided_at)
    }

    /// Returns the offset of the first of the last `count` wanted records in `ranges`, which are parts of the
    /// selection. If there are fewer, it returns the selection's start.
    ///
    /// It reads backward in windows that double in size, and holds no records.
    pub async fn start_of_last(
        &self,
        reader: &Arc<Reader>,
        selection: &Selection,
        ranges: &[Range<Offset>],
        count: usize,
    ) -> Result<Offset> {
        let mut missing = count;
        let mut length = i64::try_from(count).unwrap_or(i64::MAX);
        for range in ranges.iter().rev() {
            let mut end = range.end;
            while end > range.start {
                let window = selection.part(Offset(end.0.saturating_sub(length)).max(range.start)..end);
                let mut last = VecDeque::new();
                let mut cursor = Cursor::new(reader, &window, false);
                while let Some(batches) = cursor.next().await? {
                    self.for_each(&selection.partition.id, &batches, |record| {
                        if last.len() == missing {
                            last.pop_front();
                        }
                        last.push_back(record.offset);
                        Ok(())
                    })?;
                }
                missing -= last.len();
                if let Some(first) = last.front().filter(|_| missing == 0) {
                    return Ok(*first);
                }
                end = window.offsets.start;
                length = length.saturating_mul(2);
            }
        }
        Ok(selection.offsets.start)
    }
}
