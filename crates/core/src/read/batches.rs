//! Splits the bytes of a segment into record batches. Only a batch that crosses a block boundary is copied.

use std::mem;

use bytes::{Buf, Bytes, BytesMut};
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::{
    LeaderEpoch,
    batch::{HEADER_BYTES, Header, PREFIX_BYTES},
    rewrite,
};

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
///
/// A batch can have hundreds of megabytes, so a caller first peeks at its header, and then takes or skips it.
pub(super) struct BatchReader {
    log: SegmentReader,
    /// The start of the next batch, if that batch crosses a block boundary. It precedes `buffered`.
    joined: BytesMut,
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
        let expected_end = position.saturating_add(expected_bytes);
        Self { log, joined: BytesMut::new(), buffered: Bytes::new(), position, expected_end }
    }

    /// Returns the header of the next batch, or `None` at the end of the segment.
    pub async fn peek(&mut self) -> Result<Option<Header>> {
        // The upload validated every header, so an invalid one is damage that the checksums missed.
        let damaged = |error: Error| error.with_kind(Kind::DataLoss);
        if self.joined.is_empty() {
            if self.buffered.is_empty() {
                if self.position >= self.log.size() {
                    return Ok(None);
                }
                self.refill(1).await?;
            }
            if self.buffered.len() >= HEADER_BYTES {
                return Header::parse(&self.buffered).map(Some).map_err(damaged);
            }
        }
        self.gather(PREFIX_BYTES).await?;
        self.gather(Header::length(&self.joined).map_err(damaged)?).await?;
        Header::parse(&self.joined).map(Some).map_err(damaged)
    }

    /// Reads the batch whose header [`Self::peek`] has just returned.
    pub async fn take(&mut self, header: Header) -> Result<Batch> {
        let bytes = if self.joined.is_empty() && header.size <= self.buffered.len() {
            self.buffered.split_to(header.size)
        } else {
            self.gather(header.size).await?;
            mem::take(&mut self.joined).freeze()
        };
        if self.log.is_attached && header.leader_epoch > LeaderEpoch::ZERO {
            let bytes = rewrite::with_epoch_and_producer(&bytes, LeaderEpoch::ZERO, header.producer_id);
            return Ok(Batch { header: Header::parse(&bytes)?, bytes: bytes.into() });
        }
        Ok(Batch { header, bytes })
    }

    /// Moves past the batch whose header [`Self::peek`] has just returned, without loading the rest of it.
    pub fn skip(&mut self, header: Header) -> Result<()> {
        let unread = header.size - mem::take(&mut self.joined).len();
        let buffered = unread.min(self.buffered.len());
        self.buffered.advance(buffered);
        self.position += (unread - buffered) as u64;
        if self.position > self.log.size() { Err(torn_batch()) } else { Ok(()) }
    }

    /// Appends bytes from the segment to `joined` until it has at least `length` bytes.
    async fn gather(&mut self, length: usize) -> Result<()> {
        self.joined.reserve(length.saturating_sub(self.joined.len()));
        while self.joined.len() < length {
            let missing = length - self.joined.len();
            if self.buffered.is_empty() {
                self.refill(missing).await?;
            }
            self.joined.extend_from_slice(&self.buffered.split_to(missing.min(self.buffered.len())));
        }
        Ok(())
    }

    async fn refill(&mut self, needed: usize) -> Result<()> {
        if self.position >= self.log.size() {
            return Err(torn_batch());
        }
        let end = self.expected_end.max(self.position + needed as u64);
        self.buffered = self.log.block_from(self.position..end, Delivery::Bytes).await?;
        self.position += self.buffered.len() as u64;
        Ok(())
    }
}

fn torn_batch() -> Error {
    Error::new(Kind::DataLoss, "the segment ends in the middle of a batch; run `coldlog verify`")
}
