//! Measures the age of an upload. Time spent waiting for a rate limit is excluded, because such an upload is not
//! stalled.

use std::{future::Future, pin::pin, time::Duration};

use coldlog_common::{error::Result, runtime::with_timeout, units::MAX_TIMEOUT};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// A stopwatch that can be paused.
pub struct UploadTimer {
    started: Instant,
    pauses: Mutex<Pauses>,
}

#[derive(Clone, Copy, Default)]
struct Pauses {
    /// The total length of the pauses that have ended.
    total: Duration,
    /// The start of the current pause.
    since: Option<Instant>,
}

/// Ends the current pause when it is dropped.
struct PauseGuard<'a>(&'a UploadTimer);

impl UploadTimer {
    pub fn start() -> Self {
        Self { started: Instant::now(), pauses: Mutex::default() }
    }

    /// Returns the time since the start, without the pauses.
    pub fn age(&self) -> Duration {
        let Pauses { total, since } = *self.pauses.lock();
        (since.unwrap_or_else(Instant::now) - self.started).saturating_sub(total)
    }

    /// Pauses the timer until `wait` completes. Calls must not overlap.
    pub async fn pause_during(&self, wait: impl Future<Output = ()>) {
        self.pauses.lock().since = Some(Instant::now());
        let _pause = PauseGuard(self);
        wait.await;
    }

    /// Runs `work` until the timer's age reaches `limit`.
    ///
    /// A second deadline, `MAX_TIMEOUT`, also counts the time for which the timer is paused, because an upload must end
    /// well within `gc`'s grace period.
    pub async fn with_deadline<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(with_timeout(MAX_TIMEOUT, coldlog_store::wait_out_throttling(work)));
        while let Some(remaining) = limit.checked_sub(self.age()).filter(|remaining| !remaining.is_zero()) {
            if let Ok(outcome) = timeout(remaining, &mut work).await {
                return outcome;
            }
        }
        Err(coldlog_common::slow_requests::timed_out(limit))
    }
}

impl Drop for PauseGuard<'_> {
    fn drop(&mut self) {
        let Pauses { total, since } = &mut *self.0.pauses.lock();
        *total += since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    /// Returns true if an upload that waits and then works for these times meets a deadline of 10 minutes.
    async fn meets_deadline(minutes_paused: u64, minutes_working: u64) -> bool {
        let timer = UploadTimer::start();
        let work = async {
            timer.pause_during(sleep(Duration::from_secs(60 * minutes_paused))).await;
            sleep(Duration::from_secs(60 * minutes_working)).await;
            Ok(())
        };
        timer.with_deadline(Duration::from_secs(600), work).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn paused_time_counts_only_towards_the_fixed_deadline() {
        assert_eq!(
            [meets_deadline(300, 9).await, meets_deadline(300, 11).await, meets_deadline(361, 0).await],
            [true, false, false]
        );
    }
}
