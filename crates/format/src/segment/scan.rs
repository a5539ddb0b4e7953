//! Checks every batch of a log as its bytes go by, in pieces of any size, and notes what readers will need.

use std::ops::Range;

use bytes::Bytes;
use coldlog_common::error::{Result, bail};
use crc_fast::{CrcAlgorithm, Digest};

use super::{Transactions, stored::SeekPoint, transactions::TransactionsBuilder};
use crate::kafka::{
    batch::{CrcCheck, HEADER_BYTES, Header, NO_TIMESTAMP, PREFIX_BYTES},
    indexes::IndexBuilder,
    records,
};

const SEEK_INTERVAL_BYTES: u64 = 256 << 10;
/// A real one has 78.
const MAX_MARKER_BYTES: usize = 4096;

pub struct Scan {
    pub crc32c: u32,
    /// The offset after the last batch.
    pub end_offset: i64,
    pub max_timestamp: i64,
    /// If some offsets have no record: the offset from which none is missing.
    pub cleaned_until: Option<i64>,
    pub transactions: Transactions,
    pub(super) seek_points: Vec<SeekPoint>,
    pub(super) offset_index: Vec<u8>,
    pub(super) time_index: Vec<u8>,
}

pub struct Scanner {
    /// The offsets that later batches may have.
    allowed: Range<i64>,
    batch_position: u64,
    /// The part of a header that the last piece ended in, or a batch whose records have to be read.
    held: Vec<u8>,
    inside: Option<Inside>,
    /// Of the current piece.
    precompressed: usize,
    whole: Digest,
    max_timestamp: i64,
    cleaned_until: Option<i64>,
    seek_points: Vec<SeekPoint>,
    indexes: IndexBuilder,
    transactions: TransactionsBuilder,
}

struct Inside {
    header: Header,
    check: CrcCheck,
    remaining: usize,
}

impl Scanner {
    pub fn new(offsets: Range<i64>) -> Self {
        Self {
            indexes: IndexBuilder::new(offsets.start),
            allowed: offsets,
            batch_position: 0,
            held: Vec::new(),
            inside: None,
            precompressed: 0,
            whole: Digest::new(CrcAlgorithm::Crc32Iscsi),
            max_timestamp: NO_TIMESTAMP,
            cleaned_until: None,
            seek_points: Vec::new(),
            transactions: TransactionsBuilder::default(),
        }
    }

    /// Gives the number of these bytes that lie in compressed batches.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<usize> {
        self.whole.update(bytes);
        while !bytes.is_empty() {
            self.step(&mut bytes).map_err(|error| error.context(format_args!("at byte {}", self.batch_position)))?;
        }
        Ok(std::mem::take(&mut self.precompressed))
    }

    pub fn finish(self) -> Result<Scan> {
        let position = self.batch_position;
        if let Some(Inside { header, remaining, .. }) = self.inside {
            bail!(Invalid, "at byte {position}: torn batch: it lacks {remaining} of its {} bytes", header.size);
        }
        if !self.held.is_empty() {
            bail!(Invalid, "at byte {position}: torn batch: it ends inside its header");
        }
        let (offset_index, time_index) = self.indexes.finish();
        Ok(Scan {
            crc32c: self.whole.finalize() as u32,
            end_offset: self.allowed.start,
            max_timestamp: self.max_timestamp,
            cleaned_until: if self.allowed.is_empty() { self.cleaned_until } else { Some(self.allowed.end) },
            transactions: self.transactions.finish(),
            seek_points: self.seek_points,
            offset_index,
            time_index,
        })
    }

    fn step(&mut self, bytes: &mut &[u8]) -> Result<()> {
        if self.inside.is_none() && self.held.is_empty() && bytes.len() >= HEADER_BYTES {
            let header = Header::parse(bytes)?;
            if header.size <= bytes.len() {
                let batch = take(bytes, header.size);
                header.check(batch)?;
                self.precompressed += if header.codec() == 0 { 0 } else { batch.len() };
                return self.accept(&header, batch);
            }
        }
        match &mut self.inside {
            Some(inside) => {
                let piece = take(bytes, inside.remaining);
                inside.check.update(piece);
                inside.remaining -= piece.len();
                self.precompressed += if inside.header.codec() == 0 { 0 } else { piece.len() };
                if is_marker(&inside.header) && inside.header.size <= MAX_MARKER_BYTES
                    || inside.header.hides_record_times()
                {
                    self.held.extend(piece);
                }
            }
            None => self.gather_header(bytes)?,
        }
        if let Some(inside) = self.inside.take_if(|inside| inside.remaining == 0) {
            inside.check.verify()?;
            let held = std::mem::take(&mut self.held);
            self.accept(&inside.header, &held)?;
        }
        Ok(())
    }

    fn gather_header(&mut self, bytes: &mut &[u8]) -> Result<()> {
        self.held.extend(take(bytes, PREFIX_BYTES.saturating_sub(self.held.len())));
        if self.held.len() < PREFIX_BYTES {
            return Ok(());
        }
        let length = Header::length(&self.held)?;
        self.held.extend(take(bytes, length - self.held.len()));
        if self.held.len() == length {
            let header = Header::parse(&self.held)?;
            let check = CrcCheck::begin(&header, &self.held);
            self.inside = Some(Inside { header, check, remaining: header.size - length });
        }
        Ok(())
    }

    /// `batch` is needed whole only for a marker, or where the header has no timestamp.
    fn accept(&mut self, header: &Header, batch: &[u8]) -> Result<()> {
        // The CRC does not cover a batch's offset, so its order is the only check on it.
        let Range { start, end } = self.allowed;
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
        let position = self.batch_position;
        if self.seek_points.last().is_none_or(|last| position - last.position >= SEEK_INTERVAL_BYTES) {
            self.seek_points.push(SeekPoint { position, offset: start, max_timestamp_before: self.max_timestamp });
        }
        let mut header = *header;
        if header.hides_record_times() {
            header.max_timestamp = newest_record_time(&header, batch);
        }
        self.indexes.add(position, &header);
        self.max_timestamp = self.max_timestamp.max(header.max_timestamp);
        self.cleaned_until = header.cleaned_until(batch, start)?.or(self.cleaned_until);
        self.allowed.start = header.last_offset + 1;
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
    let _ = records::for_each(header, &Bytes::copy_from_slice(batch), |record| {
        newest = newest.max(record.timestamp);
        Ok(())
    });
    newest
}

fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (taken, rest) = bytes.split_at(most.min(bytes.len()));
    *bytes = rest;
    taken
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kafka::{batch::crc32c, fixtures, records::Marker},
        segment::Outcome,
    };

    fn log() -> Vec<u8> {
        let abort = fixtures::marker(7, 42, Marker::Abort);
        [fixtures::plain(5, b"first"), fixtures::transactional(6, 42), abort, fixtures::plain(8, b"last")].concat()
    }

    fn scan(log: &[u8], piece: usize) -> Result<Scan> {
        let mut scanner = Scanner::new(5..9);
        log.chunks(piece).try_for_each(|piece| scanner.feed(piece).map(drop))?;
        scanner.finish()
    }

    #[test]
    fn the_size_of_the_pieces_changes_nothing() {
        let log = log();
        for piece in 1..=log.len() {
            let scan = scan(&log, piece).unwrap();
            assert_eq!((scan.crc32c, scan.max_timestamp), (crc32c(&log), 80));
            assert_eq!(scan.transactions.outcome(42, 6), Some(Outcome::Aborted));
            assert_eq!(scan.time_index, [&80i64.to_be_bytes()[..], &3i32.to_be_bytes()].concat());
        }
    }

    #[test]
    fn the_records_own_times_count_where_the_header_has_none() {
        let mut batch = fixtures::plain(8, b"last");
        batch[35..43].copy_from_slice(&NO_TIMESTAMP.to_be_bytes());
        let crc = crc32c(&batch[21..]);
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
        let log = [fixtures::plain(5, b"first"), batch].concat();
        for piece in 1..=log.len() {
            assert_eq!(scan(&log, piece).unwrap().max_timestamp, 80, "pieces of {piece} bytes");
        }
    }

    #[test]
    fn every_cut_inside_a_batch_is_torn() {
        let log = fixtures::plain(5, b"first");
        for length in 1..log.len() {
            assert!(scan(&log[..length], 7).err().unwrap().to_string().contains("torn"), "{length}");
        }
    }

    #[test]
    fn every_damaged_byte_is_caught_but_for_the_epoch() {
        let log = fixtures::plain(5, b"first");
        for (at, piece) in (0..log.len()).filter(|at| !(12..16).contains(at)).flat_map(|at| [(at, 3), (at, 999)]) {
            let mut damaged = log.clone();
            damaged[at] ^= 0x40;
            assert!(scan(&damaged, piece).is_err(), "byte {at}");
        }
    }

    #[test]
    fn offsets_must_ascend() {
        let log = [fixtures::plain(6, b"a"), fixtures::plain(6, b"b")].concat();
        assert!(scan(&log, 999).err().unwrap().to_string().contains("only 7 to 8 may follow"));
    }
}
