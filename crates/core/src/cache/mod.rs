//! What is near: checked blocks and `.meta`s in memory and on disk, loaded from the store on a miss.
//!
//! A load belongs to the cache. It goes on when its caller leaves, and everyone who wants a piece shares one load.
//! A missing object is `NotFound` here; only the index can say whether that is a deletion or a loss.

mod disk;
mod hedge;
mod key;
mod load;
mod lru;
mod memory;
mod rate_limit;

use std::{ops::Range, path::PathBuf, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::{Result, bail};
use coldlog_format::{
    kafka::PartitionId,
    segment::{Entry, Meta, Transactions},
};
use tokio::sync::{Mutex, Semaphore};

use self::{
    disk::{CacheFile, DiskTier},
    hedge::Hedger,
    key::Key,
    load::LoadKind,
    memory::{Claim, Lookup, MemoryTier, Value},
};
use crate::{
    control::{Control, Limits},
    index::Archive,
    metrics::Metrics,
};

/// Downloads that readers wait for. Read-ahead has its own slots, so it never stands in their way.
const MAX_ON_DEMAND_DOWNLOADS: usize = 128;
const MAX_READ_AHEAD_LOADS: usize = 32;
/// For topics with a limit of their own, whose slow loads would otherwise take all the others.
const MAX_RATE_LIMITED_READ_AHEAD_LOADS: usize = 16;
/// Those loads can keep no more than this moving, and it should still be in the page cache when it is read.
const MAX_READ_AHEAD_ON_DISK: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub struct CacheSettings {
    pub memory: u64,
    pub disk: u64,
}

/// How a reader takes its blocks.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Bytes,
    /// From the disk tier by itself, so what is read ahead for it need not be in memory.
    Files,
}

/// A file of the disk tier with the broker's own bytes. Whoever reads it has to check it.
pub struct BlockFile {
    pub block: u32,
    pub length: usize,
    pub crc32c: u32,
    pub path: String,
}

/// One copy of a segment, ready to read.
pub struct Segment {
    pub meta: Meta,
    /// The transactions before some offset, for a reader whose lineage leaves the segment there.
    pub transactions_before: Mutex<Option<TransactionsBefore>>,
    partition: PartitionId,
    log_key: String,
}

pub struct TransactionsBefore {
    pub end: i64,
    pub transactions: Arc<Transactions>,
}

pub struct CacheUsage {
    pub memory: u64,
    pub disk: u64,
}

struct BlockClaim {
    block: u32,
    claim: Claim,
}

/// One load of read-ahead.
struct ReadAheadPlan {
    segment: Arc<Segment>,
    delivery: Delivery,
    claims: Vec<BlockClaim>,
    /// With their lengths.
    on_disk: Vec<CacheFile>,
}

pub struct Cache {
    archive: Arc<Archive>,
    memory: Arc<MemoryTier>,
    disk: Option<DiskTier>,
    on_demand_slots: Semaphore,
    read_ahead_slots: Arc<Semaphore>,
    rate_limited_read_ahead_slots: Arc<Semaphore>,
    hedger: Hedger,
    control: Arc<Control>,
    pub metrics: Arc<Metrics>,
}

impl Cache {
    /// With no directory, or one that cannot be used, there is no disk tier.
    pub async fn open(
        archive: Arc<Archive>,
        settings: &CacheSettings,
        directory: Option<PathBuf>,
        control: Arc<Control>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let mut disk = None;
        if let Some(directory) = directory {
            match DiskTier::open(&directory, settings.disk).await {
                Ok(opened) => disk = (settings.disk > 0).then_some(opened),
                Err(error) => tracing::warn!(directory = %directory.display(), %error, "going on with no disk cache"),
            }
        }
        Arc::new(Self {
            archive,
            memory: Arc::new(MemoryTier::new(settings.memory)),
            disk,
            on_demand_slots: Semaphore::new(MAX_ON_DEMAND_DOWNLOADS),
            read_ahead_slots: Arc::new(Semaphore::new(MAX_READ_AHEAD_LOADS)),
            rate_limited_read_ahead_slots: Arc::new(Semaphore::new(MAX_RATE_LIMITED_READ_AHEAD_LOADS)),
            hedger: Hedger::default(),
            control,
            metrics,
        })
    }

    /// How much all readers together may have read ahead, and still find it.
    pub fn read_ahead_budget(&self, delivery: Delivery) -> u64 {
        let in_memory = self.memory.limit / 7 * 4;
        let disk = self.disk.as_ref().filter(|_| delivery == Delivery::Files);
        disk.map_or(0, DiskTier::read_ahead_budget).min(MAX_READ_AHEAD_ON_DISK).max(in_memory)
    }

    /// Only where the disk has more room for it, or blocks would evict each other there before they are read.
    fn bypasses_memory(&self, delivery: Delivery) -> bool {
        self.read_ahead_budget(delivery) > self.read_ahead_budget(Delivery::Bytes)
    }

