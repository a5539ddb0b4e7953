//! The deadline and the retries of store requests. The SDKs' own are off.
//!
//! A request that fails gets four tries, so a store that is down is reported soon. A request that is throttled is
//! repeated with backoff for as long as four tries could have taken, or inside `wait_out_throttling` until its caller
//! gives up.

use std::{future::Future, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use coldlog_common::{
    error::{Error, Kind, Result},
    runtime,
    units::LONGEST_TIMEOUT,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::progress;

const TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Jitter makes a pause up to twice as long.
const LONGEST_THROTTLED_PAUSE: Duration = Duration::from_secs(10);

tokio::task_local! {
    static CALLER_HAS_DEADLINE: ();
}

/// Runs work whose caller enforces a deadline, such as a copy. Its requests do not give up on a throttling store.
pub fn wait_out_throttling<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CALLER_HAS_DEADLINE.scope((), work)
}

/// For work that runs in a task of its own because callers share it, such as a listing. That task gives up on
/// throttling at the usual time, and a caller inside `wait_out_throttling` then starts it again.
pub async fn repeat_if_throttled<T, F: Future<Output = Result<T>>>(mut shared_work: impl FnMut() -> F) -> Result<T> {
    if !caller_has_deadline() {
        return shared_work().await;
    }
    let mut backoff = Backoff::new(LONGEST_TIMEOUT);
    loop {
        match shared_work().await {
            Err(error) if error.is_throttled() => sleep(backoff.pause_after(&error).ok_or(error)?).await,
            outcome => return outcome,
        }
    }
}

fn caller_has_deadline() -> bool {
    CALLER_HAS_DEADLINE.try_with(|()| ()).is_ok()
}

#[derive(Clone, Copy, Debug)]
pub struct Patience {
    timeout: Duration,
}

impl Patience {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout }
    }

    /// Of one try.
    pub fn timeout(self) -> Duration {
        self.timeout
    }

    pub async fn once<T>(self, request: impl Future<Output = Result<T>>) -> Result<T> {
        progress::report_if_slow(self.try_once(request), || None).await
    }

    pub async fn retry<T, F: Future<Output = Result<T>>>(self, request: impl FnMut() -> F) -> Result<T> {
        self.retry_when(Error::is_transient, request).await
    }

    /// For a request that cannot be repeated after any other failure.
    pub async fn retry_only_throttling<T, F: Future<Output = Result<T>>>(
        self,
        request: impl FnMut() -> F,
    ) -> Result<T> {
        self.retry_when(Error::is_throttled, request).await
    }

    async fn retry_when<T, F: Future<Output = Result<T>>>(
        self,
        may_retry: fn(&Error) -> bool,
        mut request: impl FnMut() -> F,
    ) -> Result<T> {
        let last_error = Mutex::new(None);
        let tries = async {
            let mut backoff = self.backoff();
            loop {
                let error = match self.try_once(request()).await {
                    Err(error) if may_retry(&error) => error,
                    outcome => return outcome,
                };
                let Some(pause) = backoff.pause_after(&error) else { return Err(error) };
                tracing::debug!(%error, ?pause, "trying a store request again");
                *last_error.lock() = Some(error);
                sleep(pause).await;
            }
        };
        progress::report_if_slow(tries, || last_error.lock().clone()).await
    }

    /// For a caller that repeats a request itself.
    pub fn backoff(self) -> Backoff {
        Backoff::new(if caller_has_deadline() { LONGEST_TIMEOUT } else { self.timeout.saturating_mul(TRIES) })
    }

    async fn try_once<T>(self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let timed_out = |_| Err(Error::new(Kind::TimedOut, format!("timed out after {:?}", self.timeout)));
        timeout(self.timeout, request).await.unwrap_or_else(timed_out)
    }
}

/// The pauses between the tries of one request.
pub struct Backoff {
    began: Instant,
    throttling_limit: Duration,
    jitter_seed: u64,
    after_failure: ExponentialBackoff,
    after_throttling: ExponentialBackoff,
}

