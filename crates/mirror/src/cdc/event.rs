//! Parses the metadata of Debezium's events: operation, position, transaction and time.

use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::records::Record;
use twox_hash::XxHash3_128;

use super::lsn::{Lsn, StreamPosition};
use crate::rows::{Fields, Value};

/// A message with this prefix names a table that has been dropped.
const DROP_PREFIX: &str = "coldlog.drop";

/// The kind of a Debezium event.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Op {
    /// A row of an initial or blocking snapshot.
    Snapshot(SnapshotEdge),
    /// A row of an incremental snapshot, which is valid at its position in the stream.
    Incremental,
    Create,
    Update,
    Delete,
    Truncate,
    /// A logical decoding message.
    Message,
    /// The start of a transaction.
    Begin,
    /// The end of a transaction.
    #[default]
    End,
}

/// The marker that shows a row's position within its Debezium snapshot. A row has only one marker, so a table with one
/// row lacks either its start marker or its end marker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SnapshotEdge {
    First,
    FirstOfTable,
    Inside,
    LastOfTable,
    Last,
}

/// The fields of an event that determine its order and identity.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventMetadata {
    pub op: Op,
    /// The LSN of the previous commit. `None` until Debezium has seen a commit since its snapshot.
    pub last_commit: Option<Lsn>,
    pub lsn: Lsn,
    pub txid: Option<i64>,
    /// The event's order within its transaction. `None` without transaction metadata.
    pub order: Option<i64>,
    /// The commit time, by the database's clock.
    pub time_us: i64,
    /// The Kafka record's timestamp, which is the only way to order records of different topics.
    pub sent_ms: i64,
    /// A hash that distinguishes the event from others with the same LSN.
    pub digest: u64,
    /// True if the record has a key. An event without one may be resent to a different partition.
    pub has_key: bool,
    /// True if the event is the delete or the create that Debezium sends for a key change.
    pub is_key_change: bool,
    /// True if the event shows that Kafka Connect's converter writes a field's default in place of null.
    pub replaces_nulls: bool,
}

/// Returns the named field, or null if it is absent.
pub fn field<'a, 'r>(fields: &'a Fields<'r>, name: &str) -> &'a Value<'r> {
    fields.iter().find(|(field_name, _)| field_name == name).map_or(&Value::Null, |(_, value)| value)
}

fn nested_field<'a, 'r>(value: &'a Value<'r>, name: &str) -> &'a Value<'r> {
    if let Value::Struct(fields) = value { field(fields, name) } else { &Value::Null }
}

fn text<'a>(value: &'a Value) -> &'a str {
    if let Value::Text(text) = value { text } else { "" }
}

fn missing_field(what: &str) -> Error {
    Error::new(
        Kind::Invalid,
        format!("the record has no {what}, so it is not a Debezium event, or a transform has changed it"),
    )
}

/// Fails unless the record is an untransformed event from Debezium's PostgreSQL connector. A new snapshot cannot fix
/// such a failure until the connector is changed.
pub fn check_origin(fields: &Fields) -> Result<()> {
    let source = field(fields, "source");
    let connector = text(nested_field(source, "connector"));
    if !matches!(source, Value::Struct(_)) || text(field(fields, "op")).is_empty() {
        return Err(missing_field("`op` and `source`").with_advice(
            "remove the connector's transforms, such as ExtractNewRecordState, and then take a blocking snapshot of \
             every table; or mirror the topic with --format json or --format avro",
        ));
    }
    if !matches!(connector, "postgresql" | "") {
        let cause =
            format!("the record comes from Debezium's {connector} connector, but the mirror supports only PostgreSQL");
        return Err(
            Error::new(Kind::Invalid, cause).with_advice("mirror the topic with --format json or --format avro")
        );
    }
    Ok(())
}

/// Returns true if Kafka Connect's converter has replaced a null with a default in the event's `source`.
///
/// From version 3.7, Debezium leaves `source.snapshot` null in a streamed event. The value `false`, which is the
/// field's default, can then only come from the converter.
fn shows_replaced_null(source: &Value) -> bool {
    let version = || text(nested_field(source, "version")).split('.').map_while(|number| number.parse::<u32>().ok());
    text(nested_field(source, "snapshot")) == "false" && version().ge([3, 7])
}

impl Op {
    /// Returns the value of the change log's `cdc_op` column.
    pub fn letter(self) -> &'static str {
        match self {
            Self::Snapshot(_) | Self::Incremental => "r",
            Self::Create => "c",
            Self::Update => "u",
            Self::Delete => "d",
            Self::Truncate | Self::Message | Self::Begin | Self::End => "t",
        }
    }

    /// Returns true for a row of any kind of snapshot.
    pub fn is_read(self) -> bool {
        matches!(self, Self::Snapshot(_) | Self::Incremental)
    }
}

