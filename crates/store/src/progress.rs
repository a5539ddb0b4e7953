//! Logs which store a slow request is waiting for, and adds what to check to a request's error.
//!
//! `Monitored` names each operation, and `Patience` times each request inside it. So a long upload or listing whose
//! requests are answered promptly is not reported.

use std::{convert::Infallible, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result},
    slow_requests::{Registration, SlowRequest},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Location, StoreSettings};

const SLOW_AFTER: Duration = Duration::from_secs(3);
/// For each store, however many requests are waiting.
const LOG_EVERY: Duration = Duration::from_secs(30);
const THROTTLING_ADVICE: &str =
    "the store is throttling requests, so lower upload.slots or the rate limits, or have the store's limits raised";
const GENERAL_ADVICE: &str = "check that the server is running and that this machine can reach it";

tokio::task_local! {
    static OPERATION: Arc<Operation>;
}

pub struct StoreMonitor {
    url: String,
    /// What to check when the store does not answer.
    advice: String,
    last_logged: Mutex<Option<Instant>>,
}

pub struct Operation {
    pub store: Arc<StoreMonitor>,
    pub verb: &'static str,
    pub key: String,
}

impl StoreMonitor {
    pub fn new(url: String, settings: &StoreSettings) -> Self {
        let advice = match (&settings.location, &settings.endpoint) {
            (Location::Directory(_), _) => "check that its file system is mounted, responding and not full".into(),
            (Location::Hdfs(_), _) => {
                "check that the NameNode and the DataNodes are running and that this machine can reach them".into()
            }
            (_, Some(endpoint)) => {
                format!("check that the store is running and that this machine can reach {endpoint}")
            }
            (_, None) => "check that the store is running and that this machine can reach its endpoint".into(),
        };
        Self { url, advice, last_logged: Mutex::default() }
    }

    fn advice_for(&self, error: Option<&Error>) -> &str {
        if error.is_some_and(Error::is_throttled) { THROTTLING_ADVICE } else { &self.advice }
    }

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
    /// The requests that `work` sends are reported as part of this operation.
    pub fn run<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        OPERATION.scope(self, work)
    }

    /// A timeout or a broken download does not know which object it was for.
    pub fn name_in(&self, error: Error) -> Error {
        let url = &self.store.url;
        if error.is_transient() && !error.to_string().contains(url) {
            return error.context(format_args!("{url}/{}", self.key));
        }
        error
    }

    /// For a request that its caller repeats, so that no single try is slow.
    pub fn log_if_throttled(&self, error: &Error) {
        if error.is_throttled() && self.store.is_due_to_log() {
            tracing::warn!("waiting for the store {} to {} {}: {error}", self.store.url, self.verb, self.key);
        }
    }

    async fn report(&self, last_error: impl Fn() -> Option<Error>) -> Infallible {
        let began = Instant::now();
        sleep(SLOW_AFTER).await;
        let registration = Registration::allocate();
        let url = &self.store.url;
        loop {
            let last_error = last_error();
            let advice = self.store.advice_for(last_error.as_ref());
            let cause = last_error.map(|error| format!(" (last error: {error})")).unwrap_or_default();
            let object = if self.key.is_empty() { "its root" } else { &self.key };
            let description = format!("waiting for the store {url} to {} {object}{cause}", self.verb);
            if self.store.is_due_to_log() {
                tracing::warn!("{description}, for {} s so far; {advice}", began.elapsed().as_secs());
            }
            registration.update(SlowRequest { store: url.clone(), description, advice: advice.into() });
            sleep(SLOW_AFTER).await;
        }
    }
}

/// `last_error` gives the failure of the request's latest try, if it has had one.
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
            let advice = operation.store.advice_for(Some(&error));
            if error.is_transient() { error.with_advice(advice) } else { error }
        })
    }
}

#[cfg(test)]
mod tests {
    use coldlog_common::runtime::within;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_with_no_answer_is_reported_within_five_seconds() {
        let settings = StoreSettings::at(Location::Directory("/mnt/logs".into()));
        let store = Arc::new(StoreMonitor::new("/mnt/logs".into(), &settings));
        let operation = Arc::new(Operation { store: store.clone(), verb: "read", key: "archive".into() });
        let request = operation.run(report_if_slow(std::future::pending::<Result<()>>(), || None));
        let error = within(Duration::from_secs(5), request).await.unwrap_err();
        assert!(error.to_string().contains("waiting for the store /mnt/logs to read archive"), "{error}");
        assert!(store.last_logged.lock().is_some());
    }
}
