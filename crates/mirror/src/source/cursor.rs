//! Iterates over one partition's records.

use std::collections::VecDeque;

use coldlog_common::error::{Error, Result};
use coldlog_core::read::Batch;
use coldlog_format::kafka::{Offset, records::Record};

use super::{FETCH_BYTES, PartitionExtent, ReadResult, RecordSource, each_record};
use crate::{blocking_pool::block_on, status::SkipCause};

/// A blocking iterator over one partition's records.
pub struct RecordCursor<'a> {
    source: &'a RecordSource,
    pub extent: PartitionExtent,
    allows_plaintext: bool,
    /// The next offset to read. Every record before it has been returned.
    pub next: Offset,
    /// The offset at which the last fetch ended.
    fetched: Offset,
    batches: VecDeque<Batch>,
    records: VecDeque<Record>,
}

/// The result of one step of a `RecordCursor`.
pub enum CursorItem {
    Record(Record),
    /// The cursor has skipped offsets that no source has.
    Missing(SkipCause),
    /// The cursor has skipped a corrupt batch.
    Corrupt(Error),
}

impl<'a> RecordCursor<'a> {
    pub fn new(source: &'a RecordSource, extent: PartitionExtent, next: Offset, allows_plaintext: bool) -> Self {
        Self {
            source,
            extent,
            allows_plaintext,
            next,
            fetched: next,
            batches: VecDeque::new(),
            records: VecDeque::new(),
        }
    }

    /// Returns the next item, or None at `end` or if there is no more to read yet.
    pub fn take(&mut self, end: Offset) -> Result<Option<CursorItem>> {
        while self.next < end {
            if let Some(offset) = self.records.front().map(|record| record.offset) {
                let record = self.records.pop_front_if(|_| offset < end).filter(|_| offset >= self.next);
                self.next = self.next.max(end.min(offset + 1));
                match record {
                    Some(record) => return Ok(Some(CursorItem::Record(record))),
                    None => continue,
                }
            }
            if let Some(batch) = self.batches.pop_front() {
                let unpacked = each_record(&batch, |record| {
                    self.records.push_back(record);
                    Ok(())
                });
                if let Err(error) = unpacked {
                    self.records.clear();
                    self.next = self.next.max(batch.header.last_offset + 1);
                    return Ok(Some(CursorItem::Corrupt(error)));
                }
            } else if self.next < self.fetched {
                self.next = self.fetched.min(end);
            } else {
                match block_on(self.source.read(&mut self.extent, self.next, FETCH_BYTES, self.allows_plaintext))? {
                    ReadResult::Batches { batches, next } => (self.batches, self.fetched) = (batches.into(), next),
                    ReadResult::Missing { until, cause } => {
                        self.next = until.min(end);
                        return Ok(Some(CursorItem::Missing(cause)));
                    }
                    ReadResult::Nothing => break,
                }
            }
        }
        Ok(None)
    }
}

/// Returns the timestamp of the partition's last record, if that can be read.
pub fn last_timestamp(source: &RecordSource, extent: &PartitionExtent) -> Option<i64> {
    // Start two offsets before the end, because the last offset may be a transaction marker.
    let mut cursor = RecordCursor::new(source, extent.clone(), (extent.end() - 2).max(Offset::ZERO), true);
    let mut last = None;
    while let Ok(Some(item)) = cursor.take(extent.end()) {
        last = if let CursorItem::Record(record) = item { Some(record.timestamp) } else { last };
    }
    last
}
