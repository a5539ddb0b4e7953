//! Caches a value that expires, such as a token, and renews it well before it does.

use std::time::{Duration, Instant};

use coldlog_common::error::Result;
use parking_lot::Mutex;

pub struct CredentialCache<T>(Mutex<Option<Held<T>>>);

struct Held<T> {
    value: T,
    since: Instant,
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
        let (mut held, since) = (self.0.lock(), Instant::now());
        if let Some(held) = held.as_ref().filter(|held| held.since.elapsed() < held.lifetime / 2) {
            return Ok(held.value.clone());
        }
        match (obtain(), held.as_ref().filter(|held| held.since.elapsed() < held.lifetime)) {
            (Ok((value, lifetime)), _) => Ok(held.insert(Held { value, since, lifetime }).value.clone()),
            (Err(error), Some(held)) => {
                tracing::warn!(%error, "cannot renew credentials, which have not expired yet");
                Ok(held.value.clone())
            }
            (Err(error), None) => Err(error),
        }
    }

    /// Discards the cached value, so that the next `get` obtains a new one.
    pub fn end(&self) {
        *self.0.lock() = None;
    }
}
