//! Rate-limited logging, for messages that clients can trigger repeatedly. Each kind of message has its own limit.

use std::{collections::BTreeMap, fmt::Display, num::NonZeroUsize, panic::Location, sync::LazyLock, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

const WARNING_INTERVAL: Duration = Duration::from_secs(1);
const DATA_LOSS_INTERVAL: Duration = Duration::from_secs(60);
/// The number of distinct data loss messages that are remembered. Forgetting one only means that it may be logged again
/// sooner.
const REMEMBERED_MESSAGES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Logs a warning, at most once a second for each call site. Further calls within that second log at debug level.
#[track_caller]
pub fn warn_throttled(message: impl Display) {
    static LAST_LOGGED: Mutex<BTreeMap<&Location, Option<Instant>>> = Mutex::new(BTreeMap::new());
    let call_site = Location::caller();
    if mark_if_due(LAST_LOGGED.lock().entry(call_site).or_default(), WARNING_INTERVAL) {
        tracing::warn!("{message}");
    } else {
        tracing::debug!("{message}");
    }
}

/// Logs an error about damaged, missing or unreadable data, unless the same text was logged in the last minute.
pub fn log_data_loss(message: impl Display) {
    static LAST_LOGGED: LazyLock<Mutex<LruCache<String, Option<Instant>>>> =
        LazyLock::new(|| Mutex::new(LruCache::new(REMEMBERED_MESSAGES)));
    let message = message.to_string();
    if mark_if_due(LAST_LOGGED.lock().get_or_insert_mut(message.clone(), || None), DATA_LOSS_INTERVAL) {
        tracing::error!("{message}");
    }
}

/// Returns true, and updates `last_logged`, if the interval has passed.
fn mark_if_due(last_logged: &mut Option<Instant>, interval: Duration) -> bool {
    let is_due = last_logged.is_none_or(|last| last.elapsed() >= interval);
    if is_due {
        *last_logged = Some(Instant::now());
    }
    is_due
}