impl Backoff {
    fn new(throttling_limit: Duration) -> Self {
        let jitter_seed = runtime::random();
        Self {
            began: Instant::now(),
            throttling_limit,
            jitter_seed,
            after_failure: pauses_after_failure(jitter_seed),
            after_throttling: pauses(jitter_seed).with_max_delay(LONGEST_THROTTLED_PAUSE).without_max_times().build(),
        }
    }

    /// None if the request should not be tried again.
    pub fn pause_after(&mut self, error: &Error) -> Option<Duration> {
        if !error.is_throttled() {
            return self.after_failure.next().filter(|_| error.is_transient());
        }
        // The store is up, so the connections that it dropped under load are not counted against it.
        self.after_failure = pauses_after_failure(self.jitter_seed);
        let pause = self.after_throttling.next()?.max(error.retry_after().unwrap_or_default());
        (self.began.elapsed().saturating_add(pause) <= self.throttling_limit).then_some(pause)
    }
}

fn pauses(jitter_seed: u64) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_jitter().with_jitter_seed(jitter_seed)
}

fn pauses_after_failure(jitter_seed: u64) -> ExponentialBackoff {
    pauses(jitter_seed).with_factor(3.0).with_max_times(TRIES as usize - 1).build()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn throttled(retry_after: Option<Duration>) -> Error {
        Error::new(Kind::Unavailable, "slow down").throttled(retry_after)
    }

    /// Sends a request to a store that fails until the given time. Gives the outcome and the number of tries.
    async fn request(until: Instant, failure: impl Fn(u32) -> Error) -> (Result<()>, u32) {
        let mut tries = 0;
        let send = || {
            tries += 1;
            std::future::ready(if Instant::now() < until { Err(failure(tries)) } else { Ok(()) })
        };
        let outcome = Patience::new(MINUTE / 2).retry(send).await;
        (outcome, tries)
    }

    #[tokio::test(start_paused = true)]
    async fn a_minute_of_throttling_is_waited_out_with_few_requests() {
        let (outcome, tries) = request(Instant::now() + MINUTE, |_| throttled(None)).await;
        assert!(outcome.is_ok() && tries < 15, "{outcome:?} after {tries} tries");
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_caller_with_a_deadline_waits_for_over_two_minutes() {
        let began = Instant::now();
        let until = began + 14 * MINUTE;
        assert!(request(until, |_| throttled(None)).await.0.unwrap_err().is_throttled());
        assert!(began.elapsed() <= 2 * MINUTE);
        let with_dropped_connections =
            |tries| if tries % 3 == 0 { throttled(None) } else { Error::new(Kind::Unavailable, "reset") };
        wait_out_throttling(request(until, with_dropped_connections)).await.0.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn no_request_is_sent_before_retry_after() {
        let (outcome, tries) = request(Instant::now() + MINUTE, |_| throttled(Some(MINUTE))).await;
        assert_eq!((outcome.is_ok(), tries), (true, 2));
        let (outcome, tries) = request(Instant::now() + MINUTE, |_| throttled(Some(Duration::MAX))).await;
        assert_eq!((outcome.is_ok(), tries), (false, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_is_down_gets_four_tries_even_in_a_copy() {
        let began = Instant::now();
        let (outcome, tries) =
            wait_out_throttling(request(began + MINUTE, |_| Error::new(Kind::Unavailable, "down"))).await;
        assert_eq!((outcome.is_ok(), tries), (false, 4));
        assert!(began.elapsed() < Duration::from_secs(3));
    }

    #[tokio::test(start_paused = true)]
    async fn shared_work_is_repeated_only_for_a_caller_with_a_deadline() {
        let until = Instant::now() + 14 * MINUTE;
        let shared = || runtime::detached(async move { request(until, |_| throttled(None)).await.0 });
        assert!(repeat_if_throttled(shared).await.is_err());
        wait_out_throttling(repeat_if_throttled(shared)).await.unwrap();
    }
}
