//! Logs store requests that are slow, and adds advice to the error of a request that fails.
//!
//! An operation is one call of a `Store` method, and may send many requests. `MonitoredStore` names the operation, and
//! `RetryPolicy` times each request separately. A long upload or listing is therefore reported only if one of its
//! requests is slow.

use std::{convert::Infallible, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result},
    slow_requests::{Registration, SlowRequest},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

const SLOW_AFTER: Duration = Duration::from_secs(3);
/// The shortest time between two warnings about one store, however many requests are waiting.
const LOG_EVERY: Duration = Duration::from_secs(30);
const THROTTLING_ADVICE: &str =
    "the store is throttling requests, so lower upload.slots or the rate limits, or have the store's limits raised";
const GENERAL_ADVICE: &str = "check that the server is running and that this machine can reach it";

tokio::task_local! {
    static OPERATION: Arc<Operation>;
}

/// The state that all operations on one store share.
pub struct StoreMonitor {
    url: String,
    /// The advice for an operator when the store does not answer.
    advice: String,
    last_logged: Mutex<Option<Instant>>,
}

/// One call of a `Store` method, which may send many requests.
pub struct Operation {
    pub monitor: Arc<StoreMonitor>,
    /// The verb that completes "waiting for the store to", such as "read".
    pub verb: &'static str,
    pub key: String,
}

impl StoreMonitor {
    pub fn new(url: String, advice: String) -> Self {
        Self { url, advice, last_logged: Mutex::default() }
    }

    fn advice_for(&self, error: Option<&Error>) -> &str {
        if error.is_some_and(Error::is_throttled) { THROTTLING_ADVICE } else { &self.advice }
    }

    /// Returns true at most once in each `LOG_EVERY`.
    fn is_due_to_log(&self) -> bool {
        let mut last_logged = self.last_logged.lock();
        let is_due = last_logged.is_none_or(|at| at.elapsed() >= LOG_EVERY);
        if is_due {
            *last_logged = Some(Instant::now());
        }
        is_due
    }
}

impl Operation {
    /// Runs `work`, and reports its slow requests as part of this operation.
    pub fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        OPERATION.scope(self, work)
    }

    pub fn object_url(&self) -> String {
        format!("{}/{}", self.monitor.url.trim_end_matches('/'), self.key)
    }

    /// Logs an attempt that was throttled. This is for requests that the caller retries itself. Each of their attempts
    /// fails quickly, so none of them is reported as slow.
    pub fn log_if_throttled(&self, error: &Error) {
        if error.is_throttled() && self.monitor.is_due_to_log() {
            tracing::warn!("waiting for the store {} to {} {}: {error}", self.monitor.url, self.verb, self.key);
        }
    }

    /// Waits until the request counts as slow, and then reports it repeatedly until this future is dropped.
    async fn report(&self, last_error: impl Fn() -> Option<Error>) -> Infallible {
        let started = Instant::now();
        sleep(SLOW_AFTER).await;
        let registration = Registration::allocate();
        let url = &self.monitor.url;
        loop {
            let last_error = last_error();
            let advice = self.monitor.advice_for(last_error.as_ref());
            let cause = last_error.map(|error| format!(" (last error: {error})")).unwrap_or_default();
            let object = if self.key.is_empty() { "its root" } else { &self.key };
            let description = format!("waiting for the store {url} to {} {object}{cause}", self.verb);
            if self.monitor.is_due_to_log() {
                tracing::warn!("{description}, for {} s so far; {advice}", started.elapsed().as_secs());
            }
            registration.update(SlowRequest { store: url.clone(), description, advice: advice.into() });
            sleep(SLOW_AFTER).await;
        }
    }
}

/// Runs a request, reports it while it is slow, and adds advice to a transient error. `last_error` returns the error of
/// the request's latest failed attempt, if there was one.
pub fn report_if_slow<T>(
    request: impl Future<Output = Result<T>>,
    last_error: impl Fn() -> Option<Error>,
) -> impl Future<Output = Result<T>> {
    // The libraries' futures are large enough to overflow a stack once a few callers have wrapped them.
    let request = Box::pin(request);
    async move {
        let Ok(operation) = OPERATION.try_with(Arc::clone) else {
            return request.await.map_err(|error| match error.kind {
                Kind::TimedOut => error.with_advice(GENERAL_ADVICE),
                _ => error,
            });
        };
        let outcome = tokio::select! {
            biased;
            outcome = request => outcome,
            never = operation.report(last_error) => match never {},
        };
        outcome.map_err(|error| {
            let advice = operation.monitor.advice_for(Some(&error));
            if error.is_transient() { error.with_advice(advice) } else { error }
        })
    }
}

#[cfg(test)]
mod tests {
    use coldlog_common::runtime::with_timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_with_no_answer_is_reported_within_five_seconds() {
        let monitor = Arc::new(StoreMonitor::new("/mnt/logs".into(), "check the mount".into()));
        let operation = Arc::new(Operation { monitor: monitor.clone(), verb: "read", key: "archive".into() });
        let request = operation.scope(report_if_slow(std::future::pending::<Result<()>>(), || None));
        let error = with_timeout(Duration::from_secs(5), request).await.unwrap_err();
        assert!(error.to_string().contains("waiting for the store /mnt/logs to read archive"), "{error}");
        assert!(monitor.last_logged.lock().is_some());
    }
}
