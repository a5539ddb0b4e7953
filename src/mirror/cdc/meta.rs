//! The meta log: a row for each commit of a database, with the snapshots that belong together.

use std::sync::Arc;

use super::marks::Batch;
use crate::{
    ambient,
    error::Result,
    mirror::{
        Lake, TableName,
        appender::Appender,
        layout::Layout,
        rows::{Fields, Value},
        settings::TableRule,
        table::{Change, Table},
    },
};

const FORMAT: &str = "debezium-meta";

fn row<'a>(batch: &Batch, kind: &'a str, snapshots: Vec<(String, i64)>) -> Fields<'a> {
    let snapshots = snapshots.into_iter().map(|(name, id)| (Value::Text(name.into()), Value::Long(id)));
    vec![
        ("batch".into(), Value::Long(batch.number)),
        ("kind".into(), Value::text(kind)),
        ("lsn".into(), batch.lsn.map_or(Value::Null, Value::Long)),
        ("applied_lsn".into(), batch.applied_lsn.map_or(Value::Null, Value::Long)),
        ("source_time".into(), batch.time_us.map_or(Value::Null, Value::Timestamptz)),
        ("commit_time".into(), Value::Timestamptz(ambient::now_ms() * 1000)),
        ("snapshots".into(), Value::Map(snapshots.collect())),
    ]
}

pub fn open(lake: &Arc<Lake>, name: &TableName, prefix: &str) -> Result<Table> {
    let sample = Batch { lsn: Some(0), applied_lsn: Some(0), time_us: Some(0), ..Batch::default() };
    let (columns, rule) = (
        row(&sample, "", vec![(String::new(), 0)]),
        TableRule { partition_by: Some(Vec::new()), ..TableRule::default() },
    );
    Layout { name: name.clone(), rule: &rule, format: FORMAT, named_for: Some(prefix), columns }.open(lake)
}

/// `snapshots` has each table's, as they will be after the commit.
pub fn entry<'a>(
    meta: &Table,
    batch: &Batch,
    kind: &str,
    snapshots: impl Iterator<Item = (&'a TableName, i64)>,
) -> Result<Change> {
    let name =
        |name: &TableName| if name.namespace == meta.name.namespace { name.table.clone() } else { name.to_string() };
    let (mut appender, mut change) = (Appender::new(meta.clone())?, Change::new(meta));
    appender.push(&Value::Struct(row(batch, kind, snapshots.map(|(table, id)| (name(table), id)).collect())))?;
    appender.finish()?.1.into_iter().try_for_each(|written| change.add(meta, written))?;
    Ok(change)
}
