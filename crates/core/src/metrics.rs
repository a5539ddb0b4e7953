//! What a process counts as it works.

use std::{collections::BTreeMap, sync::atomic::AtomicU64};

use coldlog_api::v1;
use coldlog_common::{
    error::{Error, Kind},
    runtime,
};
use coldlog_format::kafka::Topic;
use coldlog_store::Requests;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use serde::{Deserialize, Serialize};

const MAX_TALLIES: usize = 10_000;
const MAX_MESSAGE_BYTES: usize = 500;

type ByLabel<M> = Family<[(&'static str, &'static str); 1], M>;

#[derive(Default)]
pub struct Metrics {
    pub uploaded_bytes: Counter,
    pub downloaded_bytes: Counter,
    pub scrub_problems: ByLabel<Gauge>,
    pub lookups: Counter,
    pub lookup_seconds: Counter<f64, AtomicU64>,
    pub requests: Requests,
    deferred_uploads: Counter,
    cache_hits: Counter,
    cache_misses: Counter,
    errors: ByLabel<Counter>,
    /// Of the whole process, and of each topic.
    tallies: Mutex<(Tally, BTreeMap<Topic, Tally>)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub last_upload_ms: Option<i64>,
    pub last_error: Option<v1::Failure>,
}

#[derive(Clone, Copy)]
pub enum Stage {
    Upload,
    Read,
    Lookup,
    Delete,
    Upkeep,
    Control,
    LogDirs,
    Groups,
}

impl Stage {
    const ALL: [Self; 8] = [
        Self::Upload,
        Self::Read,
        Self::Lookup,
        Self::Delete,
        Self::Upkeep,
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
            Self::Upkeep => "upkeep",
            Self::Control => "control",
            Self::LogDirs => "log_dirs",
            Self::Groups => "groups",
        }
    }

    pub fn failure(self, error: &Error) -> v1::Failure {
        // It may quote a store, and is shown on terminals.
        let mut message = error.to_string().replace(char::is_control, " ");
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        v1::Failure { at_ms: runtime::now_ms(), stage: self.name().into(), message }
    }
}

impl Metrics {
    pub fn note_upload(&self, topic: &Topic, bytes: u64) {
        self.uploaded_bytes.inc_by(bytes);
        self.tally(Some(topic), |tally| tally.last_upload_ms = Some(runtime::now_ms()));
    }

    pub fn note_blocks(&self, topic: &Topic, hits: u64, misses: u64) {
        self.cache_hits.inc_by(hits);
        self.cache_misses.inc_by(misses);
        self.tally(Some(topic), |tally| {
            tally.cache_hits += hits;
            tally.cache_misses += misses;
        });
    }

    pub fn note_error(&self, stage: Stage, topic: Option<&Topic>, error: &Error) {
        match (stage, error.kind) {
            (_, Kind::Deferred) => _ = self.deferred_uploads.inc(),
            // These are answers.
            (Stage::Read | Stage::Lookup, Kind::NotFound | Kind::OutOfRange) => {}
            _ => {
                self.errors.get_or_create(&[("stage", stage.name())]).inc();
                self.tally(topic, |tally| tally.last_error = Some(stage.failure(error)));
            }
        }
    }

    fn tally(&self, topic: Option<&Topic>, change: impl Fn(&mut Tally)) {
        let (all, topics) = &mut *self.tallies.lock();
        change(all);
        if let Some(topic) = topic.filter(|topic| topics.len() < MAX_TALLIES || topics.contains_key(topic)) {
            change(topics.entry(topic.clone()).or_default());
        }
    }

    pub fn tallies(&self) -> (Tally, BTreeMap<Topic, Tally>) {
        self.tallies.lock().clone()
    }

    pub fn registry(&self) -> Registry {
        // A series that appears with its first error would hide that error from `increase`.
        Stage::ALL.iter().for_each(|stage| drop(self.errors.get_or_create(&[("stage", stage.name())])));
        let mut registry = Registry::with_prefix("coldlog");
        for (name, help, counter) in [
            ("uploaded_bytes", "Log bytes archived", &self.uploaded_bytes),
            ("downloaded_bytes", "Bytes of segments read from stores", &self.downloaded_bytes),
            ("deferred_uploads", "Uploads turned away by a pause, a quota or a limit", &self.deferred_uploads),
            ("cache_hits", "Blocks read with no wait for a store", &self.cache_hits),
            ("cache_misses", "Blocks read after a wait for a store", &self.cache_misses),
            ("store_reads", "Requests to stores that are priced as reads", &self.requests.reads),
            ("store_writes", "Requests to stores that are priced as writes, with listings", &self.requests.writes),
            ("lookups", "Segments that Kafka's metadata manager looked up", &self.lookups),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register("lookup_seconds", "Time that those lookups took", self.lookup_seconds.clone());
        registry.register("errors", "Failures, by stage", self.errors.clone());
        registry.register("scrub_problems", "What the latest scrub found, by kind", self.scrub_problems.clone());
        registry
    }
}
