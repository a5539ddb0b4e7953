//! The meta log: a row for each commit of a database, with the snapshots that belong together.

use std::sync::Arc;

use coldlog_common::{error::Result, runtime};

use super::{
    checkpoint::{DatabaseCheckpoint, SourceSnapshot},
    lsn::Lsn,
    scan::cut::Cut,
};
use crate::{
    iceberg::{
        appender::Appender,
        catalog::TableName,
        lakehouse::Lakehouse,
        layout::TableLayout,
        table::{SnapshotChange, Table},
    },
    rows::{Fields, Value},
    settings::TableRule,
};

const FORMAT: &str = "debezium-meta";

impl DatabaseCheckpoint {
    /// `whole` is the snapshot that the cut loads, if that is of the whole database.
    pub fn pass(&mut self, cut: &Cut, whole: Option<SourceSnapshot>) {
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

fn row<'a>(batch: &DatabaseCheckpoint, kind: &'a str, snapshots: Vec<(String, i64)>) -> Fields<'a> {
    let snapshots = snapshots.into_iter().map(|(name, id)| (Value::Text(name.into()), Value::Long(id)));
    vec![
        ("batch".into(), Value::Long(batch.number)),
        ("kind".into(), Value::text(kind)),
        (
            "lsn".into(),
            batch.lsn.filter(|_| batch.uneven_until_us.is_none()).map_or(Value::Null, |lsn| Value::Long(lsn.0)),
        ),
        ("applied_lsn".into(), batch.applied_lsn.map_or(Value::Null, |lsn| Value::Long(lsn.0))),
        ("source_time".into(), batch.time_us.map_or(Value::Null, Value::Timestamptz)),
        ("commit_time".into(), Value::Timestamptz(runtime::now_ms() * 1000)),
        ("snapshots".into(), Value::Map(snapshots.collect())),
    ]
}

pub fn open(lakehouse: &Arc<Lakehouse>, name: &TableName, prefix: &str) -> Result<Table> {
    let sample = DatabaseCheckpoint {
        lsn: Some(Lsn(0)),
        applied_lsn: Some(Lsn(0)),
        time_us: Some(0),
        ..DatabaseCheckpoint::default()
    };
    let columns = row(&sample, "", vec![(String::new(), 0)]);
    let rule = TableRule { partition_by: Some(Vec::new()), ..TableRule::default() };
    TableLayout { name: name.clone(), rule: &rule, format: FORMAT, named_for: Some(prefix), columns }.open(lakehouse)
}

/// `snapshots` has each table's, as they will be after the commit.
pub fn entry<'a>(
    meta: &Table,
    batch: &DatabaseCheckpoint,
    kind: &str,
    snapshots: impl Iterator<Item = (&'a TableName, i64)>,
) -> Result<SnapshotChange> {
    let name =
        |name: &TableName| if name.namespace == meta.name.namespace { name.table.clone() } else { name.to_string() };
    let mut appender = Appender::new(meta.clone())?;
    let mut change = SnapshotChange::new(meta);
    appender.push(&Value::Struct(row(batch, kind, snapshots.map(|(table, id)| (name(table), id)).collect())))?;
    appender.finish()?.1.into_iter().try_for_each(|written| change.add(meta, written))?;
    Ok(change)
}
