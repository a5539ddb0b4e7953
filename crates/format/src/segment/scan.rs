//! Verifies every batch of a Kafka `.log` file, and collects the data that its `.meta` object needs.
//!
//! The file can arrive in chunks of any size.

use std::ops::{ControlFlow, Range};

use coldlog_common::error::{Result, bail};
use crc_fast::{CrcAlgorithm, Digest};

use super::{Transactions, filter::FilterBuilder, proto::SeekPoint, transactions::TransactionsBuilder};
use crate::kafka::{
    Offset,
    batch::{CrcCheck, HEADER_BYTES, Header, NO_TIMESTAMP, PREFIX_BYTES},
    indexes::{BuiltIndexes, IndexBuilder},
    record_times, records,
};

/// The minimum distance between seek points. A seek point is the position of a batch at which a search by offset or by
/// time can start.
const SEEK_INTERVAL_BYTES: u64 = 256 << 10;
/// The size limit of a transaction marker. A real one has 78 bytes.
const MAX_MARKER_BYTES: usize = 4096;

/// The result of scanning a whole log.
pub struct ScanResult {
    /// The CRC-32C of the whole file.
    pub crc32c: u32,
    /// The offset after the last batch.
    pub end_offset: Offset,
    /// The newest record timestamp, or [`NO_TIMESTAMP`].
    pub max_timestamp: i64,
    /// The offset after the last records that the log cleaner removed, or `None` if every offset has a record.
    pub cleaned_until: Option<Offset>,
    /// The outcomes of the transactions that end in the log.
    pub transactions: Transactions,
    /// The builder that [`LogScanner::with_filter`] was given, with every batch added.
    pub filter: Option<FilterBuilder>,
    pub(super) seek_points: Vec<SeekPoint>,
    pub(super) offset_index: Vec<u8>,
    pub(super) time_index: Vec<u8>,
}

/// Verifies the CRCs and the offset order of a log's batches as its bytes arrive.
pub struct LogScanner {
    /// The offsets that later batches may have.
    remaining_offsets: Range<Offset>,
    batch_position: u64,
    /// The bytes that are kept between chunks. They are the current batch's header so far, and also its body so far if
    /// `accept` has to read its records.
    buffered: Vec<u8>,
    partial: Option<PartialBatch>,
    /// The number of bytes of the current chunk that are in compressed batches.
    precompressed: usize,
    file_crc: Digest,
    max_timestamp: i64,
    cleaned_until: Option<Offset>,
    seek_points: Vec<SeekPoint>,
    indexes: IndexBuilder,
    transactions: TransactionsBuilder,
    filter: Option<FilterBuilder>,
}

/// A batch whose header is parsed, and whose remaining bytes have not arrived yet.
struct PartialBatch {
    header: Header,
    check: CrcCheck,
    remaining: usize,
}

impl LogScanner {
    /// Creates a scanner for a log whose batches must lie within `offsets`.
    pub fn new(offsets: Range<Offset>) -> Self {
        Self {
            indexes: IndexBuilder::new(offsets.start),
            remaining_offsets: offsets,
            batch_position: 0,
            buffered: Vec::new(),
            partial: None,
            precompressed: 0,
            file_crc: Digest::new(CrcAlgorithm::Crc32Iscsi),
            max_timestamp: NO_TIMESTAMP,
            cleaned_until: None,
            seek_points: Vec::new(),
            transactions: TransactionsBuilder::default(),
            filter: None,
        }
    }

    /// Makes the scan add each batch to a key filter, if there is one.
    pub fn with_filter(self, filter: Option<FilterBuilder>) -> Self {
        Self { filter, ..self }
    }

