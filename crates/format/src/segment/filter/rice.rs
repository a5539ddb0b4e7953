//! Encodes ascending numbers as the Rice codes of their differences.

use std::io::{self, Cursor};

use bitstream_io::{BigEndian, BitRead, BitReader, BitWrite, BitWriter};
use bytes::{Buf, Bytes};
use coldlog_common::error::{Error, Kind, Result};

/// The number of low bits of a difference that are stored as they are. A set has room for at least two to this power
/// times its values, so that it wrongly matches at most one search in 2,048.
pub(super) const REMAINDER_BITS: u8 = 11;

/// Returns the count of the values, followed by their codes.
pub(super) fn encode(ascending: &[u64]) -> Result<Vec<u8>> {
    let count = u32::try_from(ascending.len()).map_err(io::Error::other)?;
    let mut writer = BitWriter::endian(count.to_be_bytes().to_vec(), BigEndian);
    let mut previous = 0;
    for &value in ascending {
        let difference = value - previous;
        writer.write_unary::<0>(u32::try_from(difference >> REMAINDER_BITS).map_err(io::Error::other)?)?;
        writer.write_var(REMAINDER_BITS.into(), difference % (1 << REMAINDER_BITS))?;
        previous = value;
    }
    writer.byte_align()?;
    Ok(writer.into_writer())
}

/// Reads what [`encode`] wrote.
pub(super) struct Decoder {
    reader: BitReader<Cursor<Bytes>, BigEndian>,
    remaining: u32,
    previous: u64,
}

impl Decoder {
    pub fn new(mut bytes: Bytes) -> Result<Self> {
        let remaining = bytes.try_get_u32().map_err(|_| cut_short())?;
        Ok(Self { reader: BitReader::endian(Cursor::new(bytes), BigEndian), remaining, previous: 0 })
    }

    pub fn next_value(&mut self) -> Result<Option<u64>> {
        let Some(remaining) = self.remaining.checked_sub(1) else { return Ok(None) };
        self.remaining = remaining;
        let quotient = self.reader.read_unary::<0>().map_err(|_| cut_short())?;
        let remainder: u64 = self.reader.read_var(REMAINDER_BITS.into()).map_err(|_| cut_short())?;
        self.previous += u64::from(quotient) << REMAINDER_BITS | remainder;
        Ok(Some(self.previous))
    }
}

fn cut_short() -> Error {
    Error::new(Kind::DataLoss, "corrupt: a page of the filter is cut short")
}
