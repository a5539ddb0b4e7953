//! The counters that the replay endpoint adds to the metrics of every coldlog process.

use std::{fmt::Display, sync::Arc};

use coldlog_common::error::Error;
use coldlog_core::{
    gauges::Gauges,
    metrics::{Metrics, Stage},
    throttled_log::warn_throttled,
};
use prometheus_client::metrics::{counter::Counter, family::Family};

/// A family of counters with one label.
type LabelledCounters = Family<[(&'static str, &'static str); 1], Counter>;

pub struct ReplayMetrics {
    pub sent_bytes: Counter,
    requests: LabelledCounters,
    refusals: LabelledCounters,
    /// The process's general metrics, which count errors.
    general: Arc<Metrics>,
}

/// The reason why a connection or a request was refused.
#[derive(Clone, Copy)]
pub enum RefusalCause {
    /// The client failed to log in, or asked for encrypted data without a login.
    Login,
    /// A frame was too large or could not be decoded.
    Malformed,
    /// A limit on connections or memory was reached.
    Limit,
    /// The request would have changed a topic.
    Write,
    /// A fetch reached offsets that are missing from the archive.
    Gap,
}

/// The label of each [`RefusalCause`], in the order of its variants.
const CAUSE_LABELS: [&str; 5] = ["login", "malformed", "limit", "write", "gap"];

impl ReplayMetrics {
    pub fn new(general: Arc<Metrics>) -> Self {
        let refusals = LabelledCounters::default();
        // Prometheus's `increase` misses the first refusal unless the series already exists at 0.
        CAUSE_LABELS.into_iter().for_each(|cause| drop(refusals.get_or_create(&[("cause", cause)])));
        Self { sent_bytes: Counter::default(), requests: LabelledCounters::default(), refusals, general }
    }

    pub fn count_request(&self, api: &'static str) {
        self.requests.get_or_create(&[("api", api)]).inc();
    }

    pub fn count_error(&self, stage: Stage, error: &Error) {
        self.general.record_error(stage, None, error);
    }

    pub fn count_refusal(&self, cause: RefusalCause) {
        self.refusals.get_or_create(&[("cause", CAUSE_LABELS[cause as usize])]).inc();
    }

    /// Counts a refusal and logs a warning, which is rate-limited for each call site.
    #[track_caller]
    pub fn refuse(&self, cause: RefusalCause, message: impl Display) {
        self.count_refusal(cause);
        warn_throttled(message);
    }

    /// Adds the counters to a scrape.
    pub fn register(&self, gauges: &mut Gauges) {
        gauges.0.register("replay_sent_bytes", "Bytes of record batches sent to clients", self.sent_bytes.clone());
        gauges.0.register("replay_requests", "Kafka requests, by API", self.requests.clone());
        gauges.0.register("replay_refusals", "Refused connections and requests, by cause", self.refusals.clone());
    }
}
