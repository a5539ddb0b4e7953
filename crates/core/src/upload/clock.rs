//! An upload's age, which stands still while a limit holds it back: that is no stall.

use std::{future::Future, pin::pin, time::Duration};

use coldlog_common::{error::Result, runtime::within, units::LONGEST_TIMEOUT};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

pub struct Clock {
    began: Instant,
    /// In all, and since when it is being held now.
    held: Mutex<(Duration, Option<Instant>)>,
}

struct Held<'a>(&'a Clock);

impl Clock {
    pub fn start() -> Self {
        Self { began: Instant::now(), held: Mutex::default() }
    }

    pub fn age(&self) -> Duration {
        let (held, since) = *self.held.lock();
        (since.unwrap_or_else(Instant::now) - self.began).saturating_sub(held)
    }

    /// One call at a time.
    pub async fn stopped_for(&self, wait: impl Future<Output = ()>) {
        self.held.lock().1 = Some(Instant::now());
        let _held = Held(self);
        wait.await;
    }

    /// However it is held back, a copy has to end well inside `gc`'s grace period.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(within(LONGEST_TIMEOUT, coldlog_store::wait_out_throttling(work)));
        while let Some(left) = limit.checked_sub(self.age()).filter(|left| !left.is_zero()) {
            if let Ok(outcome) = timeout(left, &mut work).await {
                return outcome;
            }
        }
        Err(coldlog_common::slow_requests::timed_out(limit))
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let (held, since) = &mut *self.0.held.lock();
        *held += since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    /// With a deadline of 10 minutes.
    async fn ends_well(minutes_held: u64, minutes_working: u64) -> bool {
        let clock = Clock::start();
        let work = async {
            clock.stopped_for(sleep(Duration::from_secs(60 * minutes_held))).await;
            sleep(Duration::from_secs(60 * minutes_working)).await;
            Ok(())
        };
        clock.within(Duration::from_secs(600), work).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn time_held_back_counts_only_towards_the_longest_deadline() {
        assert_eq!([ends_well(300, 9).await, ends_well(300, 11).await, ends_well(361, 0).await], [true, false, false]);
    }
}
