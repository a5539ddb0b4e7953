//! How each table stands, for metrics and for `status`.

mod causes;
mod metrics;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coldlog_api::v1;
use coldlog_common::{
    error::{Error, Kind, Result},
    runtime,
};
use coldlog_format::kafka::Topic;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use serde::Serialize;

pub use self::causes::{CauseCount, Causes};
use super::TableName;

const COMMIT_SECONDS: [f64; 10] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Read,
    Decode,
    Transform,
    Write,
    Credentials,
    Commit,
    Upkeep,
}

const STAGES: [&str; 7] = ["read", "decode", "transform", "write", "credentials", "commit", "upkeep"];

/// Why offsets are not in a table.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Start,
    Retention,
    Gap,
    Backlog,
    Resume,
    Snapshot,
    Restore,
}

const CAUSES: [(&str, &str); 7] = [
    ("start", "retention removed them before the mirror began"),
    ("retention", "retention removed them before they were mirrored"),
    ("gap", "the archive has a gap"),
    ("backlog", "the backlog was past its threshold"),
    ("resume", "an operator resumed from the latest offset"),
    ("snapshot", "they could not be taken, and a later snapshot stands for them"),
    ("restore", "the table has rows of an earlier topic of this name with the same offsets, timestamps and keys"),
];

#[derive(Clone, Debug)]
pub struct Failure {
    pub stage: Stage,
    pub error: Error,
}

pub trait At<T> {
    fn at(self, stage: Stage) -> Result<T, Failure>;
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub rows: u64,
    pub bytes: u64,
    pub filtered: u64,
    pub rescued: u64,
    pub bad_records: u64,
    pub errors: [u64; STAGES.len()],
    pub skipped: [u64; CAUSES.len()],
}

#[derive(Clone, Copy, Default)]
pub struct Lag {
    pub offsets: u64,
    /// The time of the oldest record that is not in the table.
    pub oldest_ms: Option<i64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Behind,
    Ok,
    Waiting,
    Paused,
    Failing,
}

#[derive(Clone, Default)]
pub struct Standing {
    pub topics: Vec<Topic>,
    pub state: State,
    pub lag: Option<BTreeMap<Topic, Lag>>,
    /// The ids of the flushes that it has done.
    pub flushed: BTreeSet<String>,
    /// The ids of the pauses that its last finished turn obeyed.
    pub pauses: BTreeSet<String>,
    /// When Debezium last sent anything, if it sends heartbeats.
    pub heard_ms: Option<i64>,
    /// Each of the rule's drops that has met a row, and whether it has matched any.
    pub drops: BTreeMap<String, bool>,
    pub causes: Causes,
    counts: Counts,
    last_commit_ms: Option<i64>,
    last_error: Option<v1::Failure>,
}

#[derive(Serialize)]
pub struct Totals {
    pub table: String,
    pub rows: u64,
    pub bad_records: u64,
    /// The commonest first.
    pub bad_record_causes: Vec<CauseCount>,
    pub filtered_rows: u64,
    pub rescued_rows: u64,
    pub unmatched_drops: Vec<String>,
    pub skipped_offsets: u64,
    /// Whether all that could be read is in the table.
    pub complete: bool,
}

pub struct Board {
    tables: Mutex<BTreeMap<TableName, Standing>>,
    /// Metadata size and conflicts, of errors tables too.
    commits: Mutex<BTreeMap<TableName, (usize, u64)>>,
    commit_seconds: Histogram,
}

impl Stage {
    pub fn name(self) -> &'static str {
        STAGES[self as usize]
    }
}

impl Cause {
    pub fn explain(self) -> &'static str {
        CAUSES[self as usize].1
    }
}

impl<T> At<T> for Result<T> {
    fn at(self, stage: Stage) -> Result<T, Failure> {
        self.map_err(|error| Failure { stage, error })
    }
}

