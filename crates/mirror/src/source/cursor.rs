//! Iterates over one partition's records.

use std::collections::VecDeque;

use coldlog_common::error::{Error, Kind, Result};
use coldlog_core::read::Batch;
use coldlog_format::kafka::{Offset, records::Record};
use coldlog_kafka_client::FetchSize;

use super::{PartitionExtent, ReadLimits, ReadResult, RecordSource, Unpacker, fetch_size};
use crate::{blocking_pool::block_on, record_memory::refuse_if_exceeded, status::SkipCause};

/// A blocking iterator over one partition's records.
pub struct RecordCursor<'a> {
    source: &'a RecordSource,
    pub extent: PartitionExtent,
    allows_plaintext: bool,
    /// The limits for the next batch. A batch or a record that exceeds them is an error, and is never skipped.
    pub limits: ReadLimits,
    /// The size of each fetch, unless its first batch is larger.
    pub fetch_bytes: usize,
    /// The next offset to read. Every record before it has been returned.
    pub next: Offset,
    /// The offset at which the last fetch ended.
    fetched: Offset,
    batches: VecDeque<Batch>,
    /// The batch whose parts are being read.
    unpacker: Option<Unpacker<'a>>,
    records: VecDeque<Record>,
    /// The size of the last fetch.
    fetched_bytes: usize,
    /// The size of the last decompressed part.
    part_bytes: usize,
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
    pub fn new(
        source: &'a RecordSource,
        extent: PartitionExtent,
        next: Offset,
        allows_plaintext: bool,
        limits: ReadLimits,
    ) -> Self {
        Self {
            source,
            extent,
            allows_plaintext,
            limits,
            fetch_bytes: fetch_size(limits).max_bytes,
            next,
            fetched: next,
            batches: VecDeque::new(),
            unpacker: None,
            records: VecDeque::new(),
            fetched_bytes: 0,
            part_bytes: 0,
        }
    }

    /// Estimates the memory that the cursor holds, including the record that it returned last.
    pub fn held_bytes(&self) -> usize {
        self.fetched_bytes + self.part_bytes
    }

    /// Frees what has been read ahead. The next call of `take` fetches it again.
    pub fn release(&mut self) {
        self.batches.clear();
        self.unpacker = None;
        self.records = VecDeque::new();
        self.fetched = self.next;
        self.fetched_bytes = 0;
        self.part_bytes = 0;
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
            let next_batch = || Some(self.source.unpack(self.batches.pop_front()?, self.limits));
            if let Some(mut batch) = self.unpacker.take().or_else(next_batch) {
                let is_compressed = batch.header.codec() != 0;
                let unpacked = batch.visit_part(|record, part_bytes| {
                    self.part_bytes = if is_compressed { part_bytes } else { 0 };
                    self.records.push_back(record);
                    Ok(())
                });
                if let Err(error) = unpacked.map_err(refuse_if_exceeded) {
                    self.records.clear();
                    if error.kind != Kind::Invalid {
                        // A later call must fetch the rest of the batch again.
                        self.release();
                        return Err(error);
                    }
                    self.next = self.next.max(batch.header.last_offset + 1);
                    return Ok(Some(CursorItem::Corrupt(error)));
                }
                self.unpacker = Some(batch).filter(|batch| !batch.is_done());
            } else if self.next < self.fetched {
                self.next = self.fetched.min(end);
            } else {
                let max_batch_bytes =
                    self.limits.record_bytes.max(ReadLimits::SMALL.record_bytes).min(self.limits.max_batch_bytes());
                let size = FetchSize { max_bytes: self.fetch_bytes, max_batch_bytes };
                let found = block_on(self.source.read(&mut self.extent, self.next, size, self.allows_plaintext));
                match found.map_err(refuse_if_exceeded)? {
                    ReadResult::Batches { batches, next } => {
                        self.fetched_bytes = batches.iter().map(|batch| batch.bytes.len()).sum();
                        self.batches = batches.into();
                        self.fetched = next;
                    }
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
    let mut cursor =
        RecordCursor::new(source, extent.clone(), (extent.end() - 2).max(Offset::ZERO), true, ReadLimits::SMALL);
    let mut last = None;
    while let Ok(Some(item)) = cursor.take(extent.end()) {
        last = if let CursorItem::Record(record) = item { Some(record.timestamp) } else { last };
    }
    last
}
