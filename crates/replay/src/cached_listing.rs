//! Caches the result of one store listing, and refreshes it in the background.
//!
//! Unlike a cache with a fixed expiry, it lets each caller choose the maximum age, serves the old value while the store
//! fails, and records when the value last changed.

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result},
    runtime::detached,
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// How long a caller waits for a refresh before it falls back on the old value.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(3);
/// The minimum time between two background refreshes.
const MIN_BACKGROUND_INTERVAL: Duration = Duration::from_secs(1);

type Refresh<T> = Shared<BoxFuture<'static, Result<T>>>;

/// The latest result of a listing. Only one refresh runs at a time, and it continues if its caller is cancelled.
pub struct CachedListing<T>(Mutex<ListingState<T>>);

struct ListingState<T> {
    value: Option<T>,
    /// When the latest refresh started, or `None` if the next caller must start one.
    started_at: Option<Instant>,
    /// When the refresh that produced `value` started.
    listed_at: Option<Instant>,
    changed_at: Option<Instant>,
    running: Option<Refresh<T>>,
}

impl<T: Clone + PartialEq + Send + Sync + 'static> CachedListing<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(ListingState {
            value: None,
            started_at: None,
            listed_at: None,
            changed_at: None,
            running: None,
        })))
    }

    /// Returns the cached value, whatever its age.
    pub fn cached(&self) -> Option<T> {
        self.0.lock().value.clone()
    }

    /// Returns when a refresh last produced a different value.
    pub fn changed_at(&self) -> Option<Instant> {
        self.0.lock().changed_at
    }

    /// Returns true if the value comes from a refresh that started after `moment`.
    pub fn is_listed_since(&self, moment: Option<Instant>) -> bool {
        self.0.lock().listed_at > moment
    }

    /// Starts a background refresh, unless the value comes from one that started after `moment`.
    pub fn refresh_since<F>(self: &Arc<Self>, moment: Option<Instant>, list: impl FnOnce() -> F)
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if !self.is_listed_since(moment) {
            self.refresh(MIN_BACKGROUND_INTERVAL, list);
        }
    }

    /// Starts a refresh if the last one is older than `max_age`. Returns the refresh that is running, if any.
    fn refresh<F>(self: &Arc<Self>, max_age: Duration, list: impl FnOnce() -> F) -> Option<Refresh<T>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut state = self.0.lock();
        let is_stale = state.value.is_none() || state.started_at.is_none_or(|started| started.elapsed() >= max_age);
        if state.running.is_none() && is_stale {
            let cache = self.clone();
            let started_at = Some(Instant::now());
            let listing = list();
            let running = detached(async move {
                let result = listing.await;
                let mut state = cache.0.lock();
                state.running = None;
                let value = result?;
                state.listed_at = started_at;
                if state.value.replace(value.clone()).is_some_and(|old| old != value) {
                    state.changed_at = Some(Instant::now());
                }
                Ok(value)
            });
            let running = running.boxed().shared();
            tokio::spawn(running.clone());
            state.started_at = started_at;
            state.running = Some(running);
        }
        state.running.clone()
    }

    /// Returns the value, after a refresh if it is older than `max_age`.
    ///
    /// If the refresh is slow or fails, this returns the old value, provided that `is_usable_when_stale` accepts that
    /// value. Otherwise it waits for the refresh to end, and returns its result.
    pub async fn get<F>(
        self: &Arc<Self>,
        max_age: Duration,
        list: impl Fn() -> F,
        is_usable_when_stale: fn(&T) -> bool,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut failure = None;
        if let Some(running) = self.refresh(max_age, &list) {
            let has_fallback = self.cached().as_ref().is_some_and(is_usable_when_stale);
            match timeout(if has_fallback { FALLBACK_TIMEOUT } else { Duration::MAX }, running).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => failure = Some(error),
                Err(_elapsed) => {}
            }
        }
        match (self.cached(), failure) {
            (Some(value), None) => Ok(value),
            (Some(value), Some(_)) if is_usable_when_stale(&value) => Ok(value),
            (_, failure) => {
                // Force the next caller to refresh. Otherwise the failed refresh's start time would make the old value
                // look fresh.
                self.0.lock().started_at = None;
                Err(failure.unwrap_or_else(|| Error::new(Kind::Unavailable, "the first listing has not finished yet")))
            }
        }
    }
}
