//! Tracks a source table's schema from its events, and evolves the Iceberg schemas to match.
//!
//! A column has the same field ID in the change log and in the current-state table. A dropped column is removed from
//! the current-state table, but stays in the change log with its old values.

use std::{collections::HashSet, ops::Range};

use coldlog_common::error::{Context, Result, bail};
use iceberg::spec::{NestedFieldRef, Schema};

use super::{checkpoint::SourceSchema, lsn::Lsn};
use crate::{
    library_errors::iceberg_error,
    rows::{Fields, Value, evolve::SchemaDraft, retype::can_hold},
    settings::TableRule,
};

pub const SEQUENCE: &str = "cdc_sequence";
pub const OP: &str = "cdc_op";
pub const LSN: &str = "cdc_lsn";
pub const TXID: &str = "cdc_txid";
pub const TIME: &str = "cdc_time";
/// A column that only the live view's query uses.
pub const RANK: &str = "cdc_rank";
/// The names that a source column must not have. `cdc_time_by_day` is the change log's partition field.
const RESERVED: [&str; 7] = [SEQUENCE, OP, LSN, TXID, TIME, RANK, "cdc_time_by_day"];
pub const TAKE_A_SNAPSHOT: &str = "take a blocking snapshot of the table";

/// The schema of a source table according to one event.
pub struct EventSchema<'a> {
    /// Each column with a sample value of its type, or null if the event has no schema.
    pub columns: Fields<'a>,
    pub key: Vec<String>,
    pub lsn: Lsn,
}

/// Finds a top-level column by its exact name, which may contain a dot.
pub fn column<'a>(schema: &'a Schema, name: &str) -> Option<&'a NestedFieldRef> {
    schema.as_struct().fields().iter().find(|field| field.name == name)
}

/// Finds a column that the mirror depends on, and fails if it is missing.
pub fn required<'a>(schema: &'a Schema, name: &str) -> Result<&'a NestedFieldRef> {
    match column(schema, name) {
        Some(field) => Ok(field),
        None => bail!(Refused, "another engine has dropped or renamed the column {name}"),
    }
}

impl SourceSchema {
    /// Returns the change log's fields for the current columns. It omits a column that has had only nulls and so has no
    /// type yet.
    pub fn fields(&self, log: &Schema) -> impl Iterator<Item = NestedFieldRef> {
        self.columns.iter().filter_map(|name| column(log, name)).cloned()
    }

    /// Returns the schema that the current-state table should have.
    pub fn state_schema(&self, log: &Schema) -> Result<Schema> {
        Schema::builder()
            .with_fields(self.fields(log).chain([required(log, SEQUENCE)?.clone()]))
            .build()
            .map_err(iceberg_error)
    }

    /// Updates this schema and the change log's to match an event. If the table `is_empty`, no values need to be
    /// preserved, so any change is allowed.
    pub fn follow(
        &mut self,
        log: &mut SchemaDraft,
        event_schema: EventSchema,
        rule: &TableRule,
        is_empty: bool,
    ) -> Result<()> {
        let names: Vec<String> = event_schema.columns.iter().map(|(name, _)| name.to_string()).collect();
        if let Some(name) = names.iter().find(|name| RESERVED.contains(&name.to_lowercase().as_str())) {
            bail!(Invalid, "column {name}: the mirror reserves this name; add the column to `drop` in [[tables]]");
        }
        let mut lower = HashSet::new();
        if let Some(name) = names.iter().find(|name| !lower.insert(name.to_lowercase())) {
            bail!(
                Invalid,
                "column {name}: its name differs from another column's only in case, so query engines cannot tell them apart; add one to `drop` in [[tables]]"
            );
        }
        if let Some(name) = event_schema.key.iter().find(|name| !names.contains(name)) {
            bail!(Invalid, "column {name} is in the key, so it cannot be left out");
        }
        self.columns.retain(|name| !is_dropped(rule, name));
        for rename in &rule.renames {
            if self.columns.contains(&rename.path) && !names.contains(&rename.path) && names.contains(&rename.name) {
                self.rename(log, &rename.path, &rename.name)?;
            }
        }
        if !is_empty {
            renames(&self.columns, &names)?.iter().try_for_each(|(old, new)| self.rename(log, old, new))?;
            if self.key != event_schema.key {
                let [old, new] = [&self.key, &event_schema.key].map(|key| key.join(", "));
                bail!(Invalid, "the key has changed from ({old}) to ({new}); {TAKE_A_SNAPSHOT}");
            }
        }
        for (name, sample) in event_schema.columns {
            let name = name.to_string();
            let is_new = !self.columns.contains(&name);
            if is_new {
                free_column_name(log, &name)?;
            }
            retype(log, &name, sample, is_empty)?;
        }
        self.renamed.retain(|old, new| !names.contains(old) && names.contains(new));
        self.columns = names;
        self.key = event_schema.key;
        self.lsn = event_schema.lsn;
        Ok(())
    }

