//! One partition's records, one at a time.

use std::collections::VecDeque;

use coldlog_common::error::{Error, Result};
use coldlog_core::read::Batch;
use coldlog_format::kafka::records::Record;

use super::{FETCH_BYTES, PartitionExtent, ReadResult, RecordSource, each_record};
use crate::{blocking_pool::block_on, status::SkipCause};

pub struct RecordCursor<'a> {
    source: &'a RecordSource,
    pub extent: PartitionExtent,
    allows_plaintext: bool,
    /// All before it has been given, or holds nothing.
    pub next: i64,
    /// Where the last fetch ended.
    fetched: i64,
    batches: VecDeque<Batch>,
    records: VecDeque<Record>,
}

pub enum CursorItem {
    Record(Record),
    /// The feed has passed them.
    Missing(SkipCause),
    Corrupt(Error),
}

impl<'a> RecordCursor<'a> {
    pub fn new(source: &'a RecordSource, extent: PartitionExtent, next: i64, allows_plaintext: bool) -> Self {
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

    /// None at `end`, or where there is no more to read yet.
    pub fn take(&mut self, end: i64) -> Result<Option<CursorItem>> {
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

/// Of a partition's last record, if that can be read.
pub fn last_time(source: &RecordSource, extent: &PartitionExtent) -> Option<i64> {
    // Its last offset may be a transaction's marker.
    let mut cursor = RecordCursor::new(source, extent.clone(), (extent.end() - 2).max(0), true);
    let mut last = None;
    while let Ok(Some(item)) = cursor.take(extent.end()) {
        last = if let CursorItem::Record(record) = item { Some(record.timestamp) } else { last };
    }
    last
}
