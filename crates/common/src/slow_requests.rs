//! The store requests that are slow at this moment, so that a caller's own deadline can say what it ran into.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use parking_lot::Mutex;

use crate::error::{Error, Kind};

static NEXT_ID: AtomicU64 = AtomicU64::new(0);
/// By id, so the oldest comes first.
static SLOW_REQUESTS: Mutex<BTreeMap<u64, SlowRequest>> = Mutex::new(BTreeMap::new());

pub struct SlowRequest {
    pub store: String,
    pub description: String,
    pub advice: String,
}

/// Keeps a request on the list until it is dropped.
pub struct Registration(u64);

impl Registration {
    pub fn allocate() -> Self {
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }

    pub fn update(&self, request: SlowRequest) {
        SLOW_REQUESTS.lock().insert(self.0, request);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        SLOW_REQUESTS.lock().remove(&self.0);
    }
}

/// The error for a deadline that has passed. Call it before dropping the work, which takes its requests off the list.
/// It names each slow store of the process, because the work may be waiting for a request that another task shares.
pub fn timed_out(limit: Duration) -> Error {
    let requests = SLOW_REQUESTS.lock();
    let mut oldest_by_store = BTreeMap::new();
    for request in requests.values() {
        oldest_by_store.entry(&request.store).or_insert(request.description.as_str());
    }
    let Some(oldest) = requests.values().next() else {
        return Error::new(Kind::TimedOut, format!("timed out after {limit:?}"));
    };
    let descriptions = oldest_by_store.into_values().collect::<Vec<_>>().join(", and ");
    let error = Error::new(Kind::TimedOut, format!("timed out after {limit:?}, while the process was {descriptions}"));
    error.with_advice(&oldest.advice)
}
