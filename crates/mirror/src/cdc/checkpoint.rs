//! What a database's tables keep in their progress. docs/format.md has each field's meaning.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    event::{EventMetadata, Op},
    lsn::{Lsn, StreamPosition},
};
use crate::iceberg::progress::ProgressExtension;

/// Of a change log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogCheckpoint {
    pub sequence: i64,
    /// The sequence of the last truncation.
    pub cleared: i64,
    /// Where that was in the stream, unless a snapshot has come since.
    pub cleared_at: StreamPosition,
    /// The furthest of the stream's events, its transaction, and its order in that.
    pub high: StreamPosition,
    pub txid: Option<i64>,
    pub order: Option<i64>,
    pub sent_ms: i64,
    pub snapshot: Option<SourceSnapshot>,
    #[serde(rename = "shape")]
    pub source_schema: SourceSchema,
}

/// The source table, as the latest event showed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceSchema {
    /// Its schema and its name.
    pub table: [String; 2],
    pub columns: Vec<String>,
    pub key: Vec<String>,
    pub lsn: Lsn,
    /// The present name of each column that was renamed.
    pub renamed: BTreeMap<String, String>,
}

/// One of Debezium's snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceSnapshot {
    pub lsn: Lsn,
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
pub struct StateCheckpoint {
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
pub struct DatabaseCheckpoint {
    pub number: i64,
    pub lsn: Option<Lsn>,
    pub time_us: Option<i64>,
    pub applied_lsn: Option<Lsn>,
    /// While the logs are not all at one transaction's end: the time that the stream has to pass before they are.
    pub uneven_until_us: Option<i64>,
    /// The last snapshot of the whole database.
    pub snapshot: Option<SourceSnapshot>,
}

impl ProgressExtension for LogCheckpoint {
    const KEY: &str = "logged";
}

impl ProgressExtension for StateCheckpoint {
    const KEY: &str = "applied";
}

impl ProgressExtension for DatabaseCheckpoint {
    const KEY: &str = "batch";
}

impl LogCheckpoint {
    pub fn is_empty(&self) -> bool {
        self.cleared == self.sequence
    }
}

impl SourceSnapshot {
    pub fn of(row: &EventMetadata, is_ahead: bool) -> Self {
        Self { lsn: row.lsn, txid: row.txid, time_us: row.time_us, sent_ms: row.sent_ms, is_ahead }
    }

    pub fn has(&self, row: &EventMetadata) -> bool {
        matches!(row.op, Op::Snapshot(_)) && (self.lsn, self.txid) == (row.lsn, row.txid)
    }

    /// It sees what was committed until a moment after the time that it names.
    pub fn read_until_us(&self) -> i64 {
        self.time_us + 1_000_000
    }

    /// By Debezium's clock and by the database's, so that one of them going back loses nothing.
    pub fn supersedes(&self, event: &EventMetadata) -> bool {
        event.sent_ms < self.sent_ms && event.time_us <= self.time_us && !self.has(event)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cdc::dedup::Deduplicator;

    fn assert_round_trips<T: Serialize + serde::de::DeserializeOwned>(stored: Value) {
        assert_eq!(json!(T::deserialize(&stored).unwrap()), stored);
    }

    #[test]
    fn a_databases_stored_form_stays_readable() {
        let snapshot = json!({ "lsn": 5, "txid": 1, "time_us": 2, "sent_ms": 3, "is_ahead": false });
        assert_round_trips::<Deduplicator>(json!({ "high": [7, 8], "txid": 2, "time_us": 4, "digests": [u64::MAX] }));
        assert_round_trips::<LogCheckpoint>(json!({
            "sequence": 4, "cleared": 2, "cleared_at": [6, 7], "high": [7, 8], "txid": 2, "order": 1, "sent_ms": 5,
            "snapshot": snapshot,
            "shape": { "table": ["s", "t"], "columns": ["id", "b"], "key": ["id"], "lsn": 8, "renamed": { "a": "b" } },
        }));
        assert_round_trips::<StateCheckpoint>(
            json!({ "log": "u", "sequence": 4, "commit": 1, "key": ["id"], "at_ms": 6 }),
        );
        assert_round_trips::<DatabaseCheckpoint>(json!({
            "number": 3, "lsn": 9, "time_us": 4, "applied_lsn": 7, "uneven_until_us": 5, "snapshot": snapshot,
        }));
    }
}
