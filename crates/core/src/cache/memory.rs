//! The memory tier, and the loads under way, under one lock: a piece is entries, on its way, or for the asker to load.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result};
use futures::{FutureExt, future::Shared};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    Segment,
    key::Key,
    lru::{SegmentedLru, Usage},
};

const BOOKKEEPING_BYTES: u64 = 256;

#[derive(Clone)]
pub enum Value {
    Segment(Arc<Segment>),
    Block(Bytes),
}

pub struct MemoryTier {
    pub limit: u64,
    state: Mutex<MemoryState>,
}

struct MemoryState {
    entries: SegmentedLru<Key, Value>,
    loading: HashMap<Key, PendingLoad>,
}

pub enum Lookup {
    Cached(Value),
    Loading(PendingLoad),
    Missing(Claim),
}

#[derive(Clone)]
pub struct PendingLoad {
    outcome: Shared<oneshot::Receiver<Result<Value>>>,
    /// It stays set when a reader gives up, since Kafka's comes back.
    is_awaited: Arc<AtomicBool>,
}

/// The duty to load a piece. Dropping it fails those who wait, and lets the next asker try.
pub struct Claim {
    pub key: Key,
    memory: Arc<MemoryTier>,
    pending: PendingLoad,
    /// Absent once it is settled.
    outcome: Option<oneshot::Sender<Result<Value>>>,
}

impl MemoryTier {
    /// An eighth of `budget` is left for the blocks that are on their way in or out.
    pub fn new(budget: u64) -> Self {
        let limit = budget - budget / 8;
        Self {
            limit,
            state: Mutex::new(MemoryState { entries: SegmentedLru::new(limit / 4), loading: HashMap::new() }),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.state.lock().entries.bytes()
    }

    pub fn lookup(self: &Arc<Self>, key: Key) -> Lookup {
        let mut state = self.state.lock();
        if let Some(value) = state.entries.get(&key) {
            return Lookup::Cached(value.clone());
        }
        match state.loading.get(&key) {
            Some(pending) => Lookup::Loading(pending.clone()),
            None => Lookup::Missing(self.new_claim(&mut state, key)),
        }
    }

    pub fn get(&self, key: Key) -> Option<Value> {
        self.state.lock().entries.get(&key).cloned()
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.state.lock().entries.contains(key)
    }

    /// Unlike a lookup, it does not count as a use.
    pub fn claim_if_missing(self: &Arc<Self>, key: Key) -> Option<Claim> {
        let mut state = self.state.lock();
        (!state.entries.contains(&key) && !state.loading.contains_key(&key)).then(|| self.new_claim(&mut state, key))
    }

    fn new_claim(self: &Arc<Self>, state: &mut MemoryState, key: Key) -> Claim {
        let (outcome, receiver) = oneshot::channel();
        let pending = PendingLoad { outcome: receiver.shared(), is_awaited: Arc::default() };
        state.loading.insert(key, pending.clone());
        Claim { key, memory: self.clone(), pending, outcome: Some(outcome) }
    }
}

impl PendingLoad {
    pub async fn wait(self) -> Result<Value> {
        self.is_awaited.store(true, Ordering::Relaxed);
        self.outcome.await.unwrap_or_else(|_| Err(Error::new(Kind::Unavailable, "the download was abandoned")))
    }
}

impl Claim {
    pub fn pending(&self) -> PendingLoad {
        self.pending.clone()
    }

    pub fn is_awaited(&self) -> bool {
        self.pending.is_awaited.load(Ordering::Relaxed)
    }

    /// For a block that its reader will take from the disk.
    pub fn complete_without_caching(mut self, block: Bytes) {
        self.memory.state.lock().loading.remove(&self.key);
        let _best_effort = self.outcome.take().map(|waiters| waiters.send(Ok(Value::Block(block))));
    }

    pub fn complete(mut self, outcome: Result<Value>) {
        let mut evicted = Vec::new();
        {
            let mut state = self.memory.state.lock();
            state.loading.remove(&self.key);
            let (bytes, usage) = match &outcome {
                Ok(Value::Segment(segment)) => (segment.meta.bytes as u64, Usage::Protected),
                Ok(Value::Block(block)) => (block.len() as u64 + BOOKKEEPING_BYTES, Usage::Unused),
                Err(_) => (u64::MAX, Usage::Unused),
            };
            if let (Ok(value), true) = (&outcome, bytes <= self.memory.limit) {
                // Freed once the lock is released.
                evicted.extend(std::iter::from_fn(|| state.entries.evict_above(self.memory.limit - bytes)));
                state.entries.insert(self.key, value.clone(), bytes, usage);
            }
        }
        let _best_effort = self.outcome.take().map(|waiters| waiters.send(outcome));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.outcome.is_some() {
            self.memory.state.lock().loading.remove(&self.key);
        }
    }
}
