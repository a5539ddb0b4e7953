//! Reads the bytes of one segment, and follows the segment if it is moved or rekeyed during the read.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::segment::{BLOCK_BYTES, Entry, SegmentKey, SegmentMeta, StoreId};
use futures::{Stream, stream};

use super::{
    MAX_RESTARTS, Reader,
    miss::ReadMiss,
    read_ahead::{Access, ReadPattern},
    too_many_restarts,
};
use crate::{
    cache::{BlockSource, CachedSegment, Delivery, SharedBlock},
    index::Partition,
    metrics::Stage,
};

/// The longest range that is downloaded in one request. A caller that asks for a longer range may not read all of it,
/// so only the first block is requested, and read-ahead loads the rest.
const EAGER_BYTES: u64 = 4 << 20;
/// How many blocks are copied from the disk cache ahead of a reader. So few are still in the processor's cache when they
/// are sent.
const BLOCKS_AHEAD_FROM_DISK: u32 = 2;
/// The most blocks that are shared at once. Sharing several saves a sequential reader most of its calls.
const MAX_SHARED_BLOCKS: u32 = 32;
/// The lower limit for blocks in memory, which take the place of read-ahead until they are copied.
const MAX_SHARED_FROM_MEMORY: u32 = 16;

/// A part of a segment's bytes.
pub enum SegmentChunk {
    /// The bytes themselves.
    Bytes(Bytes),
    /// The places of consecutive blocks, starting with the block that contains the next byte.
    Shared(Vec<SharedBlock>),
}

/// Reads the `.log` of one segment.
#[derive(Clone)]
pub struct SegmentReader {
    reader: Arc<Reader>,
    partition: Arc<Partition>,
    pub(super) segment: Arc<CachedSegment>,
    /// True if the segment was opened through a restored partition, in which its records have leader epoch 0.
    pub(super) is_attached: bool,
}

impl Reader {
    /// Opens a segment. Fails with `NotFound` only if a listing that began after this call lacks the segment.
    pub async fn open(self: &Arc<Self>, partition: &Arc<Partition>, key: &SegmentKey) -> Result<SegmentReader> {
        self.find(partition, key).await.inspect_err(|error| self.count_error(partition, error))
    }

    fn count_error(&self, partition: &Partition, error: &Error) {
        self.cache.metrics.record_error(Stage::Read, Some(&partition.id.topic), error);
    }

    async fn find(self: &Arc<Self>, partition: &Arc<Partition>, key: &SegmentKey) -> Result<SegmentReader> {
        let mut entry = match partition.view().await?.get(key) {
            Some(entry) => *entry,
            None => confirmed_entry(partition, key).await?,
        };
        if key.is_attached() {
            let found = match partition.attached_source(key) {
                Some((source, key)) => Box::pin(self.find(&source, &key)).await,
                None => Err(segment_gone(partition, key)),
            };
            // A read that restarts takes the cached view, which must then lack the segment.
            if found.as_ref().is_err_and(|error| ReadMiss::SegmentGone.caused(error)) {
                partition.confirmed_view().await?;
            }
            return Ok(SegmentReader { is_attached: true, ..found? });
        }
        for _ in 0..MAX_RESTARTS {
            match self.cache.segment(partition, &entry).await {
                Ok(segment) => {
                    return Ok(SegmentReader {
                        reader: self.clone(),
                        partition: partition.clone(),
                        segment,
                        is_attached: false,
                    });
                }
                Err(error) => entry = find_moved_copy(partition, &entry, error).await?,
            }
        }
        Err(too_many_restarts(partition))
    }
}

/// Returns the segment's entry from a new full listing.
async fn confirmed_entry(partition: &Arc<Partition>, key: &SegmentKey) -> Result<Entry> {
    partition.confirmed_view().await?.get(key).copied().ok_or_else(|| segment_gone(partition, key))
}

fn segment_gone(partition: &Partition, key: &SegmentKey) -> Error {
    let message = format!("segment {} of {}, from offset {}, is not in the archive", key.id, partition.id, key.start);
    Error::new(Kind::NotFound, message).with_source(ReadMiss::SegmentGone)
}

/// Consults the index after a failed read, and returns the new entry if the segment was moved or rekeyed.
///
/// Otherwise the read fails. A missing object that the index still lists is reported as `DataLoss`.
async fn find_moved_copy(partition: &Arc<Partition>, entry: &Entry, error: Error) -> Result<Entry> {
    // The index is in the default store. If that store has just failed, listing the index would not help.
    if error.is_transient() && entry.store == StoreId::DEFAULT {
        return Err(error);
    }
    match confirmed_entry(partition, &entry.key).await {
        Ok(current) if current != *entry => Ok(current),
        Err(deleted) if ReadMiss::SegmentGone.caused(&deleted) => Err(deleted),
        _ if error.kind != Kind::NotFound => Err(error),
        unchanged => unchanged.and(Err(error.with_kind(Kind::DataLoss).context("an indexed object is missing"))),
    }
}

