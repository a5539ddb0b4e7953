//! Rewrites one data file, under another schema or without some of its rows.

use std::collections::HashSet;

use coldlog_common::error::{Result, bail};
use iceberg::spec::{NestedField, Schema, SchemaRef};
use roaring::RoaringTreemap;

use super::{StoredDrops, stored_row};
use crate::{
    iceberg::{
        appender::RowWriter,
        table::{StoredFile, Table, WrittenFiles, arrow_schema_of},
    },
    rows::{RESCUED, transform::Row},
    settings::TableRule,
};

/// The settings and results of rewriting data files.
pub struct FileRewrite<'a> {
    rule: &'a TableRule,
    old: &'a Schema,
    new: &'a SchemaRef,
    /// The positions of the rows to leave out.
    pub removed_rows: Option<&'a RoaringTreemap>,
    /// Removes the rule's dropped fields from the rows, if it is set.
    pub drops: Option<StoredDrops<'a>>,
    /// A further change to each row.
    pub change_row: Option<fn(&mut Row)>,
    pub rescued_rows: u64,
}

impl<'a> FileRewrite<'a> {
    pub fn new(rule: &'a TableRule, old: &'a Schema, new: &'a SchemaRef) -> Self {
        Self { rule, old, new, removed_rows: None, drops: None, change_row: None, rescued_rows: 0 }
    }

    /// Rewrites the file, and returns the new, uncommitted files.
    pub fn run(&mut self, table: &Table, stored: &StoredFile) -> Result<WrittenFiles> {
        let mut writer = RowWriter::new(table, self.new)?;
        let fields = self.old.as_struct().fields();
        let is_changed = |field: &&NestedField| self.new.field_by_id(field.id).is_none_or(|new| **new != **field);
        let changed = fields.iter().map(|field| &**field).filter(is_changed);
        let changed: HashSet<String> = changed.map(|field| field.name.to_lowercase()).collect();
        let is_kept = |position: u64| self.removed_rows.is_none_or(|removed| !removed.contains(position));
        stored.read(table, &arrow_schema_of(fields.iter().cloned())?, |before, rows| {
            for at in (0..rows.num_rows()).filter(|at| is_kept(before + *at as u64)) {
                let mut row = stored_row::read(self.rule, [self.old, self.new], &changed, &rows, at)?;
                self.drops.iter_mut().for_each(|drops| drops.apply(&mut row));
                self.change_row.iter().for_each(|change| change(&mut row));
                let is_rescued = writer.push_rescuing(&row)?;
                if is_rescued && self.new.field_by_name(RESCUED).is_none() {
                    bail!(Refused, "a value fits no column, and the table has no column {RESCUED}");
                }
                self.rescued_rows += u64::from(is_rescued);
                writer.write_if_due()?;
            }
            Ok(())
        })?;
        writer.finish()?.check_rows(stored.rows - self.removed_rows.map_or(0, RoaringTreemap::len))
    }
}
