//! Reports the failures of a periodic task without flooding the log.

use coldlog_common::error::Error;

use crate::metrics::{Metrics, Stage};

/// Counts every failure of a repeated step, and logs only the first of consecutive failures.
pub struct FailureLog<'a> {
    metrics: &'a Metrics,
    message: &'static str,
    is_failing: bool,
}

impl<'a> FailureLog<'a> {
    pub fn new(metrics: &'a Metrics, message: &'static str) -> Self {
        Self { metrics, message, is_failing: false }
    }

    /// Records the outcome of one attempt. `None` means that it succeeded.
    pub fn record(&mut self, error: Option<Error>) {
        let was_failing = std::mem::replace(&mut self.is_failing, error.is_some());
        if let Some(error) = error {
            self.metrics.record_error(Stage::Control, None, &error);
            if !was_failing {
                tracing::warn!(%error, "{}", self.message);
            }
        }
    }
}
