//! Detects multidimensional arrays, which PostgreSQL allows in any array column but Debezium cannot send.
//!
//! In place of each inner array, Debezium sends the Java object's name if the items are text, and otherwise null. A
//! one-dimensional array could hold the same items, so the check queries the source if it is available.

use std::collections::{BTreeSet, HashMap};

use coldlog_common::error::{Context, Result, bail};

use crate::{
    cdc::{
        checkpoint::SourceSnapshot,
        checks::{Baseline, Postgres, SourceColumn, SourceTable, TABLE_SCAN_TIMEOUT, identifier},
        event::{EventMetadata, Op},
        source_schema::TAKE_A_SNAPSHOT,
    },
    iceberg::table::Table,
    rows::{Fields, Value},
};

/// The limit on single-row queries in one commit. After that, one query of the whole table covers the remaining rows.
const MAX_ROW_QUERIES: usize = 1000;
/// The key types whose values in an event are valid PostgreSQL input.
const PLAIN_KEY_TYPES: [&str; 6] = ["int2", "int4", "int8", "text", "varchar", "uuid"];

/// Checks the rows of one table in one commit.
pub struct NestedArrayCheck<'a> {
    /// The source table. It is `None` with `--unchecked-source`, or if the database no longer has the table.
    source: Option<(&'a Postgres, &'a SourceTable)>,
    row_queries: usize,
    /// A cache of whether any source row meets each condition.
    table_answers: HashMap<String, bool>,
    /// The baseline's `nested_arrays`, once they have been read.
    findings: Option<BTreeSet<(String, i64)>>,
}

/// Returns true for text such as `[Ljava.lang.String;@37c3a16f`.
fn is_java_array_name(item: &Value) -> bool {
    let Value::Text(text) = item else { return false };
    let Some((class, hash)) = text.split_once(";@") else { return false };
    class.starts_with('[')
        && class.trim_start_matches('[').starts_with("Ljava.")
        && u32::from_str_radix(hash, 16).is_ok()
}

/// Returns the SQL condition and parameters that find this row in the source, or `None` if its key is unsupported.
fn key_condition(table: &SourceTable, row: &Fields) -> Option<(String, Vec<String>)> {
    let key = table.keys.iter().find(|key| key.is_primary)?;
    let mut terms = Vec::new();
    let mut values = Vec::new();
    for name in &key.columns {
        let column = table.columns.iter().find(|column| column.name == *name && !column.is_array)?;
        let type_name = PLAIN_KEY_TYPES.into_iter().find(|plain| *plain == column.type_name)?;
        let (_, value) = row.iter().find(|(field_name, _)| field_name == name)?;
        // The key may have had another type when the event was sent.
        let fits = match type_name {
            "text" | "varchar" => matches!(value, Value::Text(_)),
            "uuid" => value.as_uuid().is_some(),
            _ => value.plain().parse::<i64>().is_ok(),
        };
        values.push(fits.then(|| value.plain().into_owned())?);
        let cast = if type_name.starts_with("int") { "int8" } else { type_name };
        terms.push(format!("{} = ${}::text::{cast}", identifier(name), values.len()));
    }
    Some((terms.join(" AND "), values))
}

impl<'a> NestedArrayCheck<'a> {
    pub fn new(source: Option<(&'a Postgres, &'a SourceTable)>) -> Self {
        Self { source, row_queries: 0, table_answers: HashMap::new(), findings: None }
    }

