//! Loads claimed blocks and `.meta` objects from the disk cache or the store.
//!
//! Each block is passed to its waiters as soon as it has arrived and is verified.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::batch::crc32c,
    segment::{BlockBuffer, Entry, StoredMeta},
};
use coldlog_store::{Chunks, Store};
use futures::TryStreamExt;
use tokio::sync::SemaphorePermit;

use super::{
    BlockClaim, Cache, CachedSegment,
    memory::{Block, Claim, Value},
};
use crate::index::Partition;

/// The reason for a load.
#[derive(Clone, Copy, PartialEq)]
pub enum LoadKind {
    /// A reader is waiting for the data.
    OnDemand,
    /// A reader is expected to need the data soon.
    ReadAhead,
    /// A reader that is alone in its partition, and has read much of it, is expected to need the data soon and once.
    LongScan,
}

/// The claims that are still to be loaded, in ascending order of block.
pub(super) type ClaimQueue = VecDeque<BlockClaim>;

impl Cache {
    /// Loads and decrypts a segment's `.meta`, and completes the claim with the result.
    pub(super) async fn load_segment(
        &self,
        Partition { id: partition, archive, .. }: &Partition,
        entry: Entry,
        claim: Claim,
    ) {
        let key = claim.key;
        let load = async {
            let on_disk = match &self.disk {
                Some(disk) => disk.read(key, move |bytes| StoredMeta::decode_for(&entry, &bytes)).await,
                None => None,
            };
            let objects = archive.objects.locate(partition, &entry).await?;
            let name = &objects.meta_key;
            let (envelope, downloaded) = match on_disk {
                Some(envelope) => (envelope, None),
                None => {
                    let store = archive.stores.get(entry.store).await?;
                    let _slot = self.acquire_on_demand_slot(&*store).await?;
                    let bytes = self.hedgers.of(entry.store).send(|| objects.read_meta(&*store)).await?;
                    self.metrics.downloaded_bytes.inc_by(bytes.len() as u64);
                    self.control.download_limiter.charge(
                        partition,
                        self.control.download_limits(&partition.topic),
                        bytes.len() as u64,
                    );
                    (StoredMeta::decode_for(&entry, &bytes).context(format_args!("{store}/{name}"))?, Some(bytes))
                }
            };
            let meta = envelope.unpack(partition, &archive.setup.current().keys);
            let meta = meta.context(format_args!("{partition} from offset {}", entry.key.start))?;
            Ok((
                CachedSegment {
                    meta,
                    transactions_before: Default::default(),
                    partition: partition.clone(),
                    archive: archive.clone(),
                    objects,
                },
                downloaded,
            ))
        };
        match load.await {
            Ok((segment, downloaded)) => {
                claim.complete(Ok(Value::Segment(Arc::new(segment))));
                if let (Some(disk), Some(bytes)) = (&self.disk, downloaded) {
                    disk.write(key, bytes).await;
                }
            }
            Err(error) => claim.complete(Err(error)),
        }
    }

    /// Loads the claimed blocks, which must be in ascending order, and completes every claim.
    pub(super) async fn load_blocks(
        self: Arc<Self>,
        segment: Arc<CachedSegment>,
        claims: Vec<BlockClaim>,
        load_kind: LoadKind,
    ) {
        let mut queue = ClaimQueue::new();
        for BlockClaim { block, claim } in claims {
            let disk = self.disk_with(&claim.key);
            if disk.is_some() {
                self.download(&segment, &mut queue, load_kind).await;
            }
            let owned_segment = segment.clone();
            let on_disk = match disk {
                Some(disk) => disk.read(claim.key, move |stored| decode_now(&owned_segment, block, stored)).await,
                None => None,
            };
            match on_disk {
                Some(decoded) => claim.complete(Ok(Value::Block(decoded))),
                None => queue.push_back(BlockClaim { block, claim }),
            }
        }
        self.download(&segment, &mut queue, load_kind).await;
    }

    /// Downloads the queued blocks and completes every claim. A failed request fails all the remaining claims.
    async fn download(&self, segment: &Arc<CachedSegment>, queue: &mut ClaimQueue, load_kind: LoadKind) {
        let ticket = self.control.download_limiter.ticket();
        while !queue.is_empty() {
            let mut request = self.next_request(segment, queue, ticket).await;
            if let Err(error) = self.download_consecutive(segment, &mut request, load_kind).await {
                request
                    .into_iter()
                    .chain(queue.drain(..))
                    .for_each(|BlockClaim { claim, .. }| claim.complete(Err(error.clone())));
            }
        }
    }

    /// Downloads consecutive blocks with retries. A retry resumes at the first block that has not arrived.
    async fn download_consecutive(
        &self,
        segment: &Arc<CachedSegment>,
        queue: &mut ClaimQueue,
        load_kind: LoadKind,
    ) -> Result<()> {
        let store = segment.archive.stores.get(segment.meta.entry.store).await?;
        let _slot = match load_kind {
            LoadKind::OnDemand => Some(self.acquire_on_demand_slot(&*store).await?),
            LoadKind::ReadAhead | LoadKind::LongScan => None,
        };
        let mut backoff = store.retry_policy().backoff();
        loop {
            let Err(error) = self.download_once(&*store, segment, queue, load_kind).await else { return Ok(()) };
            tokio::time::sleep(backoff.delay_after(&error).ok_or(error)?).await;
        }
    }