impl SegmentReader {
    /// Returns the segment's metadata.
    pub fn meta(&self) -> &SegmentMeta {
        &self.segment.meta
    }

    /// Returns the size in bytes of the broker's original file.
    pub fn size(&self) -> u64 {
        self.meta().entry.size
    }

    /// Returns the bytes from the start of `wanted`, which must be inside the segment, to the end of that block.
    pub(super) async fn block_from(&mut self, wanted: Range<u64>, delivery: Delivery) -> Result<Bytes> {
        let first = (wanted.start / BLOCK_BYTES) as u32;
        let end = wanted.end.min(self.size());
        let end = if end.saturating_sub(wanted.start) <= EAGER_BYTES { end.div_ceil(BLOCK_BYTES) as u32 } else { 0 };
        for _ in 0..MAX_RESTARTS {
            let entry = self.meta().entry;
            // The biased join sends the request for the wanted block before any read-ahead.
            let wanted_block = self.reader.cache.block(&self.segment, first..end.max(first + 1));
            let (block, ()) = tokio::join!(biased; wanted_block, async {
                let is_sequential = self.record_read(first, Access::Now).blocks_since_pause > 0;
                if is_sequential && !delivery.reads_files_of(&self.segment) {
                    self.reader.cache.load_from_disk(&self.segment, first + 1..first + 1 + BLOCKS_AHEAD_FROM_DISK);
                }
            });
            match block {
                Ok(block) => return Ok(block.slice((wanted.start % BLOCK_BYTES) as usize..)),
                Err(error) => {
                    let moved = find_moved_copy(&self.partition, &entry, error).await;
                    let moved = moved.inspect_err(|error| self.reader.count_error(&self.partition, error))?;
                    self.segment = self.reader.open(&self.partition, &moved.key).await?.segment;
                }
            }
        }
        Err(too_many_restarts(&self.partition))
    }

    fn record_read(&self, block: u32, access: Access) -> ReadPattern {
        let pattern = self.reader.read_ahead.record_read(&self.partition, self.meta().entry, block, access);
        if pattern.has_other_readers {
            self.reader.cache.keep_on_disk(&self.segment, block);
        }
        pattern
    }

    /// Returns the places of the blocks of `wanted`, and for a sequential reader those of the next few blocks.
    ///
    /// The list ends at the first block that cannot be shared.
    fn share_from(&self, wanted: &Range<u64>, delivery: Delivery) -> Option<Vec<SharedBlock>> {
        let share = |block| self.reader.cache.share(&self.segment, block, delivery);
        let first = (wanted.start / BLOCK_BYTES) as u32;
        let mut shared = vec![share(first)?];
        self.reader.cache.record_use(&self.meta().entry, first);
        let pattern = self.record_read(first, Access::Now);
        let mut count = pattern.blocks_since_pause / 2;
        if matches!(shared[0].source, BlockSource::Memory(_)) {
            count = count.min(pattern.window_limit / 4).min(MAX_SHARED_FROM_MEMORY);
        }
        let end = (wanted.end.div_ceil(BLOCK_BYTES) as u32).max(first + count);
        let rest = first + 1..end.min(first + MAX_SHARED_BLOCKS).min(self.meta().entry.blocks());
        for block in rest.map_while(share) {
            self.record_read(block.block, Access::Leased);
            shared.push(block);
        }
        Some(shared)
    }

    async fn chunk_from(&mut self, wanted: Range<u64>, delivery: Delivery) -> Result<SegmentChunk> {
        let inside = wanted.start..wanted.end.min(self.size());
        if let Some(shared) = self.share_from(&inside, delivery) {
            self.reader.cache.metrics.record_cache_reads(&self.partition.id.topic, shared.len() as u64, 0);
            return Ok(SegmentChunk::Shared(shared));
        }
        let mut bytes = self.block_from(wanted, delivery).await?;
        bytes.truncate((inside.end - inside.start) as usize);
        Ok(self.share_from(&inside, delivery).map_or(SegmentChunk::Bytes(bytes), SegmentChunk::Shared))
    }

    /// Streams a byte range, which is clamped to the end of the segment. Nothing is read until the stream is polled.
    ///
    /// The stream ends after its first [`SegmentChunk::Shared`].
    pub fn stream(
        self,
        range: Range<u64>,
        delivery: Delivery,
    ) -> Result<impl Stream<Item = Result<SegmentChunk>> + Send + 'static> {
        if range.start > self.size() {
            bail!(OutOfRange, "position {} is past the end of a log of {} bytes", range.start, self.size());
        }
        let end = range.end.min(self.size());
        Ok(stream::try_unfold((self, range.start), move |(mut log, position)| async move {
            if position >= end {
                return Ok(None);
            }
            let chunk = log.chunk_from(position..range.end, delivery).await?;
            let next = match &chunk {
                SegmentChunk::Bytes(bytes) => position + bytes.len() as u64,
                SegmentChunk::Shared(_) => end,
            };
            Ok(Some((chunk, (log, next))))
        }))
    }
}
