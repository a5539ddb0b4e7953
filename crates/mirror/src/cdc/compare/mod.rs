//! Compares a current-state table with its source, row by row.
//!
//! The Iceberg snapshot is pinned before the source is read, so the source can only be ahead of it. A row that changed
//! in between counts as equal once the change log has the exact version that was read from the source.

mod cells;
mod differences;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arrow_array::{RecordBatch, cast::AsArray, types::Int64Type};
use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::kafka::Topic;
use iceberg::spec::{NestedFieldRef, Schema};
use serde::Serialize;
use twox_hash::XxHash3_128;

pub use self::differences::DifferenceKind;
use self::{
    cells::ComparedColumn,
    differences::{DIGEST_BYTES, Differences, RowDigest},
};
use super::{
    checkpoint::{LogCheckpoint, StateCheckpoint},
    checks, names,
    names::log_of,
    source_schema,
    source_schema::{OP, SEQUENCE},
    table_pair::{STATE_FORMAT, log_files},
};
use crate::{
    iceberg::{
        catalog::TableName,
        lakehouse::Lakehouse,
        layout::{FORMAT, NAMED_FOR},
        progress::Progress,
        table::{StoredFile, Table, TableContents, arrow_schema_of},
    },
    settings::{MirrorSettings, TableRule, matching_rule},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PRINTED_CHARACTERS: usize = 200;

/// The result of comparing a current-state table with its source.
#[derive(Default, Serialize)]
pub struct Comparison {
    /// The name of the Iceberg table.
    pub table: String,
    /// The name of the source table, as `SCHEMA.TABLE`.
    pub source: String,
    /// The number of rows in the Iceberg table.
    pub table_rows: u64,
    /// The number of rows in the source table.
    pub source_rows: u64,
    /// The number of rows that match the source in the change log, but are not applied yet.
    pub pending_rows: u64,
    /// The number of rows that differ.
    pub differing_rows: u64,
    /// The first differing rows, up to the requested limit.
    pub differences: Vec<RowDifference>,
    /// The columns that were compared only for null or not null.
    pub partly_compared_columns: Vec<String>,
}

/// A row that differs.
#[derive(Serialize)]
pub struct RowDifference {
    /// The row's key, or the start of the row if the table has no key.
    pub key: String,
    /// The way in which the row differs.
    pub kind: DifferenceKind,
    /// The columns whose values differ, for a changed row.
    pub columns: Vec<String>,
}

/// The columns that are compared, with the fields that the Iceberg table has for them.
struct RowLayout {
    cells: Vec<ComparedColumn>,
    fields: Vec<NestedFieldRef>,
    /// The indexes of the key columns in `cells`.
    key: Vec<usize>,
}

/// Compares a current-state table with its source, and lists at most `max_listed` differing rows.
///
/// If rows differ, it waits up to `max_wait` for a running mirror to log the changes that explain them.
pub fn compare(
    lakehouse: &Arc<Lakehouse>,
    settings: &MirrorSettings,
    name: &TableName,
    max_wait: Duration,
    max_listed: usize,
) -> Result<Comparison> {
    let Some(state) = Table::load(lakehouse, name)? else { bail!(NotFound, "there is no table {name}") };
    let topic = state.property(NAMED_FOR).filter(|_| state.property(FORMAT) == Some(STATE_FORMAT));
    let topic = topic.map(Topic::new).transpose()?;
    let Some((topic, [prefix, ..])) = topic.as_ref().and_then(|topic| Some((topic, names::split_topic(topic)?))) else {
        bail!(Refused, "{name} is not the current state of a table that is mirrored with --format debezium");
    };
    let inspection = checks::source_of(settings, prefix)?.inspect(Some(std::slice::from_ref(topic)))?;
    let Some(source) = inspection.table(topic) else {
        bail!(NotFound, "the database has no table for the topic {topic}")
    };
    let rule = matching_rule(&settings.tables, topic);
    let applied = Progress::extension_of::<StateCheckpoint>(&state)?.unwrap_or_default();
    let layout =
        RowLayout::new(source, rule.unwrap_or(&TableRule::default()), state.metadata().current_schema(), &applied);

    let differences = Differences::new(lakehouse)?;
    let mut comparison = Comparison { table: name.to_string(), source: source.full_name(), ..Comparison::default() };
    comparison.table_rows = layout.read_table(&state, &differences)?;
    let expressions: Vec<&str> = layout.cells.iter().map(|cell| &*cell.sql).collect();
    let query = format!("SELECT {} FROM {}", expressions.join(", "), source.sql_name);
    let read_source = inspection.postgres.each_row(&query, |row| {
        let text = |at: usize| row.try_get(at).map_err(|error| Error::new(Kind::Unavailable, error));
        let values = layout.cells.iter().enumerate().map(|(at, cell)| cell.source_text(text(at)?));
        comparison.source_rows += 1;
        differences.add(&layout.digest(&values.collect::<Result<Vec<_>>>()?), -1)
    });
    read_source.context(&source.sql_name)?;
    comparison.pending_rows = layout.follow_log(&state, &applied, &differences, max_wait)?;

    differences.each(!layout.key.is_empty(), |difference| {
        comparison.differing_rows += difference.rows;
        if comparison.differences.len() < max_listed {
            let columns = difference.columns.iter().map(|at| layout.cells[*at].name.clone()).collect();
            comparison.differences.push(RowDifference { key: difference.key, kind: difference.kind, columns });
        }
    })?;
    let partly_compared = layout.cells.iter().filter(|cell| !cell.is_compared_in_full());
    comparison.partly_compared_columns = partly_compared.map(|cell| cell.name.clone()).collect();
    Ok(comparison)
}

impl RowLayout {
    fn new(source: &checks::SourceTable, rule: &TableRule, schema: &Schema, applied: &StateCheckpoint) -> Self {
        let field = |name: &str| source_schema::column(schema, name);
        let cell =
            |column: &checks::SourceColumn| ComparedColumn::new(column, field(&column.name).map(|it| &*it.field_type));
        let cells: Vec<ComparedColumn> = source.mirrored_columns(rule).map(cell).collect();
        let key = applied.key.iter().map(|name| cells.iter().position(|cell| cell.name == *name));
        Self {
            fields: cells.iter().filter_map(|cell| field(&cell.name).cloned()).collect(),
            key: key.collect::<Option<_>>().unwrap_or_default(),
            cells,
        }
    }

    fn digest(&self, values: &[Option<String>]) -> RowDigest {
        let pair = |at: usize| format!("{}={}", self.cells[at].name, serde_json::json!(values[at]));
        let key = match self.key.is_empty() {
            false => self.key.iter().map(|at| pair(*at)).collect::<Vec<_>>().join(" "),
            true => (0..values.len())
                .flat_map(|at| (pair(at) + " ").chars().collect::<Vec<_>>())
                .take(MAX_PRINTED_CHARACTERS)
                .collect::<String>()
                .trim_end()
                .into(),
        };
        let digest = |value: &Option<String>| value.as_ref().map_or(0, |text| XxHash3_128::oneshot(text.as_bytes()));
        let cells = values.iter().flat_map(|value| digest(value).to_le_bytes().into_iter().take(DIGEST_BYTES));
        RowDigest { key, cells: cells.collect() }
    }

    /// Digests a row of an Iceberg table. A column that the table lacks counts as null.
    fn digest_of_table(&self, rows: &RecordBatch, row: usize) -> Result<RowDigest> {
        let value = |cell: &ComparedColumn| {
            rows.column_by_name(&cell.name).map_or(Ok(None), |column| cell.table_text(column, row))
        };
        Ok(self.digest(&self.cells.iter().map(value).collect::<Result<Vec<_>>>()?))
    }

    /// Adds the table's live rows to `differences`, and returns their number.
    fn read_table(&self, state: &Table, differences: &Differences) -> Result<u64> {
        let sequence = source_schema::required(state.metadata().current_schema(), SEQUENCE)?;
        let schema = arrow_schema_of(self.fields.iter().chain([sequence]).cloned())?;
        let contents = TableContents::of(state)?;
        let files: Vec<&StoredFile> = contents.data.iter().map(|(file, _)| file).collect();
        let mut count = 0;
        for (file, living) in files.iter().zip(contents.live_rows(state, &files)?) {
            file.read(state, &schema, |before, rows| {
                let is_living =
                    |row: &usize| before as usize + row < living.len() && living.value(before as usize + row);
                for row in (0..rows.num_rows()).filter(is_living) {
                    differences.add(&self.digest_of_table(&rows, row)?, 1)?;
                    count += 1;
                }
                Ok(())
            })?;
        }
        Ok(count)
    }

    /// Removes the differences that later changes explain, and returns their number.
    fn follow_log(
        &self,
        state: &Table,
        applied: &StateCheckpoint,
        differences: &Differences,
        max_wait: Duration,
    ) -> Result<u64> {
        let began = Instant::now();
        let mut sequence = applied.sequence;
        let mut explained = 0;
        while !differences.is_empty()? {
            let Some(log) = Table::load(&state.lakehouse, &log_of(&state.name))? else { break };
            explained += self.read_log(&log, applied, sequence, differences)?;
            sequence = Progress::extension_of::<LogCheckpoint>(&log)?.map_or(sequence, |logged| logged.sequence);
            if began.elapsed() >= max_wait || differences.is_empty()? {
                break;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(explained)
    }

    fn read_log(&self, log: &Table, applied: &StateCheckpoint, after: i64, differences: &Differences) -> Result<u64> {
        let cdc_columns =
            [SEQUENCE, OP].map(|name| source_schema::required(log.metadata().current_schema(), name).cloned());
        let schema = arrow_schema_of(
            cdc_columns.into_iter().collect::<Result<Vec<_>>>()?.into_iter().chain(self.fields.clone()),
        )?;
        let mut explained = 0;
        for file in log_files(log, applied, after)? {
            file.read(log, &schema, |_, rows| {
                let sequences = rows.column(0).as_primitive::<Int64Type>();
                let operations = rows.column(1).as_string::<i32>();
                for row in (0..rows.num_rows()).filter(|row| sequences.value(*row) > after) {
                    let digest = self.digest_of_table(&rows, row)?;
                    explained += match operations.value(row) {
                        "t" => differences.resolve_truncation()?,
                        "d" => differences.resolve_delete(&digest.key)?,
                        _ => differences.resolve_version(&digest, !self.key.is_empty())?.into(),
                    };
                }
                Ok(())
            })?;
        }
        Ok(explained as u64)
    }
}
