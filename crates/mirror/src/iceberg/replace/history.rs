//! Records which columns were replaced, and in which commits.
//!
//! A rollback does not restore a table's old schema, so it can bring back files that have only the replaced columns.
//! Such a rollback shows as a `replaced_at` in the progress that is older than a recorded replacement, even after later
//! commits.

use coldlog_common::error::{Error, Kind, Result};
use iceberg::spec::{NestedField, Operation, Schema, Snapshot};
use serde::{Deserialize, Serialize};

use crate::{
    iceberg::{progress::Progress, table::Table},
    library_errors::iceberg_error,
    rows::retype::replace_fields,
};

pub const PROPERTY: &str = "coldlog.replaced-columns";

/// One commit that replaced columns.
#[derive(Serialize, Deserialize)]
pub struct Replacement {
    /// Files with a lower sequence number have the old columns.
    pub sequence: i64,
    /// The schema that has the old columns.
    pub schema: i32,
    /// The old id and the new id of each column.
    pub ids: Vec<[i32; 2]>,
}

/// Returns the table's replacements, oldest first.
pub fn replacements(table: &Table) -> Result<Vec<Replacement>> {
    let damaged =
        |error| Error::new(Kind::Refused, format!("the table property {PROPERTY} is damaged: {error}; remove it"));
    table.property(PROPERTY).map_or(Ok(Vec::new()), serde_json::from_str).map_err(damaged)
}

/// Returns the sequence number of the first replacement that a rollback has undone.
fn first_undone(table: &Table) -> Result<Option<i64>> {
    let mut sequences = replacements(table)?.into_iter().map(|replacement| replacement.sequence).peekable();
    if sequences.peek().is_none() {
        return Ok(None);
    }
    let replaced_at = Progress::of(table)?.replaced_at;
    Ok(sequences.find(|sequence| Some(*sequence) > replaced_at))
}

/// Returns true if the table may have files from before a replacement.
pub fn has_outdated_files(table: &Table) -> Result<bool> {
    Ok(first_undone(table)?.is_some())
}

/// Returns the first snapshot in which another writer rewrote outdated files, and so lost their old columns.
pub fn lossy_snapshot(table: &Table) -> Result<Option<&Snapshot>> {
    let Some(undone) = first_undone(table)? else { return Ok(None) };
    let rewrites_files = |snapshot: &&Snapshot| {
        let summary = snapshot.summary();
        let has = |count: &str| summary.additional_properties.get(count).is_some_and(|count| count != "0");
        summary.operation != Operation::Append && has("added-data-files") && has("deleted-data-files")
    };
    Ok(table.ancestry().take_while(|snapshot| snapshot.sequence_number() > undone).filter(rewrites_files).last())
}

/// Returns the schema for reading a file of this sequence number: the current one, with later replacements undone.
pub fn schema_of_file(table: &Table, sequence: i64) -> Result<Schema> {
    let metadata = table.metadata();
    let mut schema = Schema::clone(metadata.current_schema());
    for replacement in replacements(table)?.iter().rev().take_while(|later| later.sequence > sequence) {
        let gone = || {
            Error::new(
                Kind::Refused,
                format!(
                    "the table's schema {} no longer exists; if the table is a copy, remove its property {PROPERTY}",
                    replacement.schema
                ),
            )
        };
        let before = metadata.schema_by_id(replacement.schema).ok_or_else(gone)?;
        let fields = replace_fields(schema.as_struct(), &mut |field| {
            let [old, _] = replacement.ids.iter().find(|[_, new]| *new == field.id)?;
            Some(NestedField { name: field.name.clone(), ..NestedField::clone(before.field_by_id(*old)?) }.into())
        });
        schema = Schema::builder().with_fields(fields).build().map_err(iceberg_error)?;
    }
    Ok(schema)
}
