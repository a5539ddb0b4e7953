//! Caches a value that expires, such as a token, and renews it well before it does.

use std::time::{Duration, Instant};

use coldlog_common::error::Result;
use parking_lot::Mutex;

pub struct CredentialCache<T>(Mutex<Option<CachedValue<T>>>);

struct CachedValue<T> {
    value: T,
    obtained_at: Instant,
    lifetime: Duration,
}

impl<T> Default for CredentialCache<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> CredentialCache<T> {
    /// Returns the value, renewing it after half of its lifetime. If renewal fails, the old value is used until it
    /// expires.
    pub fn get(&self, obtain: impl FnOnce() -> Result<(T, Duration)>) -> Result<T> {
        let mut cached = self.0.lock();
        let obtained_at = Instant::now();
        if let Some(cached) = cached.as_ref().filter(|cached| cached.obtained_at.elapsed() < cached.lifetime / 2) {
            return Ok(cached.value.clone());
        }
        match (obtain(), cached.as_ref().filter(|cached| cached.obtained_at.elapsed() < cached.lifetime)) {
            (Ok((value, lifetime)), _) => Ok(cached.insert(CachedValue { value, obtained_at, lifetime }).value.clone()),
            (Err(error), Some(cached)) => {
                tracing::warn!(%error, "cannot renew credentials, which have not expired yet");
                Ok(cached.value.clone())
            }
            (Err(error), None) => Err(error),
        }
    }

    /// Discards the cached value, so that the next `get` obtains a new one.
    pub fn invalidate(&self) {
        *self.0.lock() = None;
    }
}
