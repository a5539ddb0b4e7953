//! Splits the bytes of a segment into record batches. Only a batch that crosses a block boundary is copied.

use bytes::{Bytes, BytesMut};
use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::kafka::batch::{HEADER_BYTES, Header, PREFIX_BYTES};

use super::SegmentReader;
use crate::cache::Delivery;

/// One Kafka record batch.
pub struct Batch {
    /// The parsed header.
    pub header: Header,
    /// The whole batch as it is stored, including the header.
    pub bytes: Bytes,
}

/// Reads the batches of one segment in order.
pub(super) struct BatchReader {
    log: SegmentReader,
    /// The unread part of the current block.
    buffered: Bytes,
    /// The byte position just after `buffered`.
    position: u64,
    /// The byte position at which the read is expected to end. It decides how many blocks a download requests.
    expected_end: u64,
}

impl BatchReader {
    /// Starts at `position`, which must be a batch boundary. `expected_bytes` estimates how much will be read.
    pub fn new(log: SegmentReader, position: u64, expected_bytes: u64) -> Self {
        Self { log, buffered: Bytes::new(), position, expected_end: position.saturating_add(expected_bytes) }
    }

    /// Returns the next batch, or `None` at the end of the segment.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        if self.buffered.is_empty() {
            if self.position >= self.log.size() {
                return Ok(None);
            }
            self.refill(1).await?;
        }
        // The upload validated every header, so an invalid one is damage that the checksums missed.
        let damaged = |error: Error| error.with_kind(Kind::DataLoss);
        if self.buffered.len() >= HEADER_BYTES {
            let header = Header::parse(&self.buffered).map_err(damaged)?;
            if header.size <= self.buffered.len() {
                return Ok(Some(Batch { header, bytes: self.buffered.split_to(header.size) }));
            }
        }
        let mut joined = BytesMut::new();
        self.gather(&mut joined, PREFIX_BYTES).await?;
        let size = Header::length(&joined).and(Header::declared_size(&joined)).map_err(damaged)?;
        self.gather(&mut joined, size as usize).await?;
        Ok(Some(Batch { header: Header::parse(&joined).map_err(damaged)?, bytes: joined.freeze() }))
    }

    /// Appends bytes from the segment to `joined` until it is `length` bytes long.
    async fn gather(&mut self, joined: &mut BytesMut, length: usize) -> Result<()> {
        joined.reserve(length - joined.len());
        while joined.len() < length {
            let missing = length - joined.len();
            if self.buffered.is_empty() {
                self.refill(missing).await?;
            }
            joined.extend_from_slice(&self.buffered.split_to(missing.min(self.buffered.len())));
        }
        Ok(())
    }

    async fn refill(&mut self, needed: usize) -> Result<()> {
        if self.position >= self.log.size() {
            bail!(DataLoss, "the segment ends in the middle of a batch; run `coldlog verify`");
        }
        let end = self.expected_end.max(self.position + needed as u64);
        self.buffered = self.log.block_from(self.position..end, Delivery::Bytes).await?;
        self.position += self.buffered.len() as u64;
        Ok(())
    }
}