    /// Fails if the row has a multidimensional array. Call it before applying the schema's types to the row.
    ///
    /// A finding is stored with the change log, because the source no longer shows it once the row is overwritten.
    pub fn check(
        &mut self,
        row: &Fields,
        event: &EventMetadata,
        loaded: Option<SourceSnapshot>,
        log: &mut Table,
    ) -> Result<()> {
        for (name, value) in row {
            let Value::List(items) = value else { continue };
            let is_nested = match &items[..] {
                [] => false,
                _ if items.iter().all(is_java_array_name) => !self.source_has_java_names(name, row)?,
                _ if items.iter().all(|item| *item == Value::Null) => {
                    let is_nested = self.source_has_nested_array(name, row)?;
                    if is_nested {
                        let mut baseline = Baseline::of(log)?;
                        baseline.nested_arrays.insert((name.to_string(), event.time_us));
                        baseline.store(log)?;
                    }
                    is_nested || self.was_found_earlier(name, event, loaded, log)?
                }
                _ => false,
            };
            if is_nested {
                bail!(
                    Invalid,
                    "column {name} has an array of arrays, which Debezium cannot send; give its values one dimension \
                     or change its type to jsonb, and then {TAKE_A_SNAPSHOT}; or leave the column out with \
                     `drop = [{name:?}]` in [[tables]]"
                );
            }
        }
        Ok(())
    }

    /// Returns true if a check found a nested array in this event, or in an earlier one that no snapshot has replaced.
    fn was_found_earlier(
        &mut self,
        name: &str,
        event: &EventMetadata,
        loaded: Option<SourceSnapshot>,
        log: &Table,
    ) -> Result<bool> {
        // A table that has been dropped can have no snapshot, so a finding must not stop the mirror.
        if self.findings.is_none() && self.source.is_some() {
            self.findings = Some(Baseline::of(log)?.nested_arrays);
        }
        let covers_event = |time_us: i64| match event.op {
            Op::Snapshot(_) => time_us == event.time_us,
            _ => time_us <= event.time_us && loaded.is_none_or(|loaded| loaded.time_us <= time_us),
        };
        Ok(self.findings.iter().flatten().any(|(column, time_us)| column == name && covers_event(*time_us)))
    }

    fn source_has_java_names(&mut self, name: &str, row: &Fields) -> Result<bool> {
        self.source_has(name, row, |column| format!("array_ndims({column}) = 1 AND {column}::text LIKE '%[Ljava.%'"))
    }

    fn source_has_nested_array(&mut self, name: &str, row: &Fields) -> Result<bool> {
        self.source_has(name, row, |column| format!("array_ndims({column}) > 1"))
    }

    /// Returns true if the source row meets a condition on the column. If the row cannot be found, tests all rows.
    fn source_has(&mut self, name: &str, row: &Fields, condition: impl Fn(&str) -> String) -> Result<bool> {
        let Some((postgres, table)) = self.source else { return Ok(false) };
        // If the column has since been renamed, it could be any array column that the row lacks.
        let is_renamed = table.columns.iter().all(|column| column.name != name);
        let is_candidate = |column: &&SourceColumn| {
            column.is_array
                && (column.name == name || is_renamed && row.iter().all(|(field_name, _)| *field_name != column.name))
        };
        let terms: Vec<String> =
            table.columns.iter().filter(is_candidate).map(|column| condition(&identifier(&column.name))).collect();
        if terms.is_empty() {
            return Ok(false);
        }
        let condition = terms.join(" OR ");
        // The result is `None` if there is no such row.
        let query = |key: &str, values: &[String]| {
            let sql = format!("SELECT bool_or(({condition}) IS TRUE) FROM {} WHERE {key}", table.sql_name);
            let parameters: Vec<_> = values.iter().map(|value| value as _).collect();
            postgres.value::<Option<bool>>(&sql, &parameters, TABLE_SCAN_TIMEOUT).context(&table.sql_name)
        };
        if let Some((key, values)) = key_condition(table, row).filter(|_| self.row_queries < MAX_ROW_QUERIES) {
            self.row_queries += 1;
            // If the row is not found, its key may have changed. The key change does not resend a large value, so the
            // whole table is tested below.
            if let Some(answer) = query(&key, &values)? {
                return Ok(answer);
            }
        }
        if let Some(answer) = self.table_answers.get(&condition) {
            return Ok(*answer);
        }
        let answer = query("true", &[])?.unwrap_or(false);
        self.table_answers.insert(condition, answer);
        Ok(answer)
    }
}
