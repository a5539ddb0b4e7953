//! What Debezium's records say of themselves.

use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::records::Record;
use twox_hash::XxHash3_128;

use super::lsn::{Lsn, StreamPosition};
use crate::rows::{Fields, Value};

/// A message with this prefix names a table that has been dropped.
const DROP_PREFIX: &str = "coldlog.drop";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Op {
    /// A row of a snapshot that has a beginning and an end.
    Snapshot(SnapshotEdge),
    /// A row of an incremental snapshot, which holds at its place in the stream.
    Incremental,
    Create,
    Update,
    Delete,
    Truncate,
    Message,
    Begin,
    #[default]
    End,
}

/// A row has one of these only, so a table of one row shows no beginning, or no end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SnapshotEdge {
    First,
    FirstOfTable,
    Inside,
    LastOfTable,
    Last,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct EventMetadata {
    pub op: Op,
    /// None until Debezium has seen a commit since its snapshot.
    pub last_commit: Option<Lsn>,
    pub lsn: Lsn,
    pub txid: Option<i64>,
    /// In its transaction. None without transaction metadata.
    pub order: Option<i64>,
    /// Of its commit, by the database's clock.
    pub time_us: i64,
    /// The record's timestamp, which is all that orders records of different topics.
    pub sent_ms: i64,
    /// Tells it from others with its LSN.
    pub digest: u64,
    /// With none, it may come again in another partition.
    pub has_key: bool,
    /// Whether it is the delete or the create of a key change.
    pub is_half: bool,
    /// Whether the converter is seen to write a field's default in place of null.
    pub replaces_nulls: bool,
}

pub fn field<'a, 'r>(fields: &'a Fields<'r>, name: &str) -> &'a Value<'r> {
    fields.iter().find(|(own, _)| own == name).map_or(&Value::Null, |(_, value)| value)
}

fn inner<'a, 'r>(value: &'a Value<'r>, name: &str) -> &'a Value<'r> {
    if let Value::Struct(fields) = value { field(fields, name) } else { &Value::Null }
}

fn text<'a>(value: &'a Value) -> &'a str {
    if let Value::Text(text) = value { text } else { "" }
}

fn lacks(what: &str) -> Error {
    Error::new(
        Kind::Invalid,
        format!("it has no {what}, so it is not a record of Debezium's, or a transform has changed it"),
    )
}

/// Fails for a record that no snapshot would mend while the connector stays as it is.
pub fn check_origin(fields: &Fields) -> Result<()> {
    let source = field(fields, "source");
    let connector = text(inner(source, "connector"));
    if !matches!(source, Value::Struct(_)) || text(field(fields, "op")).is_empty() {
        return Err(lacks("`op` and `source`").with_advice(
            "remove the connector's transforms, such as ExtractNewRecordState, and then take a blocking snapshot of \
             every table; or mirror the topic with --format json or --format avro",
        ));
    }
    if !matches!(connector, "postgresql" | "") {
        let cause = format!("it comes from Debezium's {connector} connector, and the mirror knows PostgreSQL's only");
        return Err(
            Error::new(Kind::Invalid, cause).with_advice("mirror the topic with --format json or --format avro")
        );
    }
    Ok(())
}

/// From 3.7, Debezium leaves `source.snapshot` null in a streamed event, and the field's default is `false`.
fn shows_replaced_null(source: &Value) -> bool {
    let version = || text(inner(source, "version")).split('.').map_while(|number| number.parse::<u32>().ok());
    text(inner(source, "snapshot")) == "false" && version().ge([3, 7])
}

impl Op {
    pub fn letter(self) -> &'static str {
        match self {
            Self::Snapshot(_) | Self::Incremental => "r",
            Self::Create => "c",
            Self::Update => "u",
            Self::Delete => "d",
            Self::Truncate | Self::Message | Self::Begin | Self::End => "t",
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Snapshot(_) | Self::Incremental)
    }
}

