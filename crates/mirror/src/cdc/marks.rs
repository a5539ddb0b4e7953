//! What a database's tables keep in their progress. docs/format.md has each field's meaning.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::event::{Mark, Op, Place};

/// Of a change log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Logged {
    pub sequence: i64,
    /// The sequence of the last truncation.
    pub cleared: i64,
    /// Where that was in the stream, unless a snapshot has come since.
    pub cleared_at: Place,
    /// The furthest of the stream's events, its transaction, and its order in that.
    pub high: Place,
    pub txid: Option<i64>,
    pub order: Option<i64>,
    pub sent_ms: i64,
    pub snapshot: Option<Loaded>,
    pub shape: Shape,
}

/// The source table, as the latest event showed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shape {
    /// Its schema and its name.
    pub table: [String; 2],
    pub columns: Vec<String>,
    pub key: Vec<String>,
    pub lsn: i64,
    /// The present name of each column that was renamed.
    pub renamed: BTreeMap<String, String>,
}

/// One of Debezium's snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Loaded {
    pub lsn: i64,
    pub txid: Option<i64>,
    pub time_us: i64,
    /// Of the first of its records that was in sight.
    pub sent_ms: i64,
    /// Whether the stream goes on from before it, and so repeats some of it.
    pub is_ahead: bool,
}

/// Of a current-state table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Applied {
    /// Its log's UUID, the last change that it has, and the log's own sequence number at the time.
    pub log: String,
    pub sequence: i64,
    pub commit: i64,
    pub key: Vec<String>,
    pub at_ms: i64,
}

/// Of a meta log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Batch {
    pub number: i64,
    pub lsn: Option<i64>,
    pub time_us: Option<i64>,
    pub applied_lsn: Option<i64>,
    /// While the logs are not all at one transaction's end: the time that the stream has to pass before they are.
    pub uneven_until_us: Option<i64>,
    /// The last snapshot of the whole database.
    pub snapshot: Option<Loaded>,
}

impl Logged {
    pub fn is_empty(&self) -> bool {
        self.cleared == self.sequence
    }
}

impl Loaded {
    pub fn of(row: &Mark, is_ahead: bool) -> Self {
        Self { lsn: row.lsn, txid: row.txid, time_us: row.time_us, sent_ms: row.sent_ms, is_ahead }
    }

    pub fn has(&self, row: &Mark) -> bool {
        matches!(row.op, Op::Snapshot(_)) && (self.lsn, self.txid) == (row.lsn, row.txid)
    }

    /// It sees what was committed until a moment after the time that it names.
    pub fn read_until_us(&self) -> i64 {
        self.time_us + 1_000_000
    }

    /// By Debezium's clock and by the database's, so that one of them going back loses nothing.
    pub fn supersedes(&self, event: &Mark) -> bool {
        event.sent_ms < self.sent_ms && event.time_us <= self.time_us && !self.has(event)
    }
}
