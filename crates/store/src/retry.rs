//! The timeout and retries of store requests. The SDKs' own timeouts and retries are turned off.
//!
//! A request that fails gets only four attempts, so that a store that is down is reported soon. A request that is
//! throttled is retried with backoff for up to four times the timeout. Inside `wait_out_throttling`, it is retried
//! until the caller gives up, or for at most `MAX_TIMEOUT`.

use std::{future::Future, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use coldlog_common::{
    error::{Error, Kind, Result},
    runtime,
    units::MAX_TIMEOUT,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::monitor;

const MAX_ATTEMPTS: u32 = 4;
const FIRST_DELAY: Duration = Duration::from_millis(100);
/// The longest delay after throttling, before jitter. Jitter can double it.
const MAX_THROTTLED_DELAY: Duration = Duration::from_secs(10);

tokio::task_local! {
    static CALLER_HAS_DEADLINE: ();
}

/// Runs `work` so that its throttled store requests are retried for up to `MAX_TIMEOUT`. The caller must enforce its
/// own deadline, as a segment upload does.
pub fn wait_out_throttling<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CALLER_HAS_DEADLINE.scope((), work)
}

/// Runs `shared_work`. If the caller is inside `wait_out_throttling`, this runs the work again each time that it fails
/// because of throttling.
///
/// Use this for work that several callers share and that therefore runs in a separate task, such as a listing.
/// `wait_out_throttling` does not reach into that task, so the task's own retries stop at the usual time limit.
pub async fn rerun_shared_work_if_throttled<T, F: Future<Output = Result<T>>>(
    mut shared_work: impl FnMut() -> F,
) -> Result<T> {
    if !caller_has_deadline() {
        return shared_work().await;
    }
    let mut backoff = Backoff::new(MAX_TIMEOUT);
    loop {
        match shared_work().await {
            Err(error) if error.is_throttled() => sleep(backoff.delay_after(&error).ok_or(error)?).await,
            outcome => return outcome,
        }
    }
}

fn caller_has_deadline() -> bool {
    CALLER_HAS_DEADLINE.try_with(|()| ()).is_ok()
}

/// The timeout and retry policy of a store's requests. It also reports slow requests to the log.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    timeout: Duration,
}

impl RetryPolicy {
    /// Creates a policy in which each attempt times out after `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout }
    }

    /// Returns the timeout of one attempt.
    pub fn timeout(self) -> Duration {
        self.timeout
    }

    /// Makes one attempt at a request, with the timeout.
    pub async fn once<T>(self, request: impl Future<Output = Result<T>>) -> Result<T> {
        monitor::report_if_slow(self.attempt(request), || None).await
    }

    /// Sends a request, and retries it after a transient failure or throttling. The request must be idempotent.
    pub async fn retry<T, F: Future<Output = Result<T>>>(self, request: impl FnMut() -> F) -> Result<T> {
        self.retry_when(Error::is_transient, request).await
    }

    /// Sends a request, and retries it only after throttling. Use this if a retry is unsafe after other failures.
    pub(crate) async fn retry_only_throttling<T, F: Future<Output = Result<T>>>(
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
        let attempts = async {
            let mut backoff = self.backoff();
            loop {
                let error = match self.attempt(request()).await {
                    Err(error) if may_retry(&error) => error,
                    outcome => return outcome,
                };
                let Some(delay) = backoff.delay_after(&error) else { return Err(error) };
                tracing::debug!(%error, ?delay, "retrying a store request");
                *last_error.lock() = Some(error);
                sleep(delay).await;
            }
        };
        monitor::report_if_slow(attempts, || last_error.lock().clone()).await
    }

    /// Retries work that consists of several requests, each of which has its own timeout.
    #[cfg(feature = "opendal")]
    pub(crate) async fn retry_steps<T, F: Future<Output = Result<T>>>(self, mut work: impl FnMut() -> F) -> Result<T> {
        let mut backoff = self.backoff();
        loop {
            match work().await {
                Err(error) if error.is_transient() => sleep(backoff.delay_after(&error).ok_or(error)?).await,
                outcome => return outcome,
            }
        }
    }

    /// Returns the delays for a caller that has its own retry loop.
    pub fn backoff(self) -> Backoff {
        Backoff::new(if caller_has_deadline() { MAX_TIMEOUT } else { self.timeout.saturating_mul(MAX_ATTEMPTS) })
    }

    async fn attempt<T>(self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let timed_out = |_| Err(Error::new(Kind::TimedOut, format!("timed out after {:?}", self.timeout)));
        timeout(self.timeout, request).await.unwrap_or_else(timed_out)
    }
}