impl EventMetadata {
    pub fn of_change(fields: &Fields, record: &Record) -> Result<Self> {
        check_origin(fields)?;
        let source = |name: &str| inner(field(fields, "source"), name);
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
            _ => return Err(lacks("known `op`")),
        };
        // As in `["24023128","24023200"]`, where either may be null.
        let mut sequence =
            text(source("sequence")).split(',').map(|part| part.trim_matches(['[', ']', '"', ' ']).parse());
        let [last_commit, own] = [(); 2].map(|()| sequence.next().and_then(Result::ok));
        let lsn = source("lsn").as_long().or(own).or((op == Op::Incremental).then_some(0));
        let time_us = source("ts_us").as_timestamp(0).or_else(|| source("ts_ms").as_timestamp(3));
        let order = inner(field(fields, "transaction"), "total_order").as_long();
        let digest = |bytes: &[u8]| XxHash3_128::oneshot_with_seed(op.letter().as_bytes()[0].into(), bytes) as u64;
        let digest = match (record.key.as_deref().filter(|_| op != Op::Message), order) {
            (Some(key), _) => digest(key),
            (None, Some(order)) => digest(&order.to_le_bytes()),
            (None, None) => digest(field(fields, "after").plain().as_bytes()),
        };
        Ok(Self {
            op,
            last_commit: last_commit.map(Lsn),
            lsn: lsn.map(Lsn).ok_or_else(|| lacks("source.lsn"))?,
            txid: source("txId").as_long(),
            order,
            time_us: time_us.ok_or_else(|| lacks("source.ts_ms"))?,
            sent_ms: record.timestamp,
            digest,
            has_key: record.key.is_some(),
            is_half: record.headers.clone().any(|(name, _)| name == "__debezium.oldkey" || name == "__debezium.newkey"),
            replaces_nulls: shows_replaced_null(field(fields, "source")),
        })
    }

    /// Of a record of the transaction topic.
    pub fn of_boundary(fields: &Fields, sent_ms: i64) -> Result<Self> {
        let op = match text(field(fields, "status")) {
            "BEGIN" => Op::Begin,
            "END" => Op::End,
            _ => return Err(lacks("known `status`")),
        };
        let id = text(field(fields, "id")).split_once(':');
        let Some((Ok(txid), Ok(lsn))) = id.map(|(txid, lsn)| (txid.parse(), lsn.parse().map(Lsn))) else {
            return Err(lacks("`id` of the form TXID:LSN"));
        };
        let time_us = field(fields, "ts_ms").as_timestamp(3).ok_or_else(|| lacks("ts_ms"))?;
        Ok(Self { op, last_commit: Some(lsn), lsn, txid: Some(txid), time_us, sent_ms, ..Self::default() })
    }

    pub fn floor(&self) -> Lsn {
        self.last_commit.unwrap_or(self.lsn)
    }

    pub fn position(&self) -> StreamPosition {
        StreamPosition { last_commit: self.floor(), lsn: self.lsn }
    }
}

/// Of the end of a transaction: each table's name, and how many events it had.
pub fn counts<'a>(fields: &'a Fields) -> impl Iterator<Item = (&'a str, u64)> {
    let items = if let Value::List(items) = field(fields, "data_collections") { &items[..] } else { &[] };
    items.iter().map(|item| {
        (text(inner(item, "data_collection")), inner(item, "event_count").as_long().unwrap_or(0).unsigned_abs())
    })
}

/// The table that a change is of.
pub fn table(fields: &Fields) -> [String; 2] {
    ["schema", "table"].map(|name| text(inner(field(fields, "source"), name)).into())
}

/// The table that a message says was dropped.
pub fn dropped(fields: &Fields) -> Option<String> {
    let message = Some(field(fields, "message")).filter(|message| text(inner(message, "prefix")) == DROP_PREFIX)?;
    let content = match inner(message, "content") {
        // No table's name is Base64, since it has a dot.
        Value::Text(text) => BASE64_STANDARD.decode(&**text).unwrap_or_else(|_| text.as_bytes().into()),
        other => other.as_bytes()?.into(),
    };
    String::from_utf8(content).ok()
}
