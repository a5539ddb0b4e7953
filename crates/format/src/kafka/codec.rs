//! Compresses and decompresses the records inside a batch of a Kafka `.log` file.

use std::io::{self, BufRead, BufReader, Cursor, Read, Write};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use twox_hash::XxHash32;

/// The limit on the size of a batch's records after decompression.
pub const MAX_DECOMPRESSED_BYTES: usize = 512 << 20;

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// The length of an LZ4 frame's header up to its checksum, if the header has a content size.
const LZ4_HEADER_BYTES: usize = 15;
const STREAM_BUFFER_BYTES: usize = 32 << 10;

/// Decompresses the records of a batch, up to `MAX_DECOMPRESSED_BYTES`.
pub fn decompress(codec: u8, magic: u8, data: Bytes) -> Result<Bytes> {
    let plain = match codec {
        0 => return Ok(data),
        // Snappy's blocks state their sizes, so each can be decompressed into its final place.
        2 => snappy(&data),
        _ => read_limited(decoder(codec, magic, &data)?),
    };
    plain.map(Bytes::from).map_err(|error| decoding_error(codec, error))
}

/// Returns a reader that decompresses the records of a batch as they are read, up to `MAX_DECOMPRESSED_BYTES`. It holds
/// only the codec's window or one of its blocks.
pub fn stream(codec: u8, magic: u8, data: &[u8]) -> Result<impl BufRead> {
    let limited = Limited { reader: decoder(codec, magic, data)?, remaining: MAX_DECOMPRESSED_BYTES };
    Ok(BufReader::with_capacity(STREAM_BUFFER_BYTES, limited))
}

/// Returns the decompressed size of the largest block of Snappy data, which [`stream`] holds in memory at once. The
/// search ends at a malformed or oversized block, as the stream does.
pub fn largest_snappy_block(data: &[u8]) -> usize {
    let mut blocks = SnappyBlocks::new(data);
    std::iter::from_fn(|| snap::raw::decompress_len(blocks.next().ok()??).ok())
        .take_while(|size| *size <= MAX_DECOMPRESSED_BYTES)
        .max()
        .unwrap_or(0)
}

/// Converts an error from the reader that [`stream`] returns.
pub fn decoding_error(codec: u8, error: io::Error) -> Error {
    let name = ["uncompressed", "gzip", "snappy", "lz4", "zstd"].get(usize::from(codec)).unwrap_or(&"unknown");
    Error::new(Kind::Invalid, format!("{name} batch: {error}"))
}

fn decoder<'a>(codec: u8, magic: u8, data: &'a [u8]) -> Result<Box<dyn Read + 'a>> {
    Ok(match codec {
        0 => Box::new(data),
        1 => Box::new(flate2::bufread::MultiGzDecoder::new(data)),
        2 => Box::new(SnappyReader { blocks: SnappyBlocks::new(data), plain: Cursor::default() }),
        3 if magic == 0 => Box::new(lz4_flex::frame::FrameDecoder::new(fix_lz4_header(data))),
        3 => Box::new(lz4_flex::frame::FrameDecoder::new(data)),
        4 => Box::new(zstd::Decoder::with_buffer(data).map_err(|error| decoding_error(codec, error))?),
        _ => bail!(Invalid, "unknown compression codec {codec}"),
    })
}

/// Compresses the records of a batch of magic 2.
pub fn compress(codec: u8, plain: Vec<u8>) -> Result<Vec<u8>> {
    Ok(match codec {
        0 => plain,
        1 => read_limited(flate2::bufread::GzEncoder::new(&plain[..], flate2::Compression::default()))?,
        2 => snap::raw::Encoder::new().compress_vec(&plain).map_err(io::Error::from)?,
        3 => {
            let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
            encoder.write_all(&plain)?;
            encoder.finish().map_err(io::Error::from)?
        }
        4 => zstd::bulk::compress(&plain, 0)?,
        _ => bail!(Invalid, "unknown compression codec {codec}"),
    })
}

fn over_limit() -> io::Error {
    io::Error::other(format!("the records decompress to over the limit of {} MiB", MAX_DECOMPRESSED_BYTES >> 20))
}

