//! Decompresses a batch in bounded memory, however far it expands.
//!
//! A batch that expands to a few MiB is decompressed in memory. A larger one is decompressed to a temporary file, and
//! the compressed bytes are moved there too. Its records are then read back a few at a time, so a large record is never
//! in memory together with its compressed form.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    memory_budget::OverBudget,
};
use coldlog_core::read::Batch;
use coldlog_format::kafka::{
    Offset,
    batch::{HEADER_BYTES, Header},
    codec, records,
    records::Record,
};

use crate::iceberg::lakehouse::scratch_file_in;

/// The most bytes that are decompressed in memory, and the size at which a part ends.
const PART_BYTES: usize = 8 << 20;
/// The position in a batch's header of the byte whose low bits name the codec.
const CODEC_AT: usize = 22;
const CODEC_BITS: u8 = 7;
/// The position in a batch's header of the number of records, which is its last field.
const COUNT_AT: usize = 57;
const SNAPPY: u8 = 2;
const MAX_VARINT_BYTES: usize = 10;

/// The memory that reading one batch may take. A batch or a record that needs more fails with [`OverBudget`].
#[derive(Clone, Copy)]
pub struct ReadLimits {
    /// The size of the largest record that may be decompressed.
    pub record_bytes: usize,
    /// False to refuse a batch that has more than a few MiB, before or after decompression.
    pub allows_large_batches: bool,
}

impl ReadLimits {
    /// Reads only small batches.
    pub const SMALL: Self = Self { record_bytes: PART_BYTES, allows_large_batches: false };

    /// Returns the limits for each of `count` readers whose records are in memory together.
    pub fn shared_by(self, count: usize) -> Self {
        Self { record_bytes: self.record_bytes / count.max(1), ..self }
    }

    /// Returns the size of the largest batch that may be fetched.
    pub fn max_batch_bytes(self) -> usize {
        if self.allows_large_batches { usize::MAX } else { PART_BYTES }
    }
}

/// Reads one batch's records in parts. An error of the kind `Invalid` is caused by the batch, and any other by the disk.
pub struct Unpacker<'a> {
    pub header: Header,
    /// The batch as it is stored, or nothing once it has been moved to the file.
    stored: Bytes,
    limits: ReadLimits,
    data_dir: &'a Path,
    spilled: Option<SpilledBatch>,
    is_done: bool,
    previous_offset: Offset,
}

/// A batch in a file, which holds the stored batch and then its decompressed records.
struct SpilledBatch {
    file: BufReader<File>,
    /// The batch's header, without its codec.
    plain_header: Vec<u8>,
    records_left: i32,
    bytes_left: u64,
}

fn disk_error(error: io::Error) -> Error {
    Error::new(Kind::Unavailable, format!("cannot use a temporary file in the data dir: {error}"))
}

fn cut_short() -> Error {
    Error::new(Kind::Invalid, "corrupt batch: a record is cut short or malformed")
}

impl<'a> Unpacker<'a> {
    pub fn new(Batch { header, bytes }: Batch, limits: ReadLimits, data_dir: &'a Path) -> Self {
        Self { header, stored: bytes, limits, data_dir, spilled: None, is_done: false, previous_offset: Offset(-1) }
    }

    /// Returns true once every part has been visited.
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Calls `visit` with each record of the next part, and with the size of that part in memory. Fails if the offsets
    /// do not ascend within the batch's range.
    pub fn visit_part(&mut self, mut visit: impl FnMut(Record, usize) -> Result<()>) -> Result<()> {
        let part = self.next_part()?;
        records::for_each(&Header::parse(&part)?, &part, |record| {
            let previous = std::mem::replace(&mut self.previous_offset, record.offset);
            if record.offset <= previous || record.offset > self.header.last_offset {
                bail!(Invalid, "corrupt batch: its offsets are out of order");
            }
            visit(record, part.len())
        })
    }

    /// Visits all remaining parts.
    pub fn visit_all(&mut self, mut visit: impl FnMut(Record, usize) -> Result<()>) -> Result<()> {
        while !self.is_done {
            self.visit_part(&mut visit)?;
        }
        Ok(())
    }

    /// Returns the batch as it is stored.
    pub fn into_stored(self) -> Result<Bytes> {
        let Some(spilled) = self.spilled else { return Ok(self.stored) };
        let mut stored = vec![0; self.header.size];
        spilled.file.get_ref().read_exact_at(&mut stored, 0).map_err(disk_error)?;
        Ok(stored.into())
    }

    /// Returns the next records, as a batch that `records::for_each` can read within the limits.
    fn next_part(&mut self) -> Result<Bytes> {
        if self.spilled.is_none() {
            if let Some(whole) = self.decompress()? {
                self.is_done = true;
                return Ok(whole);
            }
            self.stored = Bytes::new();
        }
        let spilled = self.spilled.as_mut().ok_or_else(cut_short)?;
        let part = spilled.next_part(self.limits.record_bytes)?;
        self.is_done = spilled.records_left <= 0 && spilled.bytes_left == 0;
        Ok(part)
    }