    fn rename(&mut self, log: &mut SchemaDraft, old: &str, new: &str) -> Result<()> {
        if old.to_lowercase() != new.to_lowercase() {
            free_column_name(log, new)?;
        }
        log.rename(old, new)?;
        self.columns.retain(|name| name != new);
        let names = self.columns.iter_mut().chain(&mut self.key).chain(self.renamed.values_mut());
        names.filter(|name| *name == old).for_each(|name| *name = new.into());
        self.key.sort();
        self.renamed.insert(old.into(), new.into());
        Ok(())
    }
}

/// Returns true if the rule's `drop` setting lists the column.
pub fn is_dropped(rule: &TableRule, name: &str) -> bool {
    rule.drops.iter().any(|dropped| dropped == name)
}

/// Infers which columns were renamed. PostgreSQL keeps columns in order and adds new ones at the end, so a new name
/// that precedes a retained column must be a rename.
fn renames(old: &[String], new: &[String]) -> Result<Vec<(String, String)>> {
    let retained =
        new.iter().enumerate().filter_map(|(at, name)| Some((old.iter().position(|known| known == name)?, at)));
    let mut renames = Vec::new();
    let mut from = (0, 0);
    for until in retained.chain([(old.len(), new.len())]) {
        if until.0 < from.0 {
            bail!(Invalid, "column {} has moved, so it may not be the same column; {TAKE_A_SNAPSHOT}", new[until.1]);
        }
        let between = |names: &[String], range: Range<usize>| names[range].to_vec();
        let mut removed = between(old, from.0..until.0);
        let added = between(new, from.1..until.1);
        removed.retain(|name| !new.contains(name));
        if let (Some(first_removed), Some(first_added)) = (removed.first(), added.first())
            && (until.1 == new.len() || removed.len() != added.len())
        {
            bail!(
                Invalid,
                "column {} is gone and {} is new; in [[tables]], write `rename = {{ {first_removed:?} = {first_added:?} }}` if it \
                 was renamed, or `drop = [{first_removed:?}]` if it was dropped",
                removed.join(", "),
                added.join(", ")
            );
        }
        renames.extend(removed.into_iter().zip(added));
        from = (until.0 + 1, until.1 + 1);
    }
    Ok(renames)
}

/// Renames an earlier column of the change log, if there is one with this name, so that the name can be reused.
fn free_column_name(log: &mut SchemaDraft, name: &str) -> Result<()> {
    let fields = log.schema.as_struct().fields();
    let earlier = fields.iter().find(|field| field.name.to_lowercase() == name.to_lowercase()).cloned();
    earlier.map_or(Ok(()), |field| log.rename(&field.name, &format!("{}_{}", field.name, field.id)))
}

/// Adds the column or widens its type. An incompatible type is an error unless the table is empty.
fn retype(log: &mut SchemaDraft, name: &str, sample: Value, is_empty: bool) -> Result<()> {
    let row = Value::Struct(vec![(name.into(), sample)]);
    let mut standalone = SchemaDraft::new(&Schema::builder().build().map_err(iceberg_error)?, 0, |_| Ok(()));
    standalone.absorb_sample(&row).and_then(|()| log.absorb_sample(&row)).context(format_args!("column {name}"))?;
    let (Some(wanted), Some(current)) = (column(&standalone.schema, name), column(&log.schema, name)) else {
        return Ok(());
    };
    if can_hold(current, wanted) {
        return Ok(());
    }
    if !is_empty {
        bail!(
            Invalid,
            "column {name} has changed from {} to {}, which Iceberg cannot express; {TAKE_A_SNAPSHOT}, or put the column in \
             `drop`",
            current.field_type,
            wanted.field_type
        );
    }
    free_column_name(log, name).and_then(|()| log.absorb_sample(&row))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rename_is_inferred_only_where_nothing_else_explains_it() {
        let names = |text: &str| text.chars().map(String::from).collect::<Vec<_>>();
        let found = |old, new| {
            renames(&names(old), &names(new))
                .ok()
                .map(|pairs| pairs.into_iter().map(|(old, new)| old + &new).collect::<String>())
        };
        assert_eq!([found("abc", "abcd"), found("abc", "ac"), found("abc", "axbc")], [(); 3].map(|()| Some("".into())));
        assert_eq!([found("abc", "axc"), found("abcd", "xycde")], [Some("bx".into()), Some("axby".into())]);
        assert_eq!([found("abc", "abx"), found("abcd", "axd"), found("abc", "acb")], [None, None, None]);
    }
}