impl EventMetadata {
    /// Parses a record of a table's topic or of the message topic.
    pub fn from_change(fields: &Fields, record: &Record) -> Result<Self> {
        check_origin(fields)?;
        let source = |name: &str| nested_field(field(fields, "source"), name);
        let op = match (text(field(fields, "op")), text(source("snapshot"))) {
            ("r", "incremental") => Op::Incremental,
            ("r", "first") => Op::Snapshot(SnapshotEdge::First),
            ("r", "first_in_data_collection") => Op::Snapshot(SnapshotEdge::FirstOfTable),
            ("r", "last_in_data_collection") => Op::Snapshot(SnapshotEdge::LastOfTable),
            ("r", "last") => Op::Snapshot(SnapshotEdge::Last),
            ("r", _) => Op::Snapshot(SnapshotEdge::Inside),
            ("c", _) => Op::Create,
            ("u", _) => Op::Update,
            ("d", _) => Op::Delete,
            ("t", _) => Op::Truncate,
            ("m", _) => Op::Message,
            _ => return Err(missing_field("known `op`")),
        };
        // The field looks like `["24023128","24023200"]`, and either item may be null.
        let mut sequence =
            text(source("sequence")).split(',').map(|part| part.trim_matches(['[', ']', '"', ' ']).parse());
        let [last_commit, event_lsn] = [(); 2].map(|()| sequence.next().and_then(Result::ok));
        let lsn = source("lsn").as_long().or(event_lsn).or((op == Op::Incremental).then_some(0));
        let time_us = source("ts_us").as_timestamp(0).or_else(|| source("ts_ms").as_timestamp(3));
        let order = nested_field(field(fields, "transaction"), "total_order").as_long();
        let digest = |bytes: &[u8]| XxHash3_128::oneshot_with_seed(op.letter().as_bytes()[0].into(), bytes) as u64;
        let digest = match (record.key.as_deref().filter(|_| op != Op::Message), order) {
            (Some(key), _) => digest(key),
            (None, Some(order)) => digest(&order.to_le_bytes()),
            (None, None) => digest(field(fields, "after").plain().as_bytes()),
        };
        Ok(Self {
            op,
            last_commit: last_commit.map(Lsn),
            lsn: lsn.map(Lsn).ok_or_else(|| missing_field("source.lsn"))?,
            txid: source("txId").as_long(),
            order,
            time_us: time_us.ok_or_else(|| missing_field("source.ts_ms"))?,
            sent_ms: record.timestamp,
            digest,
            has_key: record.key.is_some(),
            is_key_change: record
                .headers
                .clone()
                .any(|(name, _)| name == "__debezium.oldkey" || name == "__debezium.newkey"),
            replaces_nulls: shows_replaced_null(field(fields, "source")),
        })
    }

    /// Parses a record of the transaction topic.
    pub fn from_transaction_boundary(fields: &Fields, sent_ms: i64) -> Result<Self> {
        let op = match text(field(fields, "status")) {
            "BEGIN" => Op::Begin,
            "END" => Op::End,
            _ => return Err(missing_field("known `status`")),
        };
        let id = text(field(fields, "id")).split_once(':');
        let Some((Ok(txid), Ok(lsn))) = id.map(|(txid, lsn)| (txid.parse(), lsn.parse().map(Lsn))) else {
            return Err(missing_field("`id` of the form TXID:LSN"));
        };
        let time_us = field(fields, "ts_ms").as_timestamp(3).ok_or_else(|| missing_field("ts_ms"))?;
        Ok(Self { op, last_commit: Some(lsn), lsn, txid: Some(txid), time_us, sent_ms, ..Self::default() })
    }

    /// Returns the LSN of the source's last commit before the event's transaction. If that LSN is unknown, returns the
    /// event's own LSN.
    pub fn commit_floor(&self) -> Lsn {
        self.last_commit.unwrap_or(self.lsn)
    }

    /// Returns the highest LSN that the stream is known to have reached at this event.
    pub fn latest_lsn(&self) -> Lsn {
        self.commit_floor().max(self.lsn)
    }

    pub fn position(&self) -> StreamPosition {
        StreamPosition { last_commit: self.commit_floor(), lsn: self.lsn }
    }
}

/// Returns each table's name and event count from a transaction's END event.
pub fn event_counts<'a>(fields: &'a Fields) -> impl Iterator<Item = (&'a str, u64)> {
    let items = if let Value::List(items) = field(fields, "data_collections") { &items[..] } else { &[] };
    items.iter().map(|item| {
        (
            text(nested_field(item, "data_collection")),
            nested_field(item, "event_count").as_long().unwrap_or(0).unsigned_abs(),
        )
    })
}

/// Returns the schema name and table name of a change event.
pub fn source_table(fields: &Fields) -> [String; 2] {
    ["schema", "table"].map(|name| text(nested_field(field(fields, "source"), name)).into())
}

/// Returns the table that a `coldlog.drop` message names, or `None` for any other event.
pub fn dropped_table(fields: &Fields) -> Option<String> {
    let message =
        Some(field(fields, "message")).filter(|message| text(nested_field(message, "prefix")) == DROP_PREFIX)?;
    let content = match nested_field(message, "content") {
        // A plain table name contains a dot, so it is never valid Base64.
        Value::Text(text) => BASE64_STANDARD.decode(&**text).unwrap_or_else(|_| text.as_bytes().into()),
        other => other.as_bytes()?.into(),
    };
    String::from_utf8(content).ok()
}