impl Counts {
    pub fn add(&mut self, more: Self) {
        self.rows += more.rows;
        self.bytes += more.bytes;
        self.filtered += more.filtered;
        self.rescued += more.rescued;
        self.bad_records += more.bad_records;
        let sums = self.errors.iter_mut().chain(&mut self.skipped);
        sums.zip(more.errors.into_iter().chain(more.skipped)).for_each(|(sum, more)| *sum += more);
    }
}

fn age_ms(time_ms: i64) -> u64 {
    runtime::now_ms().saturating_sub(time_ms).max(0) as u64
}

impl Lag {
    pub fn add(&mut self, other: Self) {
        *self = Self {
            offsets: self.offsets + other.offsets,
            oldest_ms: self.oldest_ms.into_iter().chain(other.oldest_ms).min(),
        };
    }

    fn age_ms(self) -> u64 {
        self.oldest_ms.map_or(0, age_ms)
    }
}

impl Default for Board {
    fn default() -> Self {
        Self { tables: Mutex::default(), commits: Mutex::default(), commit_seconds: Histogram::new(COMMIT_SECONDS) }
    }
}

impl Board {
    pub fn update(&self, table: &TableName, change: impl FnOnce(&mut Standing)) {
        change(self.tables.lock().entry(table.clone()).or_default());
    }

    pub fn retain(&self, is_kept: impl Fn(&TableName) -> bool) {
        self.tables.lock().retain(|table, _| is_kept(table));
    }

    pub fn standings(&self) -> BTreeMap<TableName, Standing> {
        self.tables.lock().clone()
    }

    pub fn note_metadata(&self, table: &TableName, bytes: usize) {
        self.commits.lock().entry(table.clone()).or_default().0 = bytes;
    }

    pub fn note_commit(&self, table: &TableName, took: Duration, error: Option<&Error>) {
        self.commit_seconds.observe(took.as_secs_f64());
        self.commits.lock().entry(table.clone()).or_default().1 +=
            u64::from(error.is_some_and(|error| error.kind == Kind::Conflict));
    }

    pub fn note_counts(&self, table: &TableName, more: Counts) {
        self.update(table, |Standing { counts, last_commit_ms, .. }| {
            counts.add(more);
            *last_commit_ms = Some(runtime::now_ms());
        });
    }

    pub fn note_failure(&self, table: &TableName, Failure { stage, error }: &Failure) {
        let stage = if error.kind == Kind::Denied { Stage::Credentials } else { *stage };
        self.update(table, |standing| {
            standing.counts.errors[stage as usize] += 1;
            standing.last_error =
                Some(v1::Failure { stage: stage.name().into(), ..coldlog_core::metrics::Stage::Read.failure(error) });
        });
    }

    pub fn totals(&self) -> Vec<Totals> {
        let totals = |(table, Standing { counts, state, causes, drops, .. }): (TableName, Standing)| Totals {
            table: table.to_string(),
            rows: counts.rows,
            bad_records: counts.bad_records,
            bad_record_causes: causes.commonest(),
            filtered_rows: counts.filtered,
            rescued_rows: counts.rescued,
            unmatched_drops: drops
                .into_iter()
                .filter_map(|(path, has_matched)| (!has_matched).then_some(path))
                .collect(),
            skipped_offsets: counts.skipped.iter().sum(),
            complete: state == State::Ok,
        };
        self.standings().into_iter().map(totals).collect()
    }
}

impl Standing {
    pub fn message(&self, table: &TableName) -> v1::MirroredTable {
        let lag = self.lag.as_ref().map(|topics| {
            let mut total = Lag::default();
            topics.values().for_each(|lag| total.add(*lag));
            total
        });
        v1::MirroredTable {
            table: table.to_string(),
            topics: self.topics.iter().map(ToString::to_string).collect(),
            state: ["behind", "ok", "waiting", "paused", "failing"][self.state as usize].into(),
            lag_offsets: lag.map(|lag| lag.offsets),
            lag_ms: lag.map(Lag::age_ms),
            last_commit_ms: self.last_commit_ms,
            last_error: self.last_error.clone(),
            source_silence_ms: self.heard_ms.map(age_ms),
        }
    }
}
