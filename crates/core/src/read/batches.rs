//! Walks a log batch by batch, copying only those that straddle blocks.

use bytes::{Bytes, BytesMut};
use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::kafka::batch::{HEADER_BYTES, Header, PREFIX_BYTES};

use super::Log;
use crate::cache::Delivery;

pub struct Batch {
    pub header: Header,
    pub bytes: Bytes,
}

pub(super) struct BatchReader {
    log: Log,
    /// The rest of the current block, and the position after it.
    buffered: Bytes,
    position: u64,
    expected_end: u64,
}

impl BatchReader {
    /// `position` is a batch boundary, and about `expected_bytes` bytes will be read.
    pub fn new(log: Log, position: u64, expected_bytes: u64) -> Self {
        Self { log, buffered: Bytes::new(), position, expected_end: position.saturating_add(expected_bytes) }
    }

    pub async fn next(&mut self) -> Result<Option<Batch>> {
        if self.buffered.is_empty() {
            if self.position >= self.log.size() {
                return Ok(None);
            }
            self.refill(1).await?;
        }
        // The upload checked every header, so a bad one is damage that the checksums missed.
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
            bail!(DataLoss, "the log ends inside a batch");
        }
        let end = self.expected_end.max(self.position + needed as u64);
        self.buffered = self.log.block_from(self.position..end, Delivery::Bytes).await?;
        self.position += self.buffered.len() as u64;
        Ok(())
    }
}