    /// `Files` only where files can serve.
    pub fn supported_delivery(&self, segment: &Segment, requested: Delivery) -> Delivery {
        if self.disk.is_some() && segment.meta.is_plain() { requested } else { Delivery::Bytes }
    }

    /// None unless the block is on disk, as the broker wrote it.
    pub fn block_file(&self, Segment { meta, .. }: &Segment, block: u32) -> Option<BlockFile> {
        let path = self.disk.as_ref().filter(|_| meta.is_plain())?.share_path(&Key::block(&meta.entry, block))?;
        Some(BlockFile { block, length: meta.stored_length(block), crc32c: meta.stored_checksum(block), path })
    }

    /// In memory and on disk.
    pub fn bytes(&self) -> CacheUsage {
        CacheUsage { memory: self.memory.bytes(), disk: self.disk.as_ref().map_or(0, DiskTier::bytes) }
    }

    pub async fn segment(self: &Arc<Self>, partition: &PartitionId, entry: &Entry) -> Result<Arc<Segment>> {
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

    /// The first of `blocks`. On a miss, the rest come in the same request.
    pub async fn block(self: &Arc<Self>, segment: &Arc<Segment>, blocks: Range<u32>) -> Result<Bytes> {
        let load = |claim| {
            let mut claims = vec![BlockClaim { block: blocks.start, claim }];
            claims.extend(self.claim_missing(segment, blocks.start + 1..blocks.end));
            tokio::spawn(self.clone().load_blocks(segment.clone(), claims, LoadKind::OnDemand));
        };
        let key = Key::block(&segment.meta.entry, blocks.start);
        let is_cached = self.memory.contains(&key) || self.disk.as_ref().is_some_and(|disk| disk.contains(&key));
        self.metrics.note_blocks(&segment.partition.topic, is_cached.into(), (!is_cached).into());
        match self.get(key, load).await? {
            Value::Block(block) => Ok(block),
            Value::Segment(_) => bail!(Unavailable, "the cache has a .meta under the key of a block"),
        }
    }

    /// Starts to load blocks that nobody waits for yet. False if too many such loads are running.
    pub fn read_ahead(
        self: &Arc<Self>,
        partition: &PartitionId,
        entry: Entry,
        blocks: Range<u32>,
        delivery: Delivery,
    ) -> bool {
        let has_topic_limit = Limits { sidecar: 0, ..self.control.download_limits(&partition.topic) } != Limits::NONE;
        let slots = if has_topic_limit { &self.rate_limited_read_ahead_slots } else { &self.read_ahead_slots };
        let Ok(slot) = slots.clone().try_acquire_owned() else { return false };
        // Where it can, it claims at once, before a reader takes the blocks one request at a time.
        let planned = self.memory.get(Key::meta(&entry)).and_then(|value| match value {
            Value::Segment(segment) => Some(self.plan(segment, blocks.clone(), delivery)),
            Value::Block(_) => None,
        });
        let cache = self.clone();
        let partition = partition.clone();
        tokio::spawn(async move {
            let ReadAheadPlan { segment, delivery, claims, on_disk } = match planned {
                Some(plan) => plan,
                None => {
                    // The reader that gets there will meet the error itself.
                    let Ok(segment) = cache.segment(&partition, &entry).await else { return };
                    cache.plan(segment, blocks, delivery)
                }
            };
            cache.clone().load_blocks(segment, claims, LoadKind::ReadAhead(delivery)).await;
            if let (Some(disk), false) = (&cache.disk, on_disk.is_empty()) {
                disk.prefetch(on_disk).await;
            }
            drop(slot);
        });
        true
    }

    fn plan(&self, segment: Arc<Segment>, blocks: Range<u32>, requested: Delivery) -> ReadAheadPlan {
        let delivery = self.supported_delivery(&segment, requested);
        let meta = &segment.meta;
        let key = |block| Key::block(&meta.entry, block);
        let disk = self.disk.as_ref().filter(|_| delivery == Delivery::Files);
        let (on_disk, others): (Vec<u32>, _) =
            blocks.partition(|block| disk.is_some_and(|disk| disk.contains(&key(*block))));
        let on_disk = on_disk
            .into_iter()
            .map(|block| CacheFile { key: key(block), length: meta.stored_length(block) as u64 })
            .collect();
        ReadAheadPlan { claims: self.claim_missing(&segment, others), on_disk, delivery, segment }
    }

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

    fn claim_missing(&self, segment: &Segment, blocks: impl IntoIterator<Item = u32>) -> Vec<BlockClaim> {
        let claim = |block| {
            Some(BlockClaim { block, claim: self.memory.claim_if_missing(Key::block(&segment.meta.entry, block))? })
        };
        blocks.into_iter().filter_map(claim).collect()
    }
}
