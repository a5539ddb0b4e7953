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
mod throttle;

use std::{ops::Range, path::PathBuf, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::{Result, bail};
use coldlog_format::{
    kafka::PartitionId,
    segment::{Entry, Meta, Transactions},
};
use tokio::sync::{Mutex, Semaphore};

use self::{
    disk::Disk,
    hedge::Hedge,
    key::Key,
    load::Urgency,
    memory::{Claim, Lookup, Memory, Value},
};
use crate::{
    control::{Control, Limits},
    index::Archive,
    metrics::Metrics,
};

/// Downloads that readers wait for. Read-ahead has its own slots, so it never stands in their way.
const WANTED_DOWNLOADS: usize = 128;
const READ_AHEAD_LOADS: usize = 32;
/// For topics with a limit of their own, whose slow loads would otherwise take all the others.
const LIMITED_READ_AHEAD_LOADS: usize = 16;
/// Those loads can keep no more than this moving, and it should still be in the page cache when it is read.
const MOST_AHEAD_ON_DISK: u64 = 1 << 30;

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
    pub transactions_before: Mutex<Option<(i64, Arc<Transactions>)>>,
    partition: PartitionId,
    log_key: String,
}

/// One load of read-ahead.
struct Plan {
    segment: Arc<Segment>,
    delivery: Delivery,
    claims: Vec<(u32, Claim)>,
    /// With their lengths.
    on_disk: Vec<(Key, u64)>,
}

pub struct Cache {
    archive: Arc<Archive>,
    memory: Arc<Memory>,
    disk: Option<Disk>,
    wanted_slots: Semaphore,
    read_ahead_slots: Arc<Semaphore>,
    limited_read_ahead_slots: Arc<Semaphore>,
    hedge: Hedge,
    control: Arc<Control>,
    pub metrics: Arc<Metrics>,
}

impl Cache {
    /// With no folder, or one that cannot be used, there is no disk tier.
    pub async fn open(
        archive: Arc<Archive>,
        settings: &CacheSettings,
        folder: Option<PathBuf>,
        control: Arc<Control>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let mut disk = None;
        if let Some(folder) = folder {
            match Disk::open(&folder, settings.disk).await {
                Ok(opened) => disk = (settings.disk > 0).then_some(opened),
                Err(error) => tracing::warn!(folder = %folder.display(), %error, "going on with no disk cache"),
            }
        }
        Arc::new(Self {
            archive,
            memory: Arc::new(Memory::new(settings.memory)),
            disk,
            wanted_slots: Semaphore::new(WANTED_DOWNLOADS),
            read_ahead_slots: Arc::new(Semaphore::new(READ_AHEAD_LOADS)),
            limited_read_ahead_slots: Arc::new(Semaphore::new(LIMITED_READ_AHEAD_LOADS)),
            hedge: Hedge::default(),
            control,
            metrics,
        })
    }

    /// How much all readers together may have read ahead, and still find it.
    pub fn room_ahead(&self, delivery: Delivery) -> u64 {
        let in_memory = self.memory.limit / 7 * 4;
        let disk = self.disk.as_ref().filter(|_| delivery == Delivery::Files);
        disk.map_or(0, Disk::room_ahead).min(MOST_AHEAD_ON_DISK).max(in_memory)
    }

    /// Only where the disk has more room for it, or blocks would evict each other there before they are read.
    fn bypasses_memory(&self, delivery: Delivery) -> bool {
        self.room_ahead(delivery) > self.room_ahead(Delivery::Bytes)
    }

    /// `Files` only where files can serve.
    pub fn delivery(&self, segment: &Segment, asked: Delivery) -> Delivery {
        if self.disk.is_some() && segment.meta.is_plain() { asked } else { Delivery::Bytes }
    }

    /// None unless the block is on disk, as the broker wrote it.
    pub fn file(&self, Segment { meta, .. }: &Segment, block: u32) -> Option<BlockFile> {
        let path = self.disk.as_ref().filter(|_| meta.is_plain())?.lend(&Key::block(&meta.entry, block))?;
        Some(BlockFile { block, length: meta.stored_length(block), crc32c: meta.stored_checksum(block), path })
    }

