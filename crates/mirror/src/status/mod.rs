//! Tracks the status of each table, for metrics and for `coldlog status`.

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

/// The bucket bounds of the histogram of commit durations.
const COMMIT_SECONDS: [f64; 10] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];

/// The amount by which a table is behind its topics.
#[derive(Clone, Copy, Default)]
pub struct Lag {
    pub offsets: u64,
    /// The time of the oldest record that is not in the table.
    pub oldest_ms: Option<i64>,
}

/// The state of a table, as `coldlog status` shows it.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum TableState {
    /// There are more records to read.
    #[default]
    Behind,
    /// Every readable record is in the table.
    Ok,
    /// None of the topics exists yet.
    Waiting,
    /// A topic is paused.
    Paused,
    /// The last attempt had a failure.
    Failing,
}

/// The state, lag and counts of one table.
#[derive(Clone, Default)]
pub struct TableStatus {
    pub topics: Vec<Topic>,
    pub state: TableState,
    pub lag: Option<BTreeMap<Topic, Lag>>,
    /// The ids of the flush commands that the table has completed.
    pub flushed: BTreeSet<String>,
    /// The ids of the pause commands that applied to the worker's last completed poll.
    pub pauses: BTreeSet<String>,
    /// The time of Debezium's last change event or heartbeat, if it sends heartbeats.
    pub last_source_event_ms: Option<i64>,
    /// The rule's drops that have been applied to a row, each with whether it has ever matched.
    pub drops: BTreeMap<String, bool>,
    pub causes: BadRecordCauses,
    counts: RecordCounts,
    last_commit_ms: Option<i64>,
    last_error: Option<v1::Failure>,
}

/// The totals of one table since the mirror started.
#[derive(Serialize)]
pub struct TableTotals {
    /// The name of the table.
    pub table: String,
    /// The number of rows committed.
    pub rows: u64,
    /// The number of bad records.
    pub bad_records: u64,
    /// The most frequent causes of bad records, in descending order.
    pub bad_record_causes: Vec<CauseCount>,
    /// The number of rows that the filter excluded.
    pub filtered_rows: u64,
    /// The number of rows with a value in `kafka_rescued`.
    pub rescued_rows: u64,
    /// The paths in `drop` that have matched no field.
    pub unmatched_drops: Vec<String>,
    /// The number of offsets that were left out.
    pub skipped_offsets: u64,
    /// True if every readable record is in the table.
    pub complete: bool,
}

#[derive(Clone, Copy, Default)]
struct CommitStats {
    metadata_bytes: usize,
    conflicts: u64,
}

/// The status of all tables of a mirror, shared by its workers.
pub struct StatusRegistry {
    tables: Mutex<BTreeMap<TableName, TableStatus>>,
    /// The metadata size and commit conflicts of each table, including dead-letter tables.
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
    /// Changes a table's status, and creates it first if necessary.
    pub fn update(&self, table: &TableName, change: impl FnOnce(&mut TableStatus)) {
        change(self.tables.lock().entry(table.clone()).or_default());
    }

    /// Removes the status of each table that `is_kept` rejects.
    pub fn retain(&self, is_kept: impl Fn(&TableName) -> bool) {
        self.tables.lock().retain(|table, _| is_kept(table));
    }

    /// Returns a copy of every table's status.
    pub fn table_statuses(&self) -> BTreeMap<TableName, TableStatus> {
        self.tables.lock().clone()
    }

    /// Records the size of a table's metadata.
    pub fn note_metadata(&self, table: &TableName, bytes: usize) {
        self.commits.lock().entry(table.clone()).or_default().metadata_bytes = bytes;
    }

    /// Records the duration of a commit attempt, and whether it lost a conflict.
    pub fn note_commit(&self, table: &TableName, took: Duration, error: Option<&Error>) {
        self.commit_seconds.observe(took.as_secs_f64());
        self.commits.lock().entry(table.clone()).or_default().conflicts +=
            u64::from(error.is_some_and(|error| error.kind == Kind::Conflict));
    }

    /// Adds the counts of a commit, and sets the time of the last commit.
    pub fn note_counts(&self, table: &TableName, more: &RecordCounts) {
        self.update(table, |TableStatus { counts, last_commit_ms, .. }| {
            counts.add(more);
            *last_commit_ms = Some(runtime::now_ms());
        });
    }

    /// Counts a failure, and keeps it as the table's last error.
    pub fn note_failure(&self, table: &TableName, Failure { stage, error }: &Failure) {
        let stage = if error.kind == Kind::Denied { Stage::Credentials } else { *stage };
        self.update(table, |table_status| {
            table_status.counts.add_error(stage);
            table_status.last_error =
                Some(v1::Failure { stage: stage.name().into(), ..coldlog_core::metrics::Stage::Read.failure(error) });
        });
    }

    /// Returns the totals of every table.
    pub fn totals(&self) -> Vec<TableTotals> {
        let totals =
            |(table, TableStatus { counts, state, causes, drops, .. }): (TableName, TableStatus)| TableTotals {
                table: table.to_string(),
                rows: counts.rows,
                bad_records: counts.bad_records,
                bad_record_causes: causes.most_frequent(),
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
    /// Returns the status as a protobuf message.
    pub fn to_proto(&self, table: &TableName) -> v1::MirroredTable {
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
            source_silence_ms: self.last_source_event_ms.map(age_ms),
        }
    }
}
