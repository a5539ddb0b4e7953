//! The meta log: an Iceberg table with one row for each commit that the mirror makes to a database's tables. The row
//! lists the Iceberg snapshots that belong together.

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
    /// Advances the checkpoint past a cut. `database_snapshot` is the snapshot that the cut loads, if it covers the
    /// whole database.
    pub fn advance(&mut self, cut: &Cut, database_snapshot: Option<SourceSnapshot>) {
        match (cut.last_end, database_snapshot) {
            (Some(end), _) => {
                self.lsn = Some(end.lsn);
                self.time_us = Some(end.time_us);
                self.inconsistent_until_us.take_if(|until_us| *until_us < end.time_us);
            }
            // A newly mirrored table can have a Debezium snapshot that is older than the checkpoint. The tables are
            // then inconsistent until that table catches up.
            (_, Some(snapshot)) if self.time_us > Some(snapshot.time_us) => self.inconsistent_until_us = self.time_us,
            (_, Some(snapshot)) => {
                self.lsn = Some(snapshot.lsn);
                self.time_us = Some(snapshot.time_us);
                self.snapshot = database_snapshot;
                self.inconsistent_until_us = None;
            }
            _ => {}
        }
        self.inconsistent_until_us = self.inconsistent_until_us.max(cut.inconsistent_until_us);
    }
}

fn row<'a>(checkpoint: &DatabaseCheckpoint, kind: &'a str, snapshots: Vec<(String, i64)>) -> Fields<'a> {
    let snapshots = snapshots.into_iter().map(|(name, id)| (Value::Text(name.into()), Value::Long(id)));
    vec![
        ("batch".into(), Value::Long(checkpoint.number)),
        ("kind".into(), Value::text(kind)),
        (
            "lsn".into(),
            checkpoint
                .lsn
                .filter(|_| checkpoint.inconsistent_until_us.is_none())
                .map_or(Value::Null, |lsn| Value::Long(lsn.0)),
        ),
        ("applied_lsn".into(), checkpoint.applied_lsn.map_or(Value::Null, |lsn| Value::Long(lsn.0))),
        ("source_time".into(), checkpoint.time_us.map_or(Value::Null, Value::Timestamptz)),
        ("commit_time".into(), Value::Timestamptz(runtime::now_ms() * 1000)),
        ("snapshots".into(), Value::Map(snapshots.collect())),
    ]
}

/// Opens the meta log, and creates it if needed.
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

/// Writes the meta log's row for a commit. `snapshots` has each table's Iceberg snapshot ID after that commit.
pub fn entry<'a>(
    meta: &Table,
    checkpoint: &DatabaseCheckpoint,
    kind: &str,
    snapshots: impl Iterator<Item = (&'a TableName, i64)>,
) -> Result<SnapshotChange> {
    let name =
        |name: &TableName| if name.namespace == meta.name.namespace { name.table.clone() } else { name.to_string() };
    let mut appender = Appender::new(meta.clone())?;
    let mut change = SnapshotChange::new(meta);
    appender.push(&Value::Struct(row(checkpoint, kind, snapshots.map(|(table, id)| (name(table), id)).collect())))?;
    appender.finish()?.1.into_iter().try_for_each(|written| change.add(meta, written))?;
    Ok(change)
}
