//! Asks the store a second time when its answer is late, since a slow request is mostly bad luck.

use std::{
    pin::pin,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use coldlog_common::error::Result;
use futures::future::{Either, select};

/// Beyond what a cloud's store takes for 99 requests in 100, and half of what Kafka waits for a remote fetch.
const LATE: Duration = Duration::from_millis(250);
/// So that a store which is slow because it is overloaded gets little more to do.
const REQUESTS_A_HEDGE: u32 = 20;
const MOST_SAVED: u32 = 5 * REQUESTS_A_HEDGE;

#[derive(Default)]
pub struct Hedge {
    saved: AtomicU32,
}

impl Hedge {
    /// The first good answer. The first try's failure is final, as it is with no second.
    pub async fn ask<T, F: Future<Output = Result<T>>>(&self, request: impl Fn() -> F) -> Result<T> {
        let _at_the_most = self.saved.fetch_update(Relaxed, Relaxed, |saved| (saved < MOST_SAVED).then_some(saved + 1));
        let second = async {
            tokio::time::sleep(LATE).await;
            self.saved.fetch_update(Relaxed, Relaxed, |saved| saved.checked_sub(REQUESTS_A_HEDGE)).ok()?;
            request().await.ok()
        };
        match select(pin!(request()), pin!(second)).await {
            Either::Left((answer, _)) => answer,
            Either::Right((Some(answer), _)) => Ok(answer),
            Either::Right((None, first)) => first.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use coldlog_common::error::bail;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Each try takes its time in ms, and fails if that is odd. Gives the time in all, and the number of tries.
    async fn ask(hedge: &Hedge, times: [u64; 2]) -> Result<(u128, u32)> {
        let start = Instant::now();
        let tries = AtomicU32::new(0);
        let request = || async {
            let time = times[tries.fetch_add(1, Relaxed) as usize];
            sleep(Duration::from_millis(time)).await;
            if time % 2 == 1 { bail!(Unavailable, "{time}") } else { Ok(()) }
        };
        hedge.ask(request).await?;
        Ok((start.elapsed().as_millis(), tries.into_inner()))
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_good_answer_wins() {
        let hedge = Hedge { saved: MOST_SAVED.into() };
        assert_eq!(ask(&hedge, [200, 0]).await.unwrap(), (200, 1));
        assert_eq!(ask(&hedge, [2000, 30]).await.unwrap(), (280, 2));
        assert_eq!(ask(&hedge, [300, 2000]).await.unwrap(), (300, 2));
        assert_eq!(ask(&hedge, [2000, 31]).await.unwrap(), (2000, 2));
        assert_eq!(ask(&hedge, [2001, 31]).await.unwrap_err().to_string(), "2001");
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_is_always_slow_gets_one_more_request_in_twenty() {
        let hedge = Hedge::default();
        let mut tries = 0;
        for _ in 0..200 {
            tries += ask(&hedge, [1000, 1000]).await.unwrap().1;
        }
        assert_eq!(tries, 210);
    }
}
