//! Hedged requests: a slow request to the store is sent a second time, because the delay is usually random.

use std::{
    collections::{HashMap, VecDeque},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use coldlog_common::error::Result;
use coldlog_format::segment::StoreId;
use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::time::Instant;

/// The longest delay before the second request, which is half of Kafka's wait for a remote fetch. It also applies until
/// enough latencies are known.
const MAX_DELAY: Duration = Duration::from_millis(250);
/// The shortest delay. Below it, a slow response is more likely due to this machine than to the store.
const MIN_DELAY: Duration = Duration::from_millis(50);
const MIN_LATENCIES: usize = 20;
const MAX_LATENCIES: usize = 200;
/// The cost of a second request. Each first request earns one credit, so at most one request in 20 is repeated, and an
/// overloaded store gets little extra load.
const CREDITS_PER_HEDGE: u32 = 20;
const MAX_CREDITS: u32 = 5 * CREDITS_PER_HEDGE;

/// One [`Hedger`] for each store, since their latencies differ.
#[derive(Default)]
pub struct Hedgers(Mutex<HashMap<StoreId, Arc<Hedger>>>);

impl Hedgers {
    pub fn of(&self, store: StoreId) -> Arc<Hedger> {
        self.0.lock().entry(store).or_default().clone()
    }
}

/// Sends hedged requests to one store within a budget.
#[derive(Default)]
pub struct Hedger {
    credits: AtomicU32,
    /// The latencies of the latest successful requests.
    latencies: Mutex<VecDeque<Duration>>,
}

impl Hedger {
    /// Returns the first successful response. A failure of the first request is final, as it would be without hedging.
    pub async fn send<T, F: Future<Output = Result<T>>>(&self, request: impl Fn() -> F) -> Result<T> {
        let started = Instant::now();
        // Each request earns one credit, up to the maximum.
        let _ = self.credits.fetch_update(Relaxed, Relaxed, |credits| (credits < MAX_CREDITS).then_some(credits + 1));
        let second = async {
            tokio::time::sleep(self.delay()).await;
            self.credits.fetch_update(Relaxed, Relaxed, |credits| credits.checked_sub(CREDITS_PER_HEDGE)).ok()?;
            request().await.ok()
        };
        let response = match select(pin!(request()), pin!(second)).await {
            Either::Left((response, _)) => response?,
            Either::Right((Some(response), _)) => response,
            Either::Right((None, first)) => first.await?,
        };
        let mut latencies = self.latencies.lock();
        latencies.truncate(MAX_LATENCIES - 1);
        latencies.push_front(started.elapsed());
        Ok(response)
    }

    /// Returns 1.5 times the 95th percentile latency. At the percentile itself, ordinary requests would use up the
    /// whole budget.
    fn delay(&self) -> Duration {
        let mut latencies = Vec::from(self.latencies.lock().clone());
        if latencies.len() < MIN_LATENCIES {
            return MAX_DELAY;
        }
        let rank = (latencies.len() - 1) * 95 / 100;
        let (_, percentile, _) = latencies.select_nth_unstable(rank);
        (*percentile * 3 / 2).clamp(MIN_DELAY, MAX_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use coldlog_common::error::bail;
    use tokio::time::sleep;

    use super::*;

    /// Sends requests that take the given milliseconds and fail if that is odd. Returns the total time and the
    /// attempts.
    async fn send(hedger: &Hedger, times: [u64; 2]) -> Result<(u128, u32)> {
        let start = Instant::now();
        let tries = AtomicU32::new(0);
        let request = || async {
            let time = times[tries.fetch_add(1, Relaxed) as usize];
            sleep(Duration::from_millis(time)).await;
            if time % 2 == 1 { bail!(Unavailable, "{time}") } else { Ok(()) }
        };
        hedger.send(request).await?;
        Ok((start.elapsed().as_millis(), tries.into_inner()))
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_successful_response_is_returned() {
        let hedger = Hedger { credits: MAX_CREDITS.into(), ..Hedger::default() };
        assert_eq!(send(&hedger, [200, 0]).await.unwrap(), (200, 1));
        assert_eq!(send(&hedger, [2000, 30]).await.unwrap(), (280, 2));
        assert_eq!(send(&hedger, [300, 2000]).await.unwrap(), (300, 2));
        assert_eq!(send(&hedger, [2000, 31]).await.unwrap(), (2000, 2));
        assert_eq!(send(&hedger, [2001, 31]).await.unwrap_err().to_string(), "2001");
    }

    #[tokio::test(start_paused = true)]
    async fn the_delay_follows_the_latency_of_the_store() {
        let hedger = Hedger::default();
        for (latency, delay) in [(2, 50), (60, 90), (400, 250), (40, 60)] {
            for _ in 0..MAX_LATENCIES {
                send(&hedger, [latency, latency]).await.unwrap();
            }
            hedger.credits.store(MAX_CREDITS, Relaxed);
            assert_eq!(send(&hedger, [2000, 10]).await.unwrap(), (delay + 10, 2));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_is_always_slow_gets_one_more_request_in_twenty() {
        let hedger = Hedger::default();
        let mut tries = 0;
        for _ in 0..200 {
            tries += send(&hedger, [1000, 1000]).await.unwrap().1;
        }
        assert_eq!(tries, 210);
    }
}