    /// In memory and on disk.
    pub fn bytes(&self) -> (u64, u64) {
        (self.memory.bytes(), self.disk.as_ref().map_or(0, Disk::bytes))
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
            Value::Block(_) => bail!(Unavailable, "the cache holds a block under the key of a .meta"),
        }
    }

    /// The first of `blocks`. On a miss, the rest come in the same request.
    pub async fn block(self: &Arc<Self>, segment: &Arc<Segment>, blocks: Range<u32>) -> Result<Bytes> {
        let load = |claim| {
            let mut claims = vec![(blocks.start, claim)];
            claims.extend(self.claim_missing(segment, blocks.start + 1..blocks.end));
            tokio::spawn(self.clone().load_blocks(segment.clone(), claims, Urgency::Wanted));
        };
        let key = Key::block(&segment.meta.entry, blocks.start);
        let is_near = self.memory.holds(&key) || self.disk.as_ref().is_some_and(|disk| disk.holds(&key));
        self.metrics.note_blocks(&segment.partition.topic, is_near.into(), (!is_near).into());
        match self.get(key, load).await? {
            Value::Block(block) => Ok(block),
            Value::Segment(_) => bail!(Unavailable, "the cache holds a .meta under the key of a block"),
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
        let has_own_limit = Limits { sidecar: 0, ..self.control.download_limits(&partition.topic) } != Limits::NONE;
        let slots = if has_own_limit { &self.limited_read_ahead_slots } else { &self.read_ahead_slots };
        let Ok(slot) = slots.clone().try_acquire_owned() else { return false };
        // Where it can, it claims at once, before a reader takes the blocks one request at a time.
        let planned = self.memory.held(Key::meta(&entry)).and_then(|value| match value {
            Value::Segment(segment) => Some(self.plan(segment, blocks.clone(), delivery)),
            Value::Block(_) => None,
        });
        let cache = self.clone();
        let partition = partition.clone();
        tokio::spawn(async move {
            let Plan { segment, delivery, claims, on_disk } = match planned {
                Some(plan) => plan,
                None => {
                    // The reader that gets there will meet the error itself.
                    let Ok(segment) = cache.segment(&partition, &entry).await else { return };
                    cache.plan(segment, blocks, delivery)
                }
            };
            cache.clone().load_blocks(segment, claims, Urgency::ReadAhead(delivery)).await;
            if let (Some(disk), false) = (&cache.disk, on_disk.is_empty()) {
                disk.prefetch(on_disk).await;
            }
            drop(slot);
        });
        true
    }

    fn plan(&self, segment: Arc<Segment>, blocks: Range<u32>, asked: Delivery) -> Plan {
        let delivery = self.delivery(&segment, asked);
        let meta = &segment.meta;
        let key = |block| Key::block(&meta.entry, block);
        let disk = self.disk.as_ref().filter(|_| delivery == Delivery::Files);
        let (on_disk, others): (Vec<u32>, _) =
            blocks.partition(|block| disk.is_some_and(|disk| disk.holds(&key(*block))));
        let on_disk = on_disk.into_iter().map(|block| (key(block), meta.stored_length(block) as u64)).collect();
        Plan { claims: self.claim_missing(&segment, others), on_disk, delivery, segment }
    }

    async fn get(&self, key: Key, load: impl FnOnce(Claim)) -> Result<Value> {
        let pending = match self.memory.lookup(key) {
            Lookup::Held(value) => return Ok(value),
            Lookup::Loading(pending) => pending,
            Lookup::Missing(claim) => {
                let pending = claim.pending();
                load(claim);
                pending
            }
        };
        pending.wait().await
    }

    fn claim_missing(&self, segment: &Segment, blocks: impl IntoIterator<Item = u32>) -> Vec<(u32, Claim)> {
        let claim = |block| Some((block, self.memory.claim_if_missing(Key::block(&segment.meta.entry, block))?));
        blocks.into_iter().filter_map(claim).collect()
    }
}
