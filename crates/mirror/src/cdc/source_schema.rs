//! Follows a source table's columns, which only its events show.
//!
//! A column has one id in the change log and in the current state. One that is dropped leaves the state, and stays in
//! the log with what it held.

use std::{collections::HashSet, ops::Range};

use coldlog_common::error::{Context, Result, bail};
use iceberg::spec::{NestedFieldRef, Schema};

use super::{checkpoint::SourceSchema, lsn::Lsn};
use crate::{
    library_errors::iceberg_error,
    rows::{Fields, Value, evolve::SchemaDraft, retype::holds},
    settings::TableRule,
};

pub const SEQUENCE: &str = "cdc_sequence";
pub const OP: &str = "cdc_op";
pub const LSN: &str = "cdc_lsn";
pub const TXID: &str = "cdc_txid";
pub const TIME: &str = "cdc_time";
/// In the live view.
pub const RANK: &str = "cdc_rank";
const RESERVED: [&str; 7] = [SEQUENCE, OP, LSN, TXID, TIME, RANK, "cdc_time_by_day"];
pub const TAKE_A_SNAPSHOT: &str = "take a blocking snapshot of the table";

/// A source table as one event shows it.
pub struct EventSchema<'a> {
    /// Each with a sample of its type, or null if the event names none.
    pub columns: Fields<'a>,
    pub key: Vec<String>,
    pub lsn: Lsn,
}

/// By its very name, which may have a dot in it.
pub fn column<'a>(schema: &'a Schema, name: &str) -> Option<&'a NestedFieldRef> {
    schema.as_struct().fields().iter().find(|field| field.name == name)
}

pub fn required<'a>(schema: &'a Schema, name: &str) -> Result<&'a NestedFieldRef> {
    match column(schema, name) {
        Some(field) => Ok(field),
        None => bail!(Refused, "another engine has dropped or renamed the column {name}"),
    }
}

impl SourceSchema {
    /// A column with no type yet has had only nulls, and is left out.
    pub fn fields(&self, log: &Schema) -> impl Iterator<Item = NestedFieldRef> {
        self.columns.iter().filter_map(|name| column(log, name)).cloned()
    }

    pub fn state_schema(&self, log: &Schema) -> Result<Schema> {
        Schema::builder()
            .with_fields(self.fields(log).chain([required(log, SEQUENCE)?.clone()]))
            .build()
            .map_err(iceberg_error)
    }

    /// Nothing has to carry over in a table that `is_empty`, so there any change can be made.
    pub fn follow(
        &mut self,
        log: &mut SchemaDraft,
        shown: EventSchema,
        rule: &TableRule,
        is_empty: bool,
    ) -> Result<()> {
        let names: Vec<String> = shown.columns.iter().map(|(name, _)| name.to_string()).collect();
        if let Some(name) = names.iter().find(|name| RESERVED.contains(&name.to_lowercase().as_str())) {
            bail!(Invalid, "column {name}: the mirror has a column of this name; put it in `drop`");
        }
        let mut lower = HashSet::new();
        if let Some(name) = names.iter().find(|name| !lower.insert(name.to_lowercase())) {
            bail!(Invalid, "column {name}: engines cannot tell its name from another's; put one in `drop`");
        }
        if let Some(name) = shown.key.iter().find(|name| !names.contains(name)) {
            bail!(Invalid, "column {name} is in the key, so it cannot be left out");
        }
        self.columns.retain(|name| !is_dropped(rule, name));
        for hint in &rule.renames {
            if self.columns.contains(&hint.path) && !names.contains(&hint.path) && names.contains(&hint.name) {
                self.rename(log, &hint.path, &hint.name)?;
            }
        }
        if !is_empty {
            renames(&self.columns, &names)?.iter().try_for_each(|(old, new)| self.rename(log, old, new))?;
            if self.key != shown.key {
                let [old, new] = [&self.key, &shown.key].map(|key| key.join(", "));
                bail!(Invalid, "the key has changed from ({old}) to ({new}); {TAKE_A_SNAPSHOT}");
            }
        }
        for (name, sample) in shown.columns {
            let (name, is_new) = (name.to_string(), !self.columns.iter().any(|known| *known == name));
            if is_new {
                retire(log, &name)?;
            }
            retype(log, &name, sample, is_empty)?;
        }
        self.renamed.retain(|old, new| !names.contains(old) && names.contains(new));
        (self.columns, self.key, self.lsn) = (names, shown.key, shown.lsn);
        Ok(())
    }

    fn rename(&mut self, log: &mut SchemaDraft, old: &str, new: &str) -> Result<()> {
        if old.to_lowercase() != new.to_lowercase() {
            retire(log, new)?;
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

pub fn is_dropped(rule: &TableRule, name: &str) -> bool {
    rule.drops.iter().any(|dropped| dropped == name)
}

/// PostgreSQL keeps its columns in order and adds at the end, so a new name before one that stays is a renamed column.
fn renames(old: &[String], new: &[String]) -> Result<Vec<(String, String)>> {
    let staying =
        new.iter().enumerate().filter_map(|(at, name)| Some((old.iter().position(|known| known == name)?, at)));
    let mut renames = Vec::new();
    let mut from = (0, 0);
    for until in staying.chain([(old.len(), new.len())]) {
        if until.0 < from.0 {
            bail!(Invalid, "column {} has moved, so it may not be the same column; {TAKE_A_SNAPSHOT}", new[until.1]);
        }
        let between = |names: &[String], range: Range<usize>| names[range].to_vec();
        let mut gone = between(old, from.0..until.0);
        let come = between(new, from.1..until.1);
        gone.retain(|name| !new.contains(name));
        if let (Some(first_gone), Some(first_come)) = (gone.first(), come.first())
            && (until.1 == new.len() || gone.len() != come.len())
        {
            bail!(
                Invalid,
                "column {} is gone and {} is new; in [[tables]], say `rename = {{ {first_gone:?} = {first_come:?} }}` if it \
                 was renamed, or `drop = [{first_gone:?}]` if it was dropped",
                gone.join(", "),
                come.join(", ")
            );
        }
        renames.extend(gone.into_iter().zip(come));
        from = (until.0 + 1, until.1 + 1);
    }
    Ok(renames)
}

/// Frees a name that the log has from an earlier column.
fn retire(log: &mut SchemaDraft, name: &str) -> Result<()> {
    let fields = log.schema.as_struct().fields();
    let earlier = fields.iter().find(|field| field.name.to_lowercase() == name.to_lowercase()).cloned();
    earlier.map_or(Ok(()), |field| log.rename(&field.name, &format!("{}_{}", field.name, field.id)))
}

fn retype(log: &mut SchemaDraft, name: &str, sample: Value, is_empty: bool) -> Result<()> {
    let row = Value::Struct(vec![(name.into(), sample)]);
    let mut alone = SchemaDraft::new(&Schema::builder().build().map_err(iceberg_error)?, 0, |_| Ok(()));
    alone.absorb_sample(&row).and_then(|()| log.absorb_sample(&row)).context(format_args!("column {name}"))?;
    let (Some(wanted), Some(own)) = (column(&alone.schema, name), column(&log.schema, name)) else { return Ok(()) };
    if holds(own, wanted) {
        return Ok(());
    }
    if !is_empty {
        bail!(
            Invalid,
            "column {name} has changed from {} to {}, which Iceberg cannot express; {TAKE_A_SNAPSHOT}, or put the column in \
             `drop`",
            own.field_type,
            wanted.field_type
        );
    }
    retire(log, name).and_then(|()| log.absorb_sample(&row))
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
