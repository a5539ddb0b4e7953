//! How each table stands, for metrics and for `status`.

mod causes;
mod counts;
mod metrics;
mod stage;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coldlog_api::v1;
use coldlog_common::{
    error::{Error, Kind},
    runtime,
};
use coldlog_format::kafka::Topic;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use serde::Serialize;

pub use self::{
    causes::{BadRecordCauses, CauseCount},
    counts::{RecordCounts, SkipCause},
    stage::{AtStage, Failure, Stage},
};
use crate::iceberg::catalog::TableName;

const COMMIT_SECONDS: [f64; 10] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];

#[derive(Clone, Copy, Default)]
pub struct Lag {
    pub offsets: u64,
    /// The time of the oldest record that is not in the table.
    pub oldest_ms: Option<i64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum TableState {
    #[default]
    Behind,
    Ok,
    Waiting,
    Paused,
    Failing,
}

#[derive(Clone, Default)]
pub struct TableStatus {
    pub topics: Vec<Topic>,
    pub state: TableState,
    pub lag: Option<BTreeMap<Topic, Lag>>,
    /// The ids of the flushes that it has done.
    pub flushed: BTreeSet<String>,
    /// The ids of the pauses that its last finished turn obeyed.
    pub pauses: BTreeSet<String>,
    /// When Debezium last sent anything, if it sends heartbeats.
    pub heard_ms: Option<i64>,
    /// Each of the rule's drops that has met a row, and whether it has matched any.
    pub drops: BTreeMap<String, bool>,
    pub causes: BadRecordCauses,
    counts: RecordCounts,
    last_commit_ms: Option<i64>,
    last_error: Option<v1::Failure>,
}

#[derive(Serialize)]
pub struct TableTotals {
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

#[derive(Clone, Copy, Default)]
struct CommitStats {
    metadata_bytes: usize,
    conflicts: u64,
}

pub struct StatusRegistry {
    tables: Mutex<BTreeMap<TableName, TableStatus>>,
    /// Metadata size and conflicts, of errors tables too.
    commits: Mutex<BTreeMap<TableName, CommitStats>>,
    commit_seconds: Histogram,
}

fn age_ms(time_ms: i64) -> u64 {
    runtime::now_ms().saturating_sub(time_ms).max(0) as u64
}

impl TableState {
    /// Returns the name that `coldlog status` shows.
    fn name(self) -> &'static str {
        match self {
            Self::Behind => "behind",
            Self::Ok => "ok",
            Self::Waiting => "waiting",
            Self::Paused => "paused",
            Self::Failing => "failing",
        }
    }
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

impl Default for StatusRegistry {
    fn default() -> Self {
        Self { tables: Mutex::default(), commits: Mutex::default(), commit_seconds: Histogram::new(COMMIT_SECONDS) }
    }
}

impl StatusRegistry {
    pub fn update(&self, table: &TableName, change: impl FnOnce(&mut TableStatus)) {
        change(self.tables.lock().entry(table.clone()).or_default());
    }

    pub fn retain(&self, is_kept: impl Fn(&TableName) -> bool) {
        self.tables.lock().retain(|table, _| is_kept(table));
    }

    pub fn table_statuses(&self) -> BTreeMap<TableName, TableStatus> {
        self.tables.lock().clone()
    }

    pub fn note_metadata(&self, table: &TableName, bytes: usize) {
        self.commits.lock().entry(table.clone()).or_default().metadata_bytes = bytes;
    }

    pub fn note_commit(&self, table: &TableName, took: Duration, error: Option<&Error>) {
        self.commit_seconds.observe(took.as_secs_f64());
        self.commits.lock().entry(table.clone()).or_default().conflicts +=
            u64::from(error.is_some_and(|error| error.kind == Kind::Conflict));
    }

    pub fn note_counts(&self, table: &TableName, more: &RecordCounts) {
        self.update(table, |TableStatus { counts, last_commit_ms, .. }| {
            counts.add(more);
            *last_commit_ms = Some(runtime::now_ms());
        });
    }

    pub fn note_failure(&self, table: &TableName, Failure { stage, error }: &Failure) {
        let stage = if error.kind == Kind::Denied { Stage::Credentials } else { *stage };
        self.update(table, |table_status| {
            table_status.counts.add_error(stage);
            table_status.last_error =
                Some(v1::Failure { stage: stage.name().into(), ..coldlog_core::metrics::Stage::Read.failure(error) });
        });
    }

    pub fn totals(&self) -> Vec<TableTotals> {
        let totals =
            |(table, TableStatus { counts, state, causes, drops, .. }): (TableName, TableStatus)| TableTotals {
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
                skipped_offsets: counts.skipped.values().sum(),
                complete: state == TableState::Ok,
            };
        self.table_statuses().into_iter().map(totals).collect()
    }
}

impl TableStatus {
    pub fn message(&self, table: &TableName) -> v1::MirroredTable {
        let lag = self.lag.as_ref().map(|topics| {
            let mut total = Lag::default();
            topics.values().for_each(|lag| total.add(*lag));
            total
        });
        v1::MirroredTable {
            table: table.to_string(),
            topics: self.topics.iter().map(ToString::to_string).collect(),
            state: self.state.name().into(),
            lag_offsets: lag.map(|lag| lag.offsets),
            lag_ms: lag.map(Lag::age_ms),
            last_commit_ms: self.last_commit_ms,
            last_error: self.last_error.clone(),
            source_silence_ms: self.heard_ms.map(age_ms),
        }
    }
}