    /// Returns the whole batch if it fits in memory, and otherwise sets `spilled`.
    fn decompress(&mut self) -> Result<Option<Bytes>> {
        let Header { magic, .. } = self.header;
        let codec = self.header.codec();
        if codec == 0 {
            return Ok(Some(self.stored.clone()));
        }
        if magic < 2 {
            let compressed = records::compressed_messages(&self.header, &self.stored)?;
            self.check_snappy_block(&compressed)?;
            let size = io::copy(&mut codec::stream(codec, magic, &compressed)?, &mut io::sink());
            self.check_decompressed_at_once(size.map_err(|error| codec::decoding_error(codec, error))?)?;
            return Ok(Some(self.stored.clone()));
        }
        let (header, compressed) = self.stored.split_at_checked(HEADER_BYTES).ok_or_else(cut_short)?;
        self.check_snappy_block(compressed)?;
        let mut stream = codec::stream(codec, magic, compressed)?;
        let mut part = header.to_vec();
        part[CODEC_AT] &= !CODEC_BITS;
        let read = stream.by_ref().take(PART_BYTES as u64).read_to_end(&mut part);
        if read.map_err(|error| codec::decoding_error(codec, error))? < PART_BYTES {
            return Ok(Some(part.into()));
        }
        if !self.limits.allows_large_batches {
            return Err(OverBudget::error("decompressing it"));
        }
        let mut file = scratch_file_in(self.data_dir)?;
        file.write_all(&self.stored).and_then(|()| file.write_all(&part[HEADER_BYTES..])).map_err(disk_error)?;
        while let plain @ [_, ..] = stream.fill_buf().map_err(|error| codec::decoding_error(codec, error))? {
            let length = plain.len();
            file.write_all(plain).map_err(disk_error)?;
            stream.consume(length);
        }
        let start = self.stored.len() as u64;
        let bytes_left = file.stream_position().map_err(disk_error)? - start;
        file.seek(SeekFrom::Start(start)).map_err(disk_error)?;
        let records_left = i32::from_be_bytes(*part[COUNT_AT..].first_chunk().ok_or_else(cut_short)?);
        let plain_header = part[..HEADER_BYTES].to_vec();
        self.spilled = Some(SpilledBatch { file: BufReader::new(file), plain_header, records_left, bytes_left });
        Ok(None)
    }

    /// Checks the size of the largest Snappy block, since a block cannot be decompressed as a stream.
    fn check_snappy_block(&self, compressed: &[u8]) -> Result<()> {
        if self.header.codec() != SNAPPY {
            return Ok(());
        }
        self.check_decompressed_at_once(codec::largest_snappy_block(compressed) as u64)
    }

    fn check_decompressed_at_once(&self, size: u64) -> Result<()> {
        if size > PART_BYTES.max(self.limits.record_bytes.saturating_sub(self.stored.len())) as u64 {
            return Err(OverBudget::error("decompressing it"));
        }
        Ok(())
    }
}

impl SpilledBatch {
    /// Reads the next records. A record that cannot be read fails only once it is the first of a part.
    fn next_part(&mut self, max_record_bytes: usize) -> Result<Bytes> {
        if self.records_left <= 0 {
            bail!(Invalid, "corrupt batch: it holds more records than it declares");
        }
        let mut part = self.plain_header.clone();
        let mut count = 0;
        while count < self.records_left && part.len() < PART_BYTES {
            let size = match self.next_record_size()? {
                Some(size) if size <= max_record_bytes && (count == 0 || size < PART_BYTES) => size,
                _ if count > 0 => break,
                Some(_) => return Err(OverBudget::error("a record")),
                None => return Err(cut_short()),
            };
            let start = part.len();
            part.resize(start + size, 0);
            self.file.read_exact(&mut part[start..]).map_err(disk_error)?;
            self.bytes_left -= size as u64;
            count += 1;
        }
        self.records_left -= count;
        part[COUNT_AT..HEADER_BYTES].copy_from_slice(&count.to_be_bytes());
        Ok(part.into())
    }

    /// Returns the size of the next record with its length, or None if that is malformed or beyond the file's end.
    fn next_record_size(&mut self) -> Result<Option<usize>> {
        let mut buffer = [0; MAX_VARINT_BYTES];
        let start = &mut buffer[..self.bytes_left.min(MAX_VARINT_BYTES as u64) as usize];
        self.file
            .read_exact(start)
            .and_then(|()| self.file.seek_relative(-(start.len() as i64)))
            .map_err(disk_error)?;
        let mut rest = &start[..];
        // The length is in zigzag form, where an odd number is negative.
        let zigzag = prost::encoding::decode_varint(&mut rest).ok().filter(|zigzag| zigzag % 2 == 0);
        let size = zigzag.map(|zigzag| zigzag / 2 + (start.len() - rest.len()) as u64);
        Ok(size.filter(|size| *size <= self.bytes_left).map(|size| size as usize))
    }
}
