//! Compresses and decompresses the records inside a batch of a Kafka `.log` file.

use std::io::{self, Read, Write};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use twox_hash::XxHash32;

pub const MAX_DECOMPRESSED_BYTES: usize = 512 << 20;

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;

/// Decompresses the records of a batch, up to `MAX_DECOMPRESSED_BYTES`.
pub fn decompress(codec: u8, magic: u8, data: Bytes) -> Result<Bytes> {
    let (name, plain) = match codec {
        0 => return Ok(data),
        1 => ("gzip", read_limited(flate2::bufread::MultiGzDecoder::new(&data[..]))),
        2 => ("snappy", snappy(&data)),
        3 if magic == 0 => ("lz4", lz4(&fix_lz4_header(&data))),
        3 => ("lz4", lz4(&data)),
        4 => ("zstd", zstd::Decoder::with_buffer(&data[..]).and_then(read_limited)),
        _ => bail!(Invalid, "unknown compression codec {codec}"),
    };
    plain.map(Bytes::from).map_err(|error| Error::new(Kind::Invalid, format!("{name} batch: {error}")))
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

fn lz4(data: &[u8]) -> io::Result<Vec<u8>> {
    read_limited(lz4_flex::frame::FrameDecoder::new(data))
}

/// Recomputes an LZ4 frame's header checksum, which producers of magic 0 computed over the wrong bytes. The message's
/// CRC still protects the header.
fn fix_lz4_header(data: &[u8]) -> Vec<u8> {
    let mut fixed = data.to_vec();
    let has_content_size = data.get(4).is_some_and(|flags| flags & 0x08 != 0);
    let checksum_at = if has_content_size { 14 } else { 6 };
    if let Some(checksum) = fixed.get_mut(checksum_at) {
        *checksum = (XxHash32::oneshot(0, &data[4..checksum_at]) >> 8) as u8;
    }
    fixed
}

/// Decompresses either form of Snappy: Java producers use Xerial's framing, and librdkafka writes one raw block.
fn snappy(mut data: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    if !data.starts_with(XERIAL_MAGIC) {
        append_snappy_block(data, &mut plain)?;
        return Ok(plain);
    }
    let truncated = || io::Error::other("the data ends inside a block");
    while !data.is_empty() {
        // Some old producers repeat the header between blocks.
        if data.starts_with(XERIAL_MAGIC) {
            data = data.get(XERIAL_HEADER_BYTES..).ok_or_else(truncated)?;
            continue;
        }
        let (length, rest) = data.split_first_chunk().ok_or_else(truncated)?;
        let (block, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or_else(truncated)?;
        append_snappy_block(block, &mut plain)?;
        data = rest;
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
