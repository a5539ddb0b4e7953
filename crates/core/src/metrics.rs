//! The counters that a process updates as it works. They feed both `/metrics` and the heartbeat.

use std::{collections::BTreeMap, sync::atomic::AtomicU64};

use coldlog_api::v1;
use coldlog_common::{
    error::{Error, Kind},
    runtime,
};
use coldlog_format::kafka::Topic;
use coldlog_store::RequestCounters;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use serde::{Deserialize, Serialize};

/// The maximum number of topics with their own `ActivityStats`. Further topics count only towards the process's totals.
const MAX_TRACKED_TOPICS: usize = 10_000;
const MAX_MESSAGE_BYTES: usize = 500;

type SingleLabelFamily<M> = Family<[(&'static str, &'static str); 1], M>;

/// The counters of one process.
#[derive(Default)]
pub struct Metrics {
    /// The bytes of log segments that were archived.
    pub uploaded_bytes: Counter,
    /// The bytes of segments that were read from stores.
    pub downloaded_bytes: Counter,
    /// The number of problems that the latest scrub found, by kind.
    pub scrub_problems: SingleLabelFamily<Gauge>,
    /// The number of segments that Kafka's metadata manager looked up.
    pub lookups: Counter,
    /// The total time spent on those lookups.
    pub lookup_seconds: Counter<f64, AtomicU64>,
    /// The numbers of requests to stores.
    pub requests: RequestCounters,
    deferred_uploads: Counter,
    cache_hits: Counter,
    cache_misses: Counter,
    errors: SingleLabelFamily<Counter>,
    activity: Mutex<ActivityByTopic>,
}

/// The activity of the whole process, and of each topic.
#[derive(Clone, Default)]
pub(crate) struct ActivityByTopic {
    pub process: ActivityStats,
    pub topics: BTreeMap<Topic, ActivityStats>,
}

/// The recent activity of a process or a topic, in the form that heartbeats store.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ActivityStats {
    /// The number of blocks that were read without waiting for a store.
    pub cache_hits: u64,
    /// The number of blocks that were read after waiting for a store.
    pub cache_misses: u64,
    /// The time of the latest successful upload.
    pub last_upload_ms: Option<i64>,
    /// The latest failure.
    pub last_error: Option<v1::Failure>,
}

/// The kind of work in which an error occurred. It is the `stage` label of `coldlog_errors_total`.
#[derive(Clone, Copy)]
pub enum Stage {
    /// Uploading a segment.
    Upload,
    /// Reading archived data.
    Read,
    /// Looking up segments or offsets in the index.
    Lookup,
    /// Deleting archived data for a caller.
    Delete,
    /// Applying retention or sweeping garbage. Its label is `upkeep`.
    Maintenance,
    /// Handling control commands, heartbeats, quotas or facts.
    Control,
    /// Reading the broker's log dirs.
    LogDirs,
    /// Reading or storing consumer groups' offsets.
    Groups,
}

impl Stage {
    const ALL: [Self; 8] = [
        Self::Upload,
        Self::Read,
        Self::Lookup,
        Self::Delete,
        Self::Maintenance,
        Self::Control,
        Self::LogDirs,
        Self::Groups,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Upload => "upload",
            Self::Read => "read",
            Self::Lookup => "lookup",
            Self::Delete => "delete",
            Self::Maintenance => "upkeep",
            Self::Control => "control",
            Self::LogDirs => "log_dirs",
            Self::Groups => "groups",
        }
    }

    /// Converts an error to the one-line form that the status shows, with this stage and the current time.
    pub fn failure(self, error: &Error) -> v1::Failure {
        // Control characters are replaced, because the message may quote a store's response and is printed to
        // terminals.
        let mut message = error.to_string().replace(char::is_control, " ");
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        v1::Failure { at_ms: runtime::now_ms(), stage: self.name().into(), message }
    }
}

impl Metrics {
    /// Counts a successful upload.
    pub fn record_upload(&self, topic: &Topic, bytes: u64) {
        self.uploaded_bytes.inc_by(bytes);
        self.update_activity(Some(topic), |stats| stats.last_upload_ms = Some(runtime::now_ms()));
    }

    /// Counts cache hits and misses, in blocks.
    pub fn record_cache_reads(&self, topic: &Topic, hits: u64, misses: u64) {
        self.cache_hits.inc_by(hits);
        self.cache_misses.inc_by(misses);
        self.update_activity(Some(topic), |stats| {
            stats.cache_hits += hits;
            stats.cache_misses += misses;
        });
    }

    /// Counts an error, and remembers it as the latest one. A deferred upload is counted separately.
    pub fn record_error(&self, stage: Stage, topic: Option<&Topic>, error: &Error) {
        match (stage, error.kind) {
            (_, Kind::Deferred) => _ = self.deferred_uploads.inc(),
            // These are valid answers to a read or a lookup, and not failures.
            (Stage::Read | Stage::Lookup, Kind::NotFound | Kind::OutOfRange) => {}
            _ => {
                self.errors.get_or_create(&[("stage", stage.name())]).inc();
                self.update_activity(topic, |stats| stats.last_error = Some(stage.failure(error)));
            }
        }
    }

    fn update_activity(&self, topic: Option<&Topic>, change: impl Fn(&mut ActivityStats)) {
        let ActivityByTopic { process, topics } = &mut *self.activity.lock();
        change(process);
        if let Some(topic) = topic.filter(|topic| topics.len() < MAX_TRACKED_TOPICS || topics.contains_key(topic)) {
            change(topics.entry(topic.clone()).or_default());
        }
    }

    pub(crate) fn activity(&self) -> ActivityByTopic {
        self.activity.lock().clone()
    }

    /// Returns a Prometheus registry with all the counters.
    pub fn registry(&self) -> Registry {
        // Every stage's series is created with the value zero. If a series first appeared with the value 1,
        // Prometheus's `increase` would miss that first error.
        Stage::ALL.iter().for_each(|stage| drop(self.errors.get_or_create(&[("stage", stage.name())])));
        let mut registry = Registry::with_prefix("coldlog");
        for (name, help, counter) in [
            ("uploaded_bytes", "Bytes of log segments that were archived", &self.uploaded_bytes),
            ("downloaded_bytes", "Bytes of segments that were read from stores", &self.downloaded_bytes),
            (
                "deferred_uploads",
                "Uploads that were deferred by a pause, a quota or a rate limit",
                &self.deferred_uploads,
            ),
            ("cache_hits", "Blocks that were read without waiting for a store", &self.cache_hits),
            ("cache_misses", "Blocks that were read after waiting for a store", &self.cache_misses),
            ("store_reads", "Requests to stores that are priced as reads", &self.requests.reads),
            ("store_writes", "Requests to stores that are priced as writes, including listings", &self.requests.writes),
            ("lookups", "Segments that Kafka's metadata manager looked up", &self.lookups),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register(
            "lookup_seconds",
            "Total time spent on segment lookups for Kafka's metadata manager",
            self.lookup_seconds.clone(),
        );
        registry.register("errors", "Failed operations, by stage", self.errors.clone());
        registry.register(
            "scrub_problems",
            "Problems that the latest scrub found, by kind",
            self.scrub_problems.clone(),
        );
        registry
    }
}
