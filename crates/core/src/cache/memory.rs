//! The memory cache, and the table of running loads.
//!
//! One lock covers both, so each key is either cached, being loaded, or claimed by exactly one caller.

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
    CachedSegment,
    key::Key,
    lru::{SegmentedLru, Usage},
};

/// The overhead that is counted for each cached block.
const BOOKKEEPING_BYTES: u64 = 256;

#[derive(Clone)]
pub enum Value {
    Segment(Arc<CachedSegment>),
    Block(Block),
}

/// A block of the broker's original bytes.
#[derive(Clone)]
pub struct Block {
    pub bytes: Bytes,
    pub crc32c: u32,
}

/// The cached values and the running loads.
pub struct MemoryCache {
    /// The maximum total size of the cached values in bytes.
    pub limit: u64,
    state: Mutex<MemoryState>,
}

struct MemoryState {
    entries: SegmentedLru<Key, Value>,
    loading: HashMap<Key, PendingLoad>,
}

/// The result of looking up a key.
pub enum Lookup {
    Cached(Value),
    Loading(PendingLoad),
    /// The caller must load the value.
    Missing(Claim),
}

/// A handle for waiting on a running load.
#[derive(Clone)]
pub struct PendingLoad {
    outcome: Shared<oneshot::Receiver<Result<Value>>>,
    /// True once a reader has waited for the load, which gives the load priority under a rate limit. It stays set if
    /// the reader gives up, because Kafka retries its reads.
    is_awaited: Arc<AtomicBool>,
}

/// The obligation to load one value. Dropping it fails the waiters, and lets the next caller try again.
pub struct Claim {
    pub key: Key,
    memory: Arc<MemoryCache>,
    pending: PendingLoad,
    /// The channel to the waiters, or `None` once the claim is completed.
    outcome: Option<oneshot::Sender<Result<Value>>>,
}

impl MemoryCache {
    /// Creates the tier. An eighth of `budget` is reserved for blocks that are being downloaded or sent.
    pub fn new(budget: u64) -> Self {
        let limit = budget - budget / 8;
        Self {
            limit,
            state: Mutex::new(MemoryState { entries: SegmentedLru::new(limit, limit / 4), loading: HashMap::new() }),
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

    /// Returns a value without counting that as a use.
    pub fn peek(&self, key: &Key) -> Option<Value> {
        self.state.lock().entries.peek(key).cloned()
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.state.lock().entries.contains(key)
    }

    pub fn contains_or_is_loading(&self, key: &Key) -> bool {
        let state = self.state.lock();
        state.entries.contains(key) || state.loading.contains_key(key)
    }

    /// Claims the key unless it is cached or being loaded. Unlike a lookup, this does not count as a use.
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

    /// Passes the outcome to the waiters, and caches the value if the load succeeded and the value fits.
    pub fn complete(mut self, outcome: Result<Value>) {
        let mut evicted = Vec::new();
        {
            let mut state = self.memory.state.lock();
            state.loading.remove(&self.key);
            let (bytes, usage) = match &outcome {
                Ok(Value::Segment(segment)) => (segment.meta.memory_bytes as u64, Usage::Protected),
                Ok(Value::Block(block)) => {
                    let usage = if self.is_awaited() { Usage::Used } else { Usage::Unused };
                    (block.bytes.len() as u64 + BOOKKEEPING_BYTES, usage)
                }
                Err(_) => (u64::MAX, Usage::Unused),
            };
            if let (Ok(value), true) = (&outcome, bytes <= self.memory.limit) {
                // The evicted values are freed after the lock is released.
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
