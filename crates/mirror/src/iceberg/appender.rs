//! Writes rows to the data files of a table's next snapshot.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use coldlog_common::{error::Result, memory_budget::OverBudget};
use iceberg::spec::SchemaRef;

use super::{
    layout,
    table::{DataWriter, Table, WrittenFiles},
};
use crate::{
    record_memory::LARGE_ROW_BYTES,
    rows::{Columns, MAX_ROW_BYTES, Spill, Value, evolve::SchemaDraft, transform::Row},
    settings::TableRule,
};

/// Rows are handed to the Parquet writer in batches of this size.
const BATCH_BYTES: usize = 1 << 20;

/// Writes rows of one schema to files. A large row is spilled to disk and written by itself.
pub struct RowWriter {
    columns: Columns,
    /// The large rows that have not been written yet, each with its spilled values.
    large_rows: Vec<(RecordBatch, Spill)>,
    is_last_row_large: bool,
    /// The memory that a large row may take, not counting its spilled values.
    max_row_bytes: usize,
    /// The columns in which text is parsed as a number or a time. `None` means all columns.
    parsing_paths: Option<Vec<String>>,
    writer: DataWriter,
}

/// Writes rows to a table whose schema may evolve between rows.
pub struct Appender {
    pub table: Table,
    rows: RowWriter,
    /// The files that were written under earlier schemas.
    written: Vec<WrittenFiles>,
}

impl RowWriter {
    pub fn new(table: &Table, schema: &SchemaRef) -> Result<Self> {
        let writer = DataWriter::of_schema(table, schema.clone(), table.metadata().default_partition_spec())?;
        let mut columns = Columns::new(schema)?;
        columns.max_row_bytes = LARGE_ROW_BYTES;
        Ok(Self {
            columns,
            large_rows: Vec::new(),
            is_last_row_large: false,
            max_row_bytes: MAX_ROW_BYTES,
            parsing_paths: None,
            writer,
        })
    }

    fn parse_text_only_in(&mut self, paths: Vec<String>) {
        self.columns.parse_text_only_in(&self.writer.written.schema, &paths);
        self.parsing_paths = Some(paths);
    }

    /// Adds a row, and returns true if any of its values was rescued.
    pub fn push_rescuing(&mut self, row: &Row) -> Result<bool> {
        self.push_with(|columns| columns.push_rescuing(row))
    }

    /// Adds a row by calling `push`, which is called again with a spill file if the row turns out to be large.
    fn push_with<T>(&mut self, push: impl Fn(&mut Columns) -> Result<T>) -> Result<T> {
        let pushed = push(&mut self.columns);
        self.is_last_row_large = pushed.as_ref().is_err_and(OverBudget::caused);
        if !self.is_last_row_large {
            return pushed;
        }
        let schema = &self.writer.written.schema;
        let mut columns = Columns::new(schema)?;
        self.parsing_paths.iter().for_each(|paths| columns.parse_text_only_in(schema, paths));
        columns.max_row_bytes = self.max_row_bytes;
        columns.spill = Some(self.writer.new_spill()?);
        let pushed = push(&mut columns)?;
        self.large_rows.extend(columns.take()?.zip(columns.spill));
        Ok(pushed)
    }

    fn pop(&mut self) {
        if self.is_last_row_large { drop(self.large_rows.pop()) } else { self.columns.pop() }
    }

    /// Writes the buffered rows if they fill a batch, or if one of them is large.
    pub fn write_if_due(&mut self) -> Result<()> {
        if self.columns.bytes() >= BATCH_BYTES || !self.large_rows.is_empty() { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> Result<()> {
        self.columns.take()?.map_or(Ok(()), |rows| self.writer.write(rows))?;
        self.large_rows.drain(..).try_for_each(|(row, spill)| self.writer.write_large_row(row, spill))
    }

    pub fn finish(mut self) -> Result<WrittenFiles> {
        self.write()?;
        self.writer.finish()
    }
}

impl Appender {
    pub fn new(table: Table) -> Result<Self> {
        let rows = RowWriter::new(&table, table.metadata().current_schema())?;
        Ok(Self { table, rows, written: Vec::new() })
    }

    /// Limits the parsing of text as a number or a time to these columns. In any other column that does not hold text,
    /// a text value is also rescued (see `push_rescuing`).
    pub fn parse_text_only_in(&mut self, paths: Vec<String>) {
        self.rows.parse_text_only_in(paths);
    }

    /// Limits the memory that the next rows may take. A row that needs more fails with [`OverBudget`].
    pub fn limit_row_memory(&mut self, bytes: usize) {
        // Encoding a row takes about as much memory again.
        self.rows.max_row_bytes = (bytes / 2).min(MAX_ROW_BYTES);
    }

    /// Adds a row. If the row does not fit the schema, returns an error and changes nothing.
    pub fn push(&mut self, row: &Value) -> Result<()> {
        self.rows.push_with(|columns| columns.push(row))
    }

    /// Adds a row, and rescues the values that do not fit their columns by storing them as JSON in the `RESCUED`
    /// column. Returns true if any value was rescued.
    pub fn push_rescuing(&mut self, row: &Row) -> Result<bool> {
        self.rows.push_rescuing(row)
    }

    /// Removes the row that was just pushed.
    pub fn pop(&mut self) {
        self.rows.pop();
    }

    pub fn write_if_due(&mut self) -> Result<()> {
        self.rows.write_if_due()
    }

    /// Returns the number of files that finishing now would produce.
    pub fn file_count(&self) -> usize {
        self.rows.writer.file_count() + self.written.iter().map(|written| written.files.len()).sum::<usize>()
    }

    /// Commits a schema change by itself, so that no file ever has a column id that the table has not assigned.
    pub fn evolve(&mut self, rule: &TableRule, change: impl Fn(&mut SchemaDraft)) -> Result<()> {
        self.table.commit(|table| {
            let mut draft = layout::draft_for_rows(table, rule);
            change(&mut draft);
            layout::proposal(table, rule, draft.schema, HashMap::new())
        })
    }

    /// Switches to the table's current schema. Call this after `evolve`.
    pub fn follow_schema(&mut self) -> Result<()> {
        let schema = self.table.metadata().current_schema();
        if schema.schema_id() != self.rows.writer.written.schema.schema_id() {
            let mut rows = RowWriter::new(&self.table, schema)?;
            rows.max_row_bytes = self.rows.max_row_bytes;
            self.rows.parsing_paths.iter().for_each(|paths| rows.parse_text_only_in(paths.clone()));
            self.written.push(std::mem::replace(&mut self.rows, rows).finish()?);
        }
        Ok(())
    }

    /// Closes all files, and returns them with the table.
    pub fn finish(mut self) -> Result<(Table, Vec<WrittenFiles>)> {
        self.written.push(self.rows.finish()?);
        Ok((self.table, self.written))
    }
}
