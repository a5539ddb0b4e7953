//! One partition's records, one at a time.

use std::collections::VecDeque;

use coldlog_common::error::{Error, Result};
use coldlog_core::read::Batch;
use coldlog_format::kafka::records::Record;

use crate::{
    board::Cause,
    source::{Extent, FETCH_BYTES, Found, Source, each_record},
    wait,
};

pub struct Feed<'a> {
    source: &'a Source,
    pub extent: Extent,
    allows_plaintext: bool,
    /// All before it has been given, or holds nothing.
    pub next: i64,
    /// Where the last fetch ended.
    fetched: i64,
    batches: VecDeque<Batch>,
    records: VecDeque<Record>,
}

pub enum Item {
    Record(Record),
    /// The feed has passed them.
    Missing(Cause),
    Corrupt(Error),
}

impl<'a> Feed<'a> {
    pub fn new(source: &'a Source, extent: Extent, next: i64, allows_plaintext: bool) -> Self {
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
    pub fn take(&mut self, end: i64) -> Result<Option<Item>> {
        while self.next < end {
            if let Some(offset) = self.records.front().map(|record| record.offset) {
                let record = self.records.pop_front_if(|_| offset < end).filter(|_| offset >= self.next);
                self.next = self.next.max(end.min(offset + 1));
                match record {
                    Some(record) => return Ok(Some(Item::Record(record))),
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
                    return Ok(Some(Item::Corrupt(error)));
                }
            } else if self.next < self.fetched {
                self.next = self.fetched.min(end);
            } else {
                match wait(self.source.read(&mut self.extent, self.next, FETCH_BYTES, self.allows_plaintext))? {
                    Found::Batches { batches, next } => (self.batches, self.fetched) = (batches.into(), next),
                    Found::Missing { until, cause } => {
                        self.next = until.min(end);
                        return Ok(Some(Item::Missing(cause)));
                    }
                    Found::Nothing => break,
                }
            }
        }
        Ok(None)
    }
}

/// Of a partition's last record, if that can be read.
pub fn last_time(source: &Source, extent: &Extent) -> Option<i64> {
    // Its last offset may be a transaction's marker.
    let mut feed = Feed::new(source, extent.clone(), (extent.end() - 2).max(0), true);
    let mut last = None;
    while let Ok(Some(item)) = feed.take(extent.end()) {
        last = if let Item::Record(record) = item { Some(record.timestamp) } else { last };
    }
    last
}
