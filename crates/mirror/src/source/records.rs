//! Unpacks batches into records, and groups the records into chunks that fit a rate limit.

use std::ops::Range;

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_core::read::Batch;
use coldlog_format::kafka::{Offset, records, records::Record};

use super::throttle::Amount;

/// Calls `visit` for each record. Fails if the offsets do not ascend within the batch's range.
pub fn each_record(Batch { header, bytes }: &Batch, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
    let mut previous = Offset(-1);
    records::for_each(header, bytes, |record| {
        if record.offset <= std::mem::replace(&mut previous, record.offset) || record.offset > header.last_offset {
            bail!(Invalid, "corrupt batch: its offsets are out of order");
        }
        visit(record)
    })
}

/// Returns the bytes of the record's key, value and headers.
pub fn record_size(record: &Record) -> u64 {
    [&record.key, &record.value]
        .into_iter()
        .flatten()
        .map(|bytes| bytes.len())
        .chain([record.headers.encoded_bytes()])
        .sum::<usize>() as u64
}

/// Records that pass the rate limit together and are written together.
#[derive(Default)]
pub struct Chunk {
    pub records: Vec<Record>,
    pub amount: Amount,
}

/// Collects the records in a range of offsets into chunks of a limited size.
pub struct Chunker {
    /// The offsets that have not been collected yet.
    pub remaining: Range<Offset>,
    limit: Amount,
    chunk: Chunk,
}

impl Chunker {
    pub fn new(offsets: Range<Offset>, limit: Amount) -> Self {
        Self { remaining: offsets, limit, chunk: Chunk::default() }
    }

    /// Adds the batch's records whose offsets `is_wanted` accepts, and passes each full chunk to `consume`.
    ///
    /// Fails only if `consume` fails. If the batch is corrupt, it keeps the records before the damage and returns the
    /// error that describes it.
    pub fn add_batch<E>(
        &mut self,
        batch: &Batch,
        is_wanted: impl Fn(Offset) -> bool,
        mut consume: impl FnMut(Chunk) -> Result<(), E>,
    ) -> Result<Option<Error>, E> {
        let mut consumed = Ok(());
        let parsed = each_record(batch, |record| {
            if self.remaining.contains(&record.offset) && is_wanted(record.offset) {
                self.remaining.start = record.offset + 1;
                self.chunk.amount.add_record(record_size(&record));
                self.chunk.records.push(record);
            }
            if self.chunk.amount.reaches(self.limit) {
                consumed = consume(self.take_chunk());
            }
            // Only an error ends the iteration early. The caller gets the error of `consume` instead of this one.
            if consumed.is_ok() { Ok(()) } else { Err(Error::new(Kind::Deferred, "stopped")) }
        });
        consumed.map(|()| parsed.err())
    }

    /// Removes and returns the records that have been collected since the last chunk.
    pub fn take_chunk(&mut self) -> Chunk {
        std::mem::take(&mut self.chunk)
    }
}