    /// Scans the next chunk. Returns how many of its bytes are in compressed batches.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<usize> {
        self.file_crc.update(bytes);
        while !bytes.is_empty() {
            self.step(&mut bytes).map_err(|error| error.context(format_args!("at byte {}", self.batch_position)))?;
        }
        Ok(std::mem::take(&mut self.precompressed))
    }

    /// Ends the scan, and fails if the log ends inside a batch.
    pub fn finish(self) -> Result<ScanResult> {
        let position = self.batch_position;
        if let Some(PartialBatch { header, remaining, .. }) = self.partial {
            bail!(Invalid, "at byte {position}: torn batch: it lacks {remaining} of its {} bytes", header.size);
        }
        if !self.buffered.is_empty() {
            bail!(Invalid, "at byte {position}: torn batch: it ends inside its header");
        }
        let BuiltIndexes { offset_index, time_index } = self.indexes.finish();
        Ok(ScanResult {
            crc32c: self.file_crc.finalize() as u32,
            end_offset: self.remaining_offsets.start,
            max_timestamp: self.max_timestamp,
            cleaned_until: if self.remaining_offsets.is_empty() {
                self.cleaned_until
            } else {
                Some(self.remaining_offsets.end)
            },
            transactions: self.transactions.finish(),
            filter: self.filter,
            seek_points: self.seek_points,
            offset_index,
            time_index,
        })
    }

    fn step(&mut self, bytes: &mut &[u8]) -> Result<()> {
        if self.partial.is_none() && self.buffered.is_empty() && bytes.len() >= HEADER_BYTES {
            let header = Header::parse(bytes)?;
            if header.size <= bytes.len() {
                let batch = take(bytes, header.size);
                header.check(batch)?;
                self.precompressed += if header.codec() == 0 { 0 } else { batch.len() };
                return self.accept(&header, batch);
            }
        }
        match &mut self.partial {
            Some(partial) => {
                let chunk = take(bytes, partial.remaining);
                partial.check.update(chunk);
                partial.remaining -= chunk.len();
                self.precompressed += if partial.header.codec() == 0 { 0 } else { chunk.len() };
                if is_marker(&partial.header) && partial.header.size <= MAX_MARKER_BYTES
                    || partial.header.hides_record_times()
                    || self.filter.is_some()
                {
                    self.buffered.extend(chunk);
                }
            }
            None => self.buffer_header(bytes)?,
        }
        if let Some(partial) = self.partial.take_if(|partial| partial.remaining == 0) {
            partial.check.verify()?;
            let buffered = std::mem::take(&mut self.buffered);
            self.accept(&partial.header, &buffered)?;
        }
        Ok(())
    }

    fn buffer_header(&mut self, bytes: &mut &[u8]) -> Result<()> {
        self.buffered.extend(take(bytes, PREFIX_BYTES.saturating_sub(self.buffered.len())));
        if self.buffered.len() < PREFIX_BYTES {
            return Ok(());
        }
        let length = Header::length(&self.buffered)?;
        self.buffered.extend(take(bytes, length - self.buffered.len()));
        if self.buffered.len() == length {
            let header = Header::parse(&self.buffered)?;
            let check = CrcCheck::begin(&header, &self.buffered);
            self.partial = Some(PartialBatch { header, check, remaining: header.size - length });
        }
        Ok(())
    }

    /// Adds a batch whose CRC is verified to the scan's results. `batch` must hold the whole batch if it is a
    /// transaction marker, if its header has no timestamp, or if a filter is built. Otherwise the header is enough.
    fn accept(&mut self, header: &Header, batch: &[u8]) -> Result<()> {
        // The CRC does not cover a batch's base offset, so only this check of the order can detect a corrupt offset.
        let Range { start, end } = self.remaining_offsets;
        if header.base_offset < start || header.last_offset >= end {
            let first = header.base_offset;
            let last = header.last_offset;
            bail!(Invalid, "a batch has offsets {first} to {last}, where only {start} to {} may follow", end - 1);
        }
        if is_marker(header) {
            if header.size > MAX_MARKER_BYTES {
                bail!(Invalid, "corrupt batch: a transaction marker of {} bytes", header.size);
            }
            if let Some(marker) = records::marker(header, &batch.to_vec().into())? {
                self.transactions.add(header.producer_id, header.last_offset, marker);
            }
        } else if header.is_transactional() {
            self.transactions.add_records(header.producer_id, header.base_offset);
        }
        if let Some(filter) = &mut self.filter {
            filter.add_batch(header, batch);
        }
        let position = self.batch_position;
        if self.seek_points.last().is_none_or(|last| position - last.position >= SEEK_INTERVAL_BYTES) {
            self.seek_points.push(SeekPoint { position, offset: start.0, max_timestamp_before: self.max_timestamp });
        }
        let mut header = *header;
        if header.hides_record_times() {
            header.max_timestamp = newest_record_time(&header, batch);
        }
        self.indexes.add(position, &header);
        self.max_timestamp = self.max_timestamp.max(header.max_timestamp);
        self.cleaned_until = header.cleaned_until(batch, start)?.or(self.cleaned_until);
        self.remaining_offsets.start = header.last_offset + 1;
        self.batch_position += header.size as u64;
        Ok(())
    }
}