    async fn download_once(
        &self,
        store: &dyn Store,
        segment: &Arc<CachedSegment>,
        queue: &mut ClaimQueue,
        load_kind: LoadKind,
    ) -> Result<()> {
        let (Some(&BlockClaim { block: first, .. }), Some(&BlockClaim { block: last, .. })) =
            (queue.front(), queue.back())
        else {
            return Ok(());
        };
        let CachedSegment { meta, objects, .. } = &**segment;
        let log_key = &objects.log_key;
        let range_of = |blocks| objects.log_range(meta.stored_range(blocks));
        let retry_policy = store.retry_policy();
        let url = format!("{store}/{log_key}");
        let hedger = self.hedgers.of(meta.entry.store);
        let download = retry_policy.once(hedger.send(|| store.get(log_key, Some(range_of(first..last + 1))))).await;
        let download =
            download.map_err(|error| if error.kind == Kind::TimedOut { error.context(&url) } else { error })?;
        let mut body = Body::new(download.body);
        for block in first..=last {
            if range_of(block..block + 1).end > download.object_size {
                let actual = download.object_size;
                let expected = objects.log_position + meta.entry.stored_size;
                bail!(DataLoss, "{url} is truncated: it has {actual} bytes, and should have {expected}");
            }
            let stored = retry_policy.once(body.take(meta.stored_length(block))).await.context(&url)?;
            self.metrics.downloaded_bytes.inc_by(stored.len() as u64);
            let decoded = decode(segment, block, stored.clone()).await.context(&url);
            let Some(BlockClaim { claim, .. }) = queue.pop_front() else { break };
            match decoded {
                Ok(decoded) => self.cache_block(claim, decoded, stored, load_kind).await,
                Err(error) => claim.complete(Err(error)),
            }
        }
        let _best_effort = retry_policy.once(body.finish()).await;
        Ok(())
    }

    /// Completes a claim with the decoded block, and writes the block's stored form to the disk cache.
    pub(super) async fn cache_block(&self, claim: Claim, decoded: Block, stored: Bytes, load_kind: LoadKind) {
        let key = claim.key;
        claim.complete(Ok(Value::Block(decoded)));
        match &self.disk {
            Some(disk) if load_kind == LoadKind::LongScan => disk.write_if_repeated(key, stored).await,
            Some(disk) => disk.write(key, stored).await,
            None => {}
        }
    }

    pub(super) async fn acquire_on_demand_slot(&self, store: &dyn Store) -> Result<SemaphorePermit<'_>> {
        let wait = async { self.on_demand_slots.acquire().await.map_err(|error| Error::new(Kind::Unavailable, error)) };
        let slot = store.retry_policy().once(wait).await;
        slot.map_err(|error| error.with_kind(Kind::Busy).context(format_args!("waiting to download from {store}")))
    }
}

/// Verifies and decodes a stored block. Decompression and decryption run on a blocking thread.
pub(super) async fn decode(segment: &Arc<CachedSegment>, block: u32, stored: Bytes) -> Result<Block> {
    if segment.meta.is_plain() {
        return decode_now(segment, block, stored);
    }
    let segment = segment.clone();
    blocking(move || decode_now(&segment, block, stored)).await
}

fn decode_now(CachedSegment { meta, .. }: &CachedSegment, block: u32, stored: Bytes) -> Result<Block> {
    let bytes = meta.decode_block(block, stored)?;
    let crc32c = if meta.is_plain() { meta.stored_checksum(block) } else { crc32c(&bytes) };
    Ok(Block { bytes, crc32c })
}

/// The body of a download, which is consumed one block at a time.
pub(super) struct Body {
    chunks: Chunks<'static>,
    buffered: Bytes,
}

impl Body {
    pub fn new(chunks: Chunks<'static>) -> Self {
        Self { chunks, buffered: Bytes::new() }
    }

    /// Reads the end of the body. Only then does the connection return to the pool.
    pub async fn finish(&mut self) -> Result<()> {
        self.chunks.try_next().await.map(drop)
    }

    /// Copies the next `length` bytes to a new buffer, so that a cached block never pins a connection's larger buffer.
    pub async fn take(&mut self, length: usize) -> Result<Bytes> {
        let mut block = BlockBuffer::new(length);
        let mut unfilled = block.as_mut();
        while !unfilled.is_empty() {
            if self.buffered.is_empty() {
                let Some(chunk) = self.chunks.try_next().await? else { bail!(Unavailable, "the download ended early") };
                self.buffered = chunk;
            }
            let piece = self.buffered.split_to(self.buffered.len().min(unfilled.len()));
            let (filled, rest) = unfilled.split_at_mut(piece.len());
            filled.copy_from_slice(&piece);
            unfilled = rest;
        }
        Ok(block.freeze())
    }
}
