//! The memory and disk cache for segment blocks and `.meta` objects. Everything that it returns as bytes is verified.
//!
//! All callers that need the same block share one load, which continues even if they are cancelled. A missing object is
//! reported as `NotFound`, because only the index can tell a deletion from a loss.

mod disk;
mod hedge;
mod key;
mod load;
mod lru;
mod memory;
mod rate_limit;
mod seek;
mod sharing;

use std::{ops::Range, path::PathBuf, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::{Result, bail};
use coldlog_format::{
    kafka::{Offset, PartitionId},
    segment::{Entry, SegmentMeta, Transactions},
};
use tokio::sync::{Mutex, Semaphore};

use self::{
    disk::{CacheFile, DiskCache},
    hedge::Hedgers,
    key::Key,
    memory::{Claim, Lookup, MemoryCache, Value},
};
pub use self::{
    load::LoadKind,
    sharing::{BlockSource, Delivery, SharedBlock},
};
use crate::{
    control::Control,
    index::{Archive, Partition, SegmentObjects},
    metrics::Metrics,
    rate_limit::RateLimits,
};

/// The limit on concurrent downloads that readers wait for. Read-ahead has separate slots, so it cannot block them.
const MAX_ON_DEMAND_DOWNLOADS: usize = 128;
/// The limit on concurrent read-ahead loads. Each holds a partial block and its connection's buffers.
const MAX_READ_AHEAD_LOADS: usize = 24;
/// The separate slots for topics with their own rate limit, whose slow loads would otherwise occupy all the others.
const MAX_RATE_LIMITED_READ_AHEAD_LOADS: usize = 16;

/// The sizes of the cache's tiers.
#[derive(Clone, Debug, PartialEq)]
pub struct CacheSettings {
    /// The size of the memory cache in bytes.
    pub memory: u64,
    /// The size of the disk cache in bytes. 0 disables it.
    pub disk: u64,
}

/// A segment copy whose `.meta` is loaded and decrypted.
pub struct CachedSegment {
    /// The segment's metadata.
    pub meta: SegmentMeta,
    /// The transactions in the offsets of this segment that a lineage uses, if it does not use all of them. The value
    /// is cached from the last scan.
    pub transactions_before: Mutex<Option<TransactionsBefore>>,
    partition: PartitionId,
    archive: Arc<Archive>,
    objects: SegmentObjects,
}

/// The transaction markers in the first part of a segment.
pub struct TransactionsBefore {
    /// The offset at which that part ends.
    pub end: Offset,
    /// The summary of the markers before `end`.
    pub transactions: Arc<Transactions>,
}

/// The number of bytes in each tier of the cache.
pub struct CacheUsage {
    /// The bytes in the memory cache.
    pub memory: u64,
    /// The bytes in the disk cache.
    pub disk: u64,
}

/// The claim to load one block of a segment.
struct BlockClaim {
    block: u32,
    claim: Claim,
}

/// The work of one read-ahead load.
struct ReadAheadPlan {
    segment: Arc<CachedSegment>,
    /// The blocks to load.
    claims: Vec<BlockClaim>,
    /// The plain blocks that are already on disk, and only need to be brought into the page cache.
    on_disk: Vec<CacheFile>,
}

/// The cache of segment blocks and `.meta` objects, which downloads them on a miss.
pub struct Cache {
    memory: Arc<MemoryCache>,
    disk: Option<DiskCache>,
    /// The reason why the disk cache could not be opened.
    open_error: Option<String>,
    on_demand_slots: Semaphore,
    read_ahead_slots: Arc<Semaphore>,
    rate_limited_read_ahead_slots: Arc<Semaphore>,
    hedgers: Hedgers,
    control: Arc<Control>,
    /// The metrics in which hits, misses and read errors are counted.
    pub metrics: Arc<Metrics>,
}

impl Cache {
    /// Opens the cache. It has no disk cache if `directory` is `None` or cannot be used.
    pub async fn open(
        settings: &CacheSettings,
        directory: Option<PathBuf>,
        control: Arc<Control>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let mut disk = None;
        let mut open_error = None;
        if let Some(directory) = directory {
            match DiskCache::open(&directory, settings.disk).await {
                Ok(opened) => disk = (settings.disk > 0).then_some(opened),
                Err(error) => {
                    tracing::warn!(
                        directory = %directory.display(),
                        %error,
                        "cannot open the disk cache; continuing without it"
                    );
                    open_error = (settings.disk > 0).then(|| error.to_string());
                }
            }
        }
        Arc::new(Self {
            memory: Arc::new(MemoryCache::new(settings.memory)),
            disk,
            open_error,
            on_demand_slots: Semaphore::new(MAX_ON_DEMAND_DOWNLOADS),
            read_ahead_slots: Arc::new(Semaphore::new(MAX_READ_AHEAD_LOADS)),
            rate_limited_read_ahead_slots: Arc::new(Semaphore::new(MAX_RATE_LIMITED_READ_AHEAD_LOADS)),
            hedgers: Hedgers::default(),
            control,
            metrics,
        })
    }

    /// Returns the reason why the disk cache could not be opened, or why the latest write to it failed.
    pub fn disk_error(&self) -> Option<String> {
        self.disk.as_ref().map_or(self.open_error.clone(), DiskCache::write_error)
    }

    /// Returns how many bytes all readers together can load ahead without those blocks being evicted before use.
    pub fn read_ahead_budget(&self) -> u64 {
        // The limit is 7/8 of `cache.memory`, so this is 5/8 of that setting.
        self.memory.limit / 7 * 5
    }

    /// Writes a block from memory to the disk cache, because another reader is likely to need it after its eviction.
    ///
    /// The disk cache holds blocks as they are stored, and memory has that form only for a plain segment.
    pub fn keep_on_disk(&self, CachedSegment { meta, .. }: &CachedSegment, block: u32) {
        let key = Key::block(&meta.entry, block);
        if let Some(disk) = self.disk.as_ref().filter(|disk| meta.is_plain() && !disk.contains(&key))
            && let Some(Value::Block(block)) = self.memory.peek(&key)
        {
            disk.try_write(key, block.bytes);
        }
    }

    /// Returns the number of bytes in each tier.
    pub fn usage(&self) -> CacheUsage {
        CacheUsage { memory: self.memory.bytes(), disk: self.disk.as_ref().map_or(0, DiskCache::bytes) }
    }

    /// Returns a segment copy with its `.meta`, which is loaded on a miss.
    pub async fn segment(self: &Arc<Self>, partition: &Arc<Partition>, entry: &Entry) -> Result<Arc<CachedSegment>> {
        let load = |claim: Claim| {
            let cache = self.clone();
            let partition = partition.clone();
            let entry = *entry;
            tokio::spawn(async move { cache.load_segment(&partition, entry, claim).await });
        };
        match self.get(Key::meta(entry), load).await? {
            Value::Segment(segment) => Ok(segment),
            Value::Block(_) => bail!(Unavailable, "the cache has a block under the key of a .meta"),
        }
    }

    /// Returns the first of `blocks`. On a miss, the other blocks are loaded in the same request.
    pub async fn block(self: &Arc<Self>, segment: &Arc<CachedSegment>, blocks: Range<u32>) -> Result<Bytes> {
        let load = |claim| {
            let mut claims = vec![BlockClaim { block: blocks.start, claim }];
            claims.extend(self.claim_missing(segment, blocks.start + 1..blocks.end));
            tokio::spawn(self.clone().load_blocks(segment.clone(), claims, LoadKind::OnDemand));
        };
        let key = Key::block(&segment.meta.entry, blocks.start);
        let is_cached = self.memory.contains(&key) || self.disk_with(&key).is_some();
        self.metrics.record_cache_reads(&segment.partition.topic, is_cached.into(), (!is_cached).into());
        match self.get(key, load).await? {
            Value::Block(block) => Ok(block.bytes),
            Value::Segment(_) => bail!(Unavailable, "the cache has a .meta under the key of a block"),
        }
    }

    /// Starts to load blocks in the background. Returns false, and loads nothing, if too many such loads are running.
    pub fn read_ahead(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        entry: Entry,
        blocks: Range<u32>,
        load_kind: LoadKind,
    ) -> bool {
        let has_topic_limit =
            RateLimits { sidecar: 0, ..self.control.download_limits(&partition.id.topic) } != RateLimits::NONE;
        let slots = if has_topic_limit { &self.rate_limited_read_ahead_slots } else { &self.read_ahead_slots };
        let Ok(slot) = slots.clone().try_acquire_owned() else { return false };
        // Claim the blocks now if the `.meta` is cached, before a reader requests them one at a time.
        let planned = self.memory.get(Key::meta(&entry)).and_then(|value| match value {
            Value::Segment(segment) => Some(self.plan(segment, blocks.clone())),
            Value::Block(_) => None,
        });
        let cache = self.clone();
        let partition = partition.clone();
        tokio::spawn(async move {
            let ReadAheadPlan { segment, claims, on_disk } = match planned {
                Some(plan) => plan,
                None => {
                    // The error can be dropped, because the reader gets it too when it reaches this segment.
                    let Ok(segment) = cache.segment(&partition, &entry).await else { return };
                    cache.plan(segment, blocks)
                }
            };
            cache.clone().load_blocks(segment, claims, load_kind).await;
            if let (Some(disk), false) = (&cache.disk, on_disk.is_empty()) {
                disk.prefetch(on_disk).await;
            }
            drop(slot);
        });
        true
    }

    /// Starts to copy those of the blocks into memory that read-ahead has left in the disk cache.
    pub fn load_from_disk(self: &Arc<Self>, segment: &Arc<CachedSegment>, blocks: Range<u32>) {
        let on_disk = blocks.filter(|block| self.disk_with(&Key::block(&segment.meta.entry, *block)).is_some());
        let claims = self.claim_missing(segment, on_disk);
        if !claims.is_empty() {
            tokio::spawn(self.clone().load_blocks(segment.clone(), claims, LoadKind::OnDemand));
        }
    }

    fn plan(&self, segment: Arc<CachedSegment>, blocks: Range<u32>) -> ReadAheadPlan {
        let meta = &segment.meta;
        let key = |block| Key::block(&meta.entry, block);
        let (on_disk, others): (Vec<u32>, _) =
            blocks.partition(|block| meta.is_plain() && self.disk_with(&key(*block)).is_some());
        let on_disk = on_disk
            .into_iter()
            .map(|block| CacheFile { key: key(block), length: meta.stored_length(block) as u64 })
            .collect();
        ReadAheadPlan { claims: self.claim_missing(&segment, others), on_disk, segment }
    }

    /// Returns the disk cache if it has the key.
    fn disk_with(&self, key: &Key) -> Option<&DiskCache> {
        self.disk.as_ref().filter(|disk| disk.contains(key))
    }

    /// Returns a cached value or waits for its load. Calls `load` if no load is running.
    async fn get(&self, key: Key, load: impl FnOnce(Claim)) -> Result<Value> {
        let pending = match self.memory.lookup(key) {
            Lookup::Cached(value) => return Ok(value),
            Lookup::Loading(pending) => pending,
            Lookup::Missing(claim) => {
                let pending = claim.pending();
                load(claim);
                pending
            }
        };
        pending.wait().await
    }

    fn claim_missing(&self, segment: &CachedSegment, blocks: impl IntoIterator<Item = u32>) -> Vec<BlockClaim> {
        let claim = |block| {
            Some(BlockClaim { block, claim: self.memory.claim_if_missing(Key::block(&segment.meta.entry, block))? })
        };
        blocks.into_iter().filter_map(claim).collect()
    }
}