fn is_marker(header: &Header) -> bool {
    header.is_control() && header.is_transactional()
}

fn newest_record_time(header: &Header, batch: &[u8]) -> i64 {
    let mut newest = NO_TIMESTAMP;
    // The broker accepted the batch, so malformed records must not keep its segment out of the archive.
    let _ = record_times::for_each(header, batch, |record| {
        newest = newest.max(record.timestamp);
        ControlFlow::Continue(())
    });
    newest
}

fn take<'a>(bytes: &mut &'a [u8], max_bytes: usize) -> &'a [u8] {
    let (taken, rest) = bytes.split_at(max_bytes.min(bytes.len()));
    *bytes = rest;
    taken
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kafka::{batch::crc32c, fixtures, records::TransactionMarker},
        segment::TransactionOutcome,
    };

    fn log() -> Vec<u8> {
        let abort = fixtures::marker(7, 42, TransactionMarker::Abort);
        [fixtures::plain(5, b"first"), fixtures::transactional(6, 42), abort, fixtures::plain(8, b"last")].concat()
    }

    fn scan(log: &[u8], chunk: usize) -> Result<ScanResult> {
        let mut scanner = LogScanner::new(Offset(5)..Offset(9));
        log.chunks(chunk).try_for_each(|chunk| scanner.feed(chunk).map(drop))?;
        scanner.finish()
    }

    #[test]
    fn the_chunk_size_does_not_change_the_result() {
        let log = log();
        for chunk in 1..=log.len() {
            let scan = scan(&log, chunk).unwrap();
            assert_eq!((scan.crc32c, scan.max_timestamp), (crc32c(&log), 80));
            assert_eq!(scan.transactions.outcome(42, Offset(6)), Some(TransactionOutcome::Aborted));
            assert_eq!(scan.time_index, [&80i64.to_be_bytes()[..], &3i32.to_be_bytes()].concat());
        }
    }

    #[test]
    fn record_timestamps_are_used_where_the_header_has_none() {
        let mut batch = fixtures::plain(8, b"last");
        batch[35..43].copy_from_slice(&NO_TIMESTAMP.to_be_bytes());
        let crc = crc32c(&batch[21..]);
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
        let log = [fixtures::plain(5, b"first"), batch].concat();
        for chunk in 1..=log.len() {
            assert_eq!(scan(&log, chunk).unwrap().max_timestamp, 80, "chunks of {chunk} bytes");
        }
    }

    #[test]
    fn every_truncation_inside_a_batch_is_reported_as_torn() {
        let log = fixtures::plain(5, b"first");
        for length in 1..log.len() {
            assert!(scan(&log[..length], 7).err().unwrap().to_string().contains("torn"), "{length}");
        }
    }

    #[test]
    fn damage_to_any_byte_except_the_leader_epoch_is_detected() {
        let log = fixtures::plain(5, b"first");
        for (at, chunk) in (0..log.len()).filter(|at| !(12..16).contains(at)).flat_map(|at| [(at, 3), (at, 999)]) {
            let mut damaged = log.clone();
            damaged[at] ^= 0x40;
            assert!(scan(&damaged, chunk).is_err(), "byte {at}");
        }
    }

    #[test]
    fn offsets_must_ascend() {
        let log = [fixtures::plain(6, b"a"), fixtures::plain(6, b"b")].concat();
        assert!(scan(&log, 999).err().unwrap().to_string().contains("only 7 to 8 may follow"));
    }
}
