//! Writes rows to the data files of a table's next snapshot.

use std::collections::HashMap;

use coldlog_common::error::Result;
use iceberg::spec::SchemaRef;

use super::{
    layout,
    table::{DataWriter, Table, WrittenFiles},
};
use crate::{
    rows::{Columns, Value, evolve::SchemaDraft, transform::Row},
    settings::TableRule,
};

/// Rows are handed to the Parquet writer in batches of this size.
const BATCH_BYTES: usize = 1 << 20;

/// Writes rows of one schema to files.
pub struct RowWriter {
    pub columns: Columns,
    writer: DataWriter,
}

/// Writes rows to a table whose schema may evolve between rows.
pub struct Appender {
    pub table: Table,
    rows: RowWriter,
    /// The files that were written under earlier schemas.
    written: Vec<WrittenFiles>,
    /// The columns in which text is parsed as a number or a time. `None` means all columns.
    parsing_paths: Option<Vec<String>>,
}

impl RowWriter {
    pub fn new(table: &Table, schema: &SchemaRef) -> Result<Self> {
        let writer = DataWriter::of_schema(table, schema.clone(), table.metadata().default_partition_spec())?;
        Ok(Self { columns: Columns::new(schema)?, writer })
    }

    /// Writes the buffered rows if they fill a batch.
    pub fn write_if_due(&mut self) -> Result<()> {
        if self.columns.bytes() >= BATCH_BYTES { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> Result<()> {
        self.columns.take()?.map_or(Ok(()), |rows| self.writer.write(rows))
    }

    pub fn finish(mut self) -> Result<WrittenFiles> {
        self.write()?;
        self.writer.finish()
    }
}

impl Appender {
    pub fn new(table: Table) -> Result<Self> {
        let rows = RowWriter::new(&table, table.metadata().current_schema())?;
        Ok(Self { table, rows, written: Vec::new(), parsing_paths: None })
    }

    /// Limits the parsing of text as a number or a time to these columns. In any other column that does not hold text,
    /// a text value is also rescued (see `push_rescuing`).
    pub fn parse_text_only_in(&mut self, paths: Vec<String>) {
        self.rows.columns.parse_text_only_in(self.table.metadata().current_schema(), &paths);
        self.parsing_paths = Some(paths);
    }

    /// Adds a row. If the row does not fit the schema, returns an error and changes nothing.
    pub fn push(&mut self, row: &Value) -> Result<()> {
        self.rows.columns.push(row)
    }

    /// Adds a row, and rescues the values that do not fit their columns by storing them as JSON in the `RESCUED`
    /// column. Returns true if any value was rescued.
    pub fn push_rescuing(&mut self, row: &Row) -> Result<bool> {
        self.rows.columns.push_rescuing(row)
    }

    /// Removes the row that was just pushed.
    pub fn pop(&mut self) {
        self.rows.columns.pop();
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
            self.parsing_paths.iter().for_each(|paths| rows.columns.parse_text_only_in(schema, paths));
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
