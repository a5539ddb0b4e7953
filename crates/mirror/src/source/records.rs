//! Groups the records of batches into chunks that fit a rate limit.

use std::ops::Range;

use coldlog_common::{
    error::{Error, Kind, Result},
    memory_budget::OverBudget,
};
use coldlog_format::kafka::{Offset, records::Record};

use super::{Unpacker, throttle::Amount};

/// Returns the bytes of the record's key, value and headers.
pub fn record_size(record: &Record) -> u64 {
    [&record.key, &record.value]
        .into_iter()
        .flatten()
        .map(|bytes| bytes.len())
        .chain([record.headers.encoded_bytes()])
        .sum::<usize>() as u64
}

/// Returns the memory that the record's headers take once they are decoded into a row.
pub fn header_memory(record: &Record) -> usize {
    const HEADER_BYTES: usize = 384;
    record.headers.clone().count() * HEADER_BYTES + record.headers.encoded_bytes()
}

/// Records that pass the rate limit together and are written together.
#[derive(Default)]
pub struct Chunk {
    pub records: Vec<Record>,
    pub amount: Amount,
    /// The size of the largest batch that stays in memory while the records are written.
    pub batch_bytes: usize,
}

/// Collects the records in a range of offsets into chunks of a limited size.
pub struct Chunker {
    /// The offsets that have not been collected yet.
    pub remaining: Range<Offset>,
    limit: Amount,
    /// The memory that one record may take with its decoded headers.
    record_memory: usize,
    chunk: Chunk,
}

impl Chunker {
    pub fn new(offsets: Range<Offset>, limit: Amount, record_memory: usize) -> Self {
        Self { remaining: offsets, limit, record_memory, chunk: Chunk::default() }
    }

    /// Adds the batch's records whose offsets `is_wanted` accepts, and passes each full chunk to `consume`.
    ///
    /// Fails only if `consume` fails. If the batch is corrupt or has a record that is too large, it keeps the
    /// records before that point and returns the error that describes it. That error has another kind than `Invalid` if
    /// the data dir caused it.
    pub fn add_batch<E>(
        &mut self,
        batch: &mut Unpacker,
        is_wanted: impl Fn(Offset) -> bool,
        mut consume: impl FnMut(Chunk) -> Result<(), E>,
    ) -> Result<Option<Error>, E> {
        let mut consumed = Ok(());
        let parsed = batch.visit_all(|record, batch_bytes| {
            if self.remaining.contains(&record.offset) && is_wanted(record.offset) {
                if record_size(&record) as usize + header_memory(&record) > self.record_memory {
                    return Err(OverBudget::error("a record"));
                }
                self.chunk.batch_bytes = self.chunk.batch_bytes.max(batch_bytes);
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