fn read_limited(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    let mut limited = reader.take(MAX_DECOMPRESSED_BYTES as u64);
    limited.read_to_end(&mut plain)?;
    if plain.len() == MAX_DECOMPRESSED_BYTES && limited.into_inner().read(&mut [0])? > 0 {
        return Err(over_limit());
    }
    Ok(plain)
}

/// A reader that fails once it has produced more than `remaining` bytes.
struct Limited<R> {
    reader: R,
    remaining: usize,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        self.remaining = self.remaining.checked_sub(length).ok_or_else(over_limit)?;
        Ok(length)
    }
}

/// Recomputes an LZ4 frame's header checksum, which producers of magic 0 computed over the wrong bytes. The message's
/// CRC still protects the header.
fn fix_lz4_header(data: &[u8]) -> impl Read {
    let (header, rest) = data.split_at(LZ4_HEADER_BYTES.min(data.len()));
    let mut fixed = header.to_vec();
    let has_content_size = data.get(4).is_some_and(|flags| flags & 0x08 != 0);
    let checksum_at = if has_content_size { 14 } else { 6 };
    if let Some(checksum) = fixed.get_mut(checksum_at) {
        *checksum = (XxHash32::oneshot(0, &data[4..checksum_at]) >> 8) as u8;
    }
    Cursor::new(fixed).chain(rest)
}

/// The compressed blocks of either form of Snappy: Java producers use Xerial's framing, and librdkafka writes one raw
/// block.
enum SnappyBlocks<'a> {
    Raw(Option<&'a [u8]>),
    Framed(&'a [u8]),
}

impl<'a> SnappyBlocks<'a> {
    fn new(data: &'a [u8]) -> Self {
        if data.starts_with(XERIAL_MAGIC) { Self::Framed(data) } else { Self::Raw(Some(data)) }
    }

    fn next(&mut self) -> io::Result<Option<&'a [u8]>> {
        let data = match self {
            Self::Raw(block) => return Ok(block.take()),
            Self::Framed(data) => data,
        };
        let truncated = || io::Error::other("the data ends inside a block");
        // Some old producers repeat the header between blocks.
        while data.starts_with(XERIAL_MAGIC) {
            *data = data.get(XERIAL_HEADER_BYTES..).ok_or_else(truncated)?;
        }
        if data.is_empty() {
            return Ok(None);
        }
        let (length, rest) = data.split_first_chunk().ok_or_else(truncated)?;
        let (block, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or_else(truncated)?;
        *data = rest;
        Ok(Some(block))
    }
}

/// Decompresses Snappy one block at a time.
struct SnappyReader<'a> {
    blocks: SnappyBlocks<'a>,
    plain: Cursor<Vec<u8>>,
}

impl Read for SnappyReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.plain.fill_buf()?.is_empty()
            && let Some(block) = self.blocks.next()?
        {
            self.plain.set_position(0);
            self.plain.get_mut().clear();
            append_snappy_block(block, self.plain.get_mut())?;
        }
        self.plain.read(buffer)
    }
}

fn snappy(data: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    let mut blocks = SnappyBlocks::new(data);
    while let Some(block) = blocks.next()? {
        append_snappy_block(block, &mut plain)?;
    }
    Ok(plain)
}

fn append_snappy_block(block: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    let start = plain.len();
    let end = start + snap::raw::decompress_len(block)?;
    if end > MAX_DECOMPRESSED_BYTES {
        return Err(over_limit());
    }
    plain.resize(end, 0);
    snap::raw::Decoder::new().decompress(block, &mut plain[start..])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_snappy_block_is_found_in_either_form() {
        let mut framed = [XERIAL_MAGIC, &[0; 8]].concat();
        for size in [10, 100_000, 20] {
            let block = compress(2, vec![0; size]).unwrap();
            assert_eq!(largest_snappy_block(&block), size);
            framed.extend((block.len() as u32).to_be_bytes());
            framed.extend(block);
        }
        assert_eq!(largest_snappy_block(&framed), 100_000);
    }
}
