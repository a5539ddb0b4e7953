//! Tracks the store requests that are currently slow, so that a timeout error can name the request that caused it.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use parking_lot::Mutex;

use crate::error::{Error, Kind};

static NEXT_ID: AtomicU64 = AtomicU64::new(0);
/// The requests by id. Ids increase, so the oldest request comes first.
static SLOW_REQUESTS: Mutex<BTreeMap<u64, SlowRequest>> = Mutex::new(BTreeMap::new());

/// A store request that is slow or is being retried.
pub struct SlowRequest {
    /// The store that the request goes to.
    pub store: String,
    /// A phrase that completes "the process was ...".
    pub description: String,
    /// The next step for the operator.
    pub advice: String,
}

/// A handle to one request in the list of slow requests. Dropping the handle removes the request from the list.
pub struct Registration(u64);

impl Registration {
    /// Allocates an id. The request appears in the list only after the first call of [`Self::update`].
    pub fn allocate() -> Self {
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }

    /// Lists the request, or replaces its description.
    pub fn update(&self, request: SlowRequest) {
        SLOW_REQUESTS.lock().insert(self.0, request);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        SLOW_REQUESTS.lock().remove(&self.0);
    }
}

/// Returns the error for a deadline that has passed. Call it before dropping the work that timed out, because dropping
/// the work removes its requests from the list.
///
/// The error names every slow store, because the work may be waiting for a request that another task started.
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
