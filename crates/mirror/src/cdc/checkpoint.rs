//! The checkpoints that a database's Iceberg tables store with their progress. docs/internals/format.md defines each
//! field.
//!
//! These types are serialized into users' tables, so their stored names must not change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    event::{EventMetadata, Op},
    lsn::{Lsn, StreamPosition},
};
use crate::iceberg::progress::ProgressExtension;

/// The checkpoint of a change log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogCheckpoint {
    /// The sequence number of the last row in the change log.
    pub sequence: i64,
    /// The sequence number of the last truncation.
    #[serde(rename = "cleared")]
    pub truncated_sequence: i64,
    /// The stream position of the last truncation. A later complete snapshot resets it.
    #[serde(rename = "cleared_at")]
    pub truncated_at: StreamPosition,
    /// The highest position of any streamed event in the change log.
    #[serde(rename = "high")]
    pub high_position: StreamPosition,
    /// The transaction of the event at `high_position`.
    pub txid: Option<i64>,
    /// The order of that event within its transaction.
    pub order: Option<i64>,
    /// The latest record timestamp of any streamed event in the change log.
    pub sent_ms: i64,
    /// The last Debezium snapshot that was loaded.
    pub snapshot: Option<SourceSnapshot>,
    /// The current schema of the source table.
    #[serde(rename = "shape")]
    pub source_schema: SourceSchema,
    /// A copy of `Progress::has_exact_times`.
    #[serde(skip)]
    pub has_exact_times: bool,
}

/// The schema of a source table, as of its latest event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceSchema {
    /// The PostgreSQL schema name and table name.
    pub table: [String; 2],
    /// The column names, in the source's order.
    pub columns: Vec<String>,
    /// The names of the key columns, sorted.
    pub key: Vec<String>,
    /// The LSN of the event that last changed the schema.
    pub lsn: Lsn,
    /// Maps the old name of each renamed column to its current name.
    pub renamed: BTreeMap<String, String>,
}

/// A snapshot that Debezium took of source tables. Its LSN and transaction ID identify it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceSnapshot {
    pub lsn: Lsn,
    pub txid: Option<i64>,
    /// The time of the snapshot, by the database's clock.
    pub time_us: i64,
    /// The timestamp of the snapshot's earliest scanned record.
    pub sent_ms: i64,
    /// True if the stream resumes from before the snapshot, and so repeats changes that the snapshot contains.
    #[serde(rename = "is_ahead")]
    pub is_ahead_of_stream: bool,
}

/// The checkpoint of a current-state table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StateCheckpoint {
    /// The UUID of the change log that the table is built from.
    pub log: String,
    /// The sequence number of the last applied change.
    pub sequence: i64,
    /// The change log's last Iceberg sequence number at the time of the last apply. Unlike `sequence`, it counts
    /// Iceberg commits and not rows.
    #[serde(rename = "commit")]
    pub log_sequence_number: i64,
    /// The names of the key columns.
    pub key: Vec<String>,
    /// The time of the last apply.
    pub at_ms: i64,
}

/// The checkpoint of a whole database, which is stored with its meta log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DatabaseCheckpoint {
    /// The number of the last commit, which is the meta log's `batch` column.
    pub number: i64,
    /// The LSN of the last transaction or database snapshot in the change logs.
    pub lsn: Option<Lsn>,
    /// The source time of that transaction or snapshot.
    pub time_us: Option<i64>,
    /// The LSN that the current-state tables have reached.
    pub applied_lsn: Option<Lsn>,
    /// The source time that the stream must pass before all change logs end at the same transaction. `None` if they
    /// already do.
    #[serde(rename = "uneven_until_us")]
    pub inconsistent_until_us: Option<i64>,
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
    /// Returns true if no row has been logged since the last truncation.
    pub fn is_empty(&self) -> bool {
        self.truncated_sequence == self.sequence
    }
}

impl SourceSnapshot {
    /// Describes the snapshot that `row` belongs to.
    pub fn of(row: &EventMetadata, is_ahead_of_stream: bool) -> Self {
        Self { lsn: row.lsn, txid: row.txid, time_us: row.time_us, sent_ms: row.sent_ms, is_ahead_of_stream }
    }

    /// Returns true if the event is a row of this snapshot.
    pub fn contains(&self, row: &EventMetadata) -> bool {
        matches!(row.op, Op::Snapshot(_)) && (self.lsn, self.txid) == (row.lsn, row.txid)
    }

    /// Returns the latest source commit time that the snapshot may include: its reported time plus a margin of 1 s.
    pub fn read_until_us(&self) -> i64 {
        self.time_us + 1_000_000
    }

    /// Returns true if the event predates this snapshot.
    ///
    /// The event must be earlier by the database's clock, and also by its record's timestamp, so that no event is lost
    /// if one of the two clocks goes backwards. The LSN decides between equal timestamps, and between two snapshots.
    pub fn supersedes(&self, event: &EventMetadata) -> bool {
        let is_earlier_in_stream = match event.op {
            Op::Snapshot(_) => event.time_us < self.time_us && (event.lsn <= self.lsn || event.sent_ms == self.sent_ms),
            _ => self.is_ahead_of_stream && event.sent_ms == self.sent_ms && event.latest_lsn() < self.lsn,
        };
        (event.sent_ms < self.sent_ms || is_earlier_in_stream) && event.time_us <= self.time_us && !self.contains(event)
    }

    /// Returns true if Debezium paused in this event's transaction to take the snapshot. A requested snapshot carries
    /// the ID of the stream's current transaction, and includes its changes, because it had already committed.
    pub fn interrupts(&self, event: &EventMetadata) -> bool {
        self.is_ahead_of_stream
            && self.txid.is_some()
            && self.txid == event.txid
            && event.time_us <= self.read_until_us()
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
