//! Log lines that clients can cause again and again. No kind of line uses up the allowance of another.

use std::{
    collections::BTreeMap,
    fmt::Display,
    num::NonZeroUsize,
    panic::Location,
    sync::LazyLock,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;

const WARNING_INTERVAL: Duration = Duration::from_secs(1);
const DATA_LOSS_INTERVAL: Duration = Duration::from_secs(60);
/// A message that is forgotten early is only logged again sooner.
const REMEMBERED_MESSAGES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Logs a warning, at most once a second for each call site.
#[track_caller]
pub fn complain(message: impl Display) {
    static LAST_LOGGED: Mutex<BTreeMap<&Location, Option<Instant>>> = Mutex::new(BTreeMap::new());
    let call_site = Location::caller();
    if take_turn(LAST_LOGGED.lock().entry(call_site).or_default(), WARNING_INTERVAL) {
        tracing::warn!("{message}");
    } else {
        tracing::debug!("{message}");
    }
}

/// Logs an error about data that is damaged, missing or unreadable. Only an exact repeat within a minute is left out.
pub fn log_data_loss(message: impl Display) {
    static LAST_LOGGED: LazyLock<Mutex<LruCache<String, Option<Instant>>>> =
        LazyLock::new(|| Mutex::new(LruCache::new(REMEMBERED_MESSAGES)));
    let message = message.to_string();
    if take_turn(LAST_LOGGED.lock().get_or_insert_mut(message.clone(), || None), DATA_LOSS_INTERVAL) {
        tracing::error!("{message}");
    }
}

fn take_turn(last_logged: &mut Option<Instant>, interval: Duration) -> bool {
    let is_due = last_logged.is_none_or(|last| last.elapsed() >= interval);
    if is_due {
        *last_logged = Some(Instant::now());
    }
    is_due
}
