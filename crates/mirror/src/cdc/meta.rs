//! The meta log: a row for each commit of a database, with the snapshots that belong together.

use std::sync::Arc;

use coldlog_common::{error::Result, runtime};

use super::{
    cut::Cut,
    marks::{Batch, Loaded},
};
use crate::{
    Lake, TableName,
    appender::Appender,
    layout::Layout,
    rows::{Fields, Value},
    settings::TableRule,
    table::{Change, Table},
};

const FORMAT: &str = "debezium-meta";

impl Batch {
    /// `whole` is the snapshot that the cut loads, if that is of the whole database.
    pub fn pass(&mut self, cut: &Cut, whole: Option<Loaded>) {
        match (cut.through, whole) {
            (Some(end), _) => {
                (self.lsn, self.time_us) = (Some(end.lsn), Some(end.time_us));
                self.uneven_until_us.take_if(|until_us| *until_us < end.time_us);
            }
            // A table that is new to the mirror brings a snapshot of long ago.
            (_, Some(snapshot)) if self.time_us > Some(snapshot.time_us) => self.uneven_until_us = self.time_us,
            (_, Some(snapshot)) => {
                (self.lsn, self.time_us) = (Some(snapshot.lsn), Some(snapshot.time_us));
                (self.snapshot, self.uneven_until_us) = (whole, None);
            }
            _ => {}
        }
        self.uneven_until_us = self.uneven_until_us.max(cut.uneven_until_us);
    }
}

fn row<'a>(batch: &Batch, kind: &'a str, snapshots: Vec<(String, i64)>) -> Fields<'a> {
    let snapshots = snapshots.into_iter().map(|(name, id)| (Value::Text(name.into()), Value::Long(id)));
    vec![
        ("batch".into(), Value::Long(batch.number)),
        ("kind".into(), Value::text(kind)),
        ("lsn".into(), batch.lsn.filter(|_| batch.uneven_until_us.is_none()).map_or(Value::Null, Value::Long)),
        ("applied_lsn".into(), batch.applied_lsn.map_or(Value::Null, Value::Long)),
        ("source_time".into(), batch.time_us.map_or(Value::Null, Value::Timestamptz)),
        ("commit_time".into(), Value::Timestamptz(runtime::now_ms() * 1000)),
        ("snapshots".into(), Value::Map(snapshots.collect())),
    ]
}

pub fn open(lake: &Arc<Lake>, name: &TableName, prefix: &str) -> Result<Table> {
    let sample = Batch { lsn: Some(0), applied_lsn: Some(0), time_us: Some(0), ..Batch::default() };
    let columns = row(&sample, "", vec![(String::new(), 0)]);
    let rule = TableRule { partition_by: Some(Vec::new()), ..TableRule::default() };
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
    let mut appender = Appender::new(meta.clone())?;
    let mut change = Change::new(meta);
    appender.push(&Value::Struct(row(batch, kind, snapshots.map(|(table, id)| (name(table), id)).collect())))?;
    appender.finish()?.1.into_iter().try_for_each(|written| change.add(meta, written))?;
    Ok(change)
}