/// The delays between the attempts at one request. Failures and throttling have separate schedules.
pub struct Backoff {
    started: Instant,
    /// How long after `started` a throttled request may still be retried.
    throttling_limit: Duration,
    jitter_seed: u64,
    after_failure: ExponentialBackoff,
    after_throttling: ExponentialBackoff,
}

impl Backoff {
    fn new(throttling_limit: Duration) -> Self {
        let jitter_seed = runtime::random();
        Self {
            started: Instant::now(),
            throttling_limit,
            jitter_seed,
            after_failure: delays_after_failure(jitter_seed),
            after_throttling: delays(jitter_seed).with_max_delay(MAX_THROTTLED_DELAY).without_max_times().build(),
        }
    }

    /// Returns how long to wait before the next attempt, or `None` if the request should not be retried.
    pub fn delay_after(&mut self, error: &Error) -> Option<Duration> {
        if !error.is_throttled() {
            return self.after_failure.next().filter(|_| error.is_transient());
        }
        // A throttling reply shows that the store is up, so the count of failed attempts starts again. Connections that
        // the store drops under load then do not use up the attempts.
        self.after_failure = delays_after_failure(self.jitter_seed);
        let delay = self.after_throttling.next()?.max(error.retry_after().unwrap_or_default());
        (self.started.elapsed().saturating_add(delay) <= self.throttling_limit).then_some(delay)
    }
}

fn delays(jitter_seed: u64) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(FIRST_DELAY).with_jitter().with_jitter_seed(jitter_seed)
}

fn delays_after_failure(jitter_seed: u64) -> ExponentialBackoff {
    delays(jitter_seed).with_factor(3.0).with_max_times(MAX_ATTEMPTS as usize - 1).build()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn throttled(retry_after: Option<Duration>) -> Error {
        Error::new(Kind::Unavailable, "slow down").throttled(retry_after)
    }

    /// Sends a request to a store that fails until the given time. Returns the outcome and the number of attempts.
    async fn request(until: Instant, failure: impl Fn(u32) -> Error) -> (Result<()>, u32) {
        let mut attempts = 0;
        let send = || {
            attempts += 1;
            std::future::ready(if Instant::now() < until { Err(failure(attempts)) } else { Ok(()) })
        };
        let outcome = RetryPolicy::new(MINUTE / 2).retry(send).await;
        (outcome, attempts)
    }

    #[tokio::test(start_paused = true)]
    async fn a_minute_of_throttling_is_waited_out_with_few_requests() {
        let (outcome, attempts) = request(Instant::now() + MINUTE, |_| throttled(None)).await;
        assert!(outcome.is_ok() && attempts < 15, "{outcome:?} after {attempts} attempts");
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_caller_with_a_deadline_waits_for_over_two_minutes() {
        let started = Instant::now();
        let until = started + 14 * MINUTE;
        assert!(request(until, |_| throttled(None)).await.0.unwrap_err().is_throttled());
        assert!(started.elapsed() <= 2 * MINUTE);
        let with_dropped_connections =
            |attempts| if attempts % 3 == 0 { throttled(None) } else { Error::new(Kind::Unavailable, "reset") };
        wait_out_throttling(request(until, with_dropped_connections)).await.0.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn no_request_is_sent_before_retry_after() {
        let (outcome, attempts) = request(Instant::now() + MINUTE, |_| throttled(Some(MINUTE))).await;
        assert_eq!((outcome.is_ok(), attempts), (true, 2));
        let (outcome, attempts) = request(Instant::now() + MINUTE, |_| throttled(Some(Duration::MAX))).await;
        assert_eq!((outcome.is_ok(), attempts), (false, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_is_down_gets_four_attempts_even_if_the_caller_has_a_deadline() {
        let started = Instant::now();
        let (outcome, attempts) =
            wait_out_throttling(request(started + MINUTE, |_| Error::new(Kind::Unavailable, "down"))).await;
        assert_eq!((outcome.is_ok(), attempts), (false, 4));
        assert!(started.elapsed() < Duration::from_secs(3));
    }

    #[tokio::test(start_paused = true)]
    async fn shared_work_is_repeated_only_for_a_caller_with_a_deadline() {
        let until = Instant::now() + 14 * MINUTE;
        let shared = || runtime::detached(async move { request(until, |_| throttled(None)).await.0 });
        assert!(rerun_shared_work_if_throttled(shared).await.is_err());
        wait_out_throttling(rerun_shared_work_if_throttled(shared)).await.unwrap();
    }
}
