//! Decompresses the records of a batch while they are read.

use std::io::{BufRead, Read};

use coldlog_common::error::Result;

use super::{batch::Header, codec, records::malformed};

/// The decompressed bytes of a batch's records.
pub(super) struct RecordStream<'a> {
    reader: Box<dyn BufRead + 'a>,
    codec: u8,
    /// The number of bytes that have been read or skipped.
    pub position: u64,
}

impl<'a> RecordStream<'a> {
    pub fn open(header: &Header, data: &'a [u8]) -> Result<Self> {
        let codec = header.codec();
        let reader: Box<dyn BufRead> =
            if codec == 0 { Box::new(data) } else { Box::new(codec::stream(codec, header.magic, data)?) };
        Ok(Self { reader, codec, position: 0 })
    }

    /// Returns the next bytes without consuming them. The result is empty only at the end.
    pub fn buffered(&mut self) -> Result<&[u8]> {
        self.reader.fill_buf().map_err(|error| codec::decoding_error(self.codec, error))
    }

    pub fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        self.reader.read_exact(bytes).map_err(|error| codec::decoding_error(self.codec, error))
    }

    pub fn byte(&mut self) -> Result<u8> {
        let byte = *self.buffered()?.first().ok_or_else(malformed)?;
        self.reader.consume(1);
        self.position += 1;
        Ok(byte)
    }

    pub fn varint(&mut self) -> Result<i64> {
        let mut zigzag = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err(malformed())
    }

    pub fn skip_to(&mut self, position: u64) -> Result<()> {
        while self.position != position {
            let length = position.saturating_sub(self.position).min(self.buffered()?.len() as u64);
            if length == 0 {
                return Err(malformed());
            }
            self.reader.consume(length as usize);
            self.position += length;
        }
        Ok(())
    }
}
