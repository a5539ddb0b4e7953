//! Buffers, validates and writes the rows of a change log's next Iceberg snapshot.

use std::sync::Arc;

use arrow_array::RecordBatch;
use coldlog_common::{
    error::{Error, Kind, Result},
    memory_budget::OverBudget,
};
use iceberg::spec::{Schema, SchemaRef};

use super::{
    recent_keys::RecentKeys,
    toast,
    toast::{PreviousRows, RecordLocation, RowMetadata, UnfilledValue},
};
use crate::{
    cdc::{
        apply::{
            key_encoder::KeyEncoder,
            key_index::{KeyIndex, KeyStore},
        },
        checkpoint::{LogCheckpoint, StateCheckpoint},
        source_schema::TAKE_A_SNAPSHOT,
        table_pair::{TablePair, log_files},
    },
    iceberg::table::{DataWriter, SnapshotChange, StoredFile, Table, TableContents, WrittenFiles, batch_bytes},
    record_memory,
    record_memory::{LARGE_ROW_BYTES, UNSPILLED_COPIES},
    rows::{Columns, MAX_ROW_BYTES, Value, evolve::SchemaDraft},
};

const BATCH_BYTES: usize = 4 << 20;
/// The target size of a batch after its missing TOAST values are filled in. Their sizes are not known in advance, so
/// the filled size of one batch sets the number of missing values that the next may have.
const FILLED_BYTES: usize = 16 << 20;
/// The size limit of a filled batch of several rows. A batch that would be larger is filled in halves.
const MAX_FILLED_BYTES: usize = 2 * FILLED_BYTES;
const INITIAL_MAX_MISSING_VALUES: usize = 64;

/// The writer for one change log in one commit.
pub struct ChangeLogWriter<'a> {
    pair: &'a mut TablePair,
    keys: &'a KeyStore,
    applied: StateCheckpoint,
    /// The checkpoint, including the rows added so far.
    pub logged: LogCheckpoint,
    pub schema: SchemaRef,
    columns: Columns,
    rows: Vec<RowMetadata>,
    missing_values: usize,
    max_missing_values: usize,
    writer: DataWriter,
    /// The groups of finished files, each with the sequence number of its last row.
    written: Vec<(i64, WrittenFiles)>,
    /// The recently written keys, or `None` if the key index must be updated before the next lookup.
    recent_keys: Option<RecentKeys>,
    /// The record whose row failed validation. Rows are validated only when their batch is written, so this can be
    /// earlier than the record that is being converted.
    pub refused: Option<RecordLocation>,
    /// The memory that is left for the current event.
    pub spare_bytes: usize,
}

fn writer(log: &Table, schema: &SchemaRef) -> Result<DataWriter> {
    DataWriter::of_schema(log, schema.clone(), log.metadata().default_partition_spec())
}

impl<'a> ChangeLogWriter<'a> {
    pub fn new(pair: &'a mut TablePair, keys: &'a KeyStore) -> Result<Self> {
        let schema = pair.log.metadata().current_schema().clone();
        Ok(Self {
            keys,
            applied: pair.applied()?,
            logged: pair.logged()?,
            columns: Columns::new(&schema)?,
            rows: Vec::new(),
            missing_values: 0,
            max_missing_values: INITIAL_MAX_MISSING_VALUES,
            writer: writer(&pair.log, &schema)?,
            written: Vec::new(),
            recent_keys: None,
            refused: None,
            spare_bytes: 0,
            schema,
            pair,
        })
    }

    /// Returns an editable copy of the schema.
    pub fn draft(&self) -> SchemaDraft<'static> {
        SchemaDraft::new(
            &self.schema,
            self.pair.log.metadata().last_column_id().max(self.schema.highest_field_id()),
            |_| Ok(()),
        )
    }

    /// Switches to a new schema. Call it while `logged` still has the source schema of the buffered rows.
    pub fn set_schema(&mut self, schema: Schema) -> Result<()> {
        if schema.as_struct() != self.schema.as_struct() {
            self.write()?;
            self.columns = Columns::new(&schema)?;
            self.schema = Arc::new(schema);
            self.close_files(self.logged.sequence)?;
        }
        self.recent_keys = None;
        Ok(())
    }

    /// Registers the row that was just pushed as a truncation.
    pub fn register_truncation(&mut self) -> Result<()> {
        self.register_row(RowMetadata { is_delete: true, ..RowMetadata::default() });
        self.write()?;
        self.logged.truncated_sequence = self.logged.sequence;
        self.recent_keys = None;
        Ok(())
    }

    /// Buffers a row's values. If the row does not fit the schema, returns an error and changes nothing.
    pub fn push(&mut self, row: &Value) -> Result<()> {
        self.columns.max_row_bytes = self.max_row_bytes().min(MAX_ROW_BYTES);
        self.columns.push(row).map_err(record_memory::refuse_if_exceeded)
    }

    fn max_row_bytes(&self) -> usize {
        (self.spare_bytes / UNSPILLED_COPIES).max(LARGE_ROW_BYTES)
    }

    /// Registers the metadata of the row that was just pushed, and advances the sequence number.
    pub fn register_row(&mut self, row: RowMetadata) {
        self.missing_values += row.missing_columns.len();
        self.rows.push(row);
        self.logged.sequence += 1;
    }

    pub fn write_if_due(&mut self) -> Result<()> {
        if self.columns.bytes() >= BATCH_BYTES || self.missing_values >= self.max_missing_values {
            self.write()
        } else {
            Ok(())
        }
    }

    /// Validates the buffered rows, fills in their missing values and writes them.
    pub fn write(&mut self) -> Result<()> {
        let Some(batch) = self.columns.take()? else { return Ok(()) };
        let rows = std::mem::take(&mut self.rows);
        let missing_values = std::mem::take(&mut self.missing_values);
        self.check_new_keys(&batch, &rows)?;
        if missing_values == 0 {
            return self.writer.write(batch);
        }
        let filled_bytes = self.fill_and_write(batch, &rows, self.logged.sequence - rows.len() as i64)?;
        self.max_missing_values = (FILLED_BYTES * missing_values / filled_bytes.max(1)).clamp(1, missing_values * 8);
        Ok(())
    }

    /// Fills in and writes the rows that follow the sequence number `after`. Returns their filled size.
    fn fill_and_write(&mut self, batch: RecordBatch, rows: &[RowMetadata], after: i64) -> Result<usize> {
        // The two rows of a key change stay together.
        let middle = (1..rows.len()).filter(|at| !rows[*at].is_rekeyed).min_by_key(|at| at.abs_diff(rows.len() / 2));
        let max_bytes = if middle.is_some() { MAX_FILLED_BYTES } else { self.max_row_bytes().max(MAX_FILLED_BYTES) };
        match (self.fill(batch.clone(), rows, after, max_bytes), middle) {
            (Err(error), Some(middle)) if OverBudget::caused(&error) => {
                let first = self.fill_and_write(batch.slice(0, middle), &rows[..middle], after)?;
                let rest = batch.slice(middle, rows.len() - middle);
                Ok(first + self.fill_and_write(rest, &rows[middle..], after + middle as i64)?)
            }
            (filled, _) => {
                drop(batch);
                let filled = filled?;
                self.write_in_slices(&filled)?;
                Ok(batch_bytes(&filled))
            }
        }
    }

    /// Writes a filled batch in small slices, because the parquet crate may put a whole slice in one page.
    fn write_in_slices(&mut self, batch: &RecordBatch) -> Result<()> {
        let bytes = batch_bytes(batch);
        match batch.num_rows() {
            count @ 2.. if bytes > BATCH_BYTES => {
                self.write_in_slices(&batch.slice(0, count / 2))?;
                self.write_in_slices(&batch.slice(count / 2, count - count / 2))
            }
            _ if bytes > self.max_row_bytes() => Err(record_memory::exceeded("a row with its unchanged values")),
            _ => self.writer.write(batch.clone()),
        }
    }

    /// Returns the change log, to which none of the written rows are committed yet.
    pub fn log_mut(&mut self) -> &mut Table {
        &mut self.pair.log
    }

    fn close_files(&mut self, sequence: i64) -> Result<()> {
        let written = std::mem::replace(&mut self.writer, writer(&self.pair.log, &self.schema)?).finish()?;
        self.written.extend((!written.files.is_empty()).then_some((sequence, written)));
        Ok(())
    }

    /// Updates the key index up to a sequence number, including rows that are written but not committed.
    fn catch_up(&mut self, index: &KeyIndex, sequence: i64) -> Result<()> {
        self.close_files(sequence)?;
        let TablePair { log, pending, .. } = &mut *self.pair;
        let from = self.applied.sequence.max(self.logged.truncated_sequence);
        index.catch_up(pending, (log, &self.schema), (from, sequence), |after| {
            let uncommitted =
                self.written.iter().filter(|(last, _)| *last > after).flat_map(|(_, written)| &written.files);
            Ok(log_files(log, &self.applied, after)?.into_iter().chain(uncommitted.map(StoredFile::of)).collect())
        })
    }

    fn refuse(&mut self, row: &RowMetadata, message: String) -> Error {
        self.refused = Some(row.record);
        Error::new(Kind::Invalid, message)
    }

    /// Fails if a row that must have a new key has a key that the table already has.
    fn check_new_keys(&mut self, batch: &RecordBatch, rows: &[RowMetadata]) -> Result<()> {
        self.recent_keys.take_if(|recent| recent.is_full());
        let has_new_keys = rows.iter().any(|row| row.requires_new_key);
        if self.recent_keys.is_none() && !has_new_keys {
            return Ok(());
        }
        let Some(key) = KeyEncoder::of(&self.logged.source_schema, &self.schema)? else { return Ok(()) };
        let index = self.keys.index(&self.pair.state.name, key)?;
        let has_state = self.logged.truncated_sequence <= self.applied.sequence;
        if self.recent_keys.is_none() {
            self.catch_up(&index, self.logged.sequence - rows.len() as i64)?;
            let state = &self.pair.state;
            if has_state && !index.is_synced(state)? {
                index.sync(state, &TableContents::of(state)?)?;
            }
        }
        let was_live = |key: &[u8]| match index.is_live_in_pending(key)? {
            Some(is_live) => Ok(is_live),
            None => Ok(has_state && index.state_row_number(key)?.is_some()),
        };
        let Some(at) = self.recent_keys.get_or_insert_default().first_duplicate(batch, rows, &index.key, was_live)?
        else {
            return Ok(());
        };
        let message = format!(
            "the event creates a row whose key ({}) the table already has, so the key is deferrable or not unique, or a delete \
             or a truncation was not sent; give the table a primary key that is NOT DEFERRABLE, set Debezium's \
             skipped.operations=none, and {TAKE_A_SNAPSHOT}",
            self.logged.source_schema.key.join(", ")
        );
        Err(self.refuse(&rows[at], message))
    }

    /// Fills in the batch's missing TOAST values from the pending changes, or else from the current-state table.
    fn fill(&mut self, batch: RecordBatch, rows: &[RowMetadata], after: i64, max_bytes: usize) -> Result<RecordBatch> {
        let Some(key) = KeyEncoder::of(&self.logged.source_schema, &self.schema)? else { return Ok(batch) };
        let index = self.keys.index(&self.pair.state.name, key)?;
        let (batch, unfilled) = toast::fill(batch, rows, &index.key, max_bytes, |keys, columns| {
            self.catch_up(&index, after)?;
            let TablePair { log, state, pending, .. } = &*self.pair;
            let mut earlier = PreviousRows::new(max_bytes);
            let mut in_log = Vec::new();
            let mut elsewhere = Vec::new();
            for (number, key) in keys.iter().enumerate() {
                match index.pending_row_number(key)? {
                    Some(row_number) => in_log.push((number, row_number)),
                    None => elsewhere.push(number),
                }
            }
            earlier.read(log, &pending.numbering, columns, &in_log)?;
            if !elsewhere.is_empty() && self.logged.truncated_sequence <= self.applied.sequence {
                let (numbering, _) = index.sync(state, &TableContents::of(state)?)?;
                let row_number = |number: usize| {
                    index.state_row_number(keys[number]).map(|row_number| Some((number, row_number?))).transpose()
                };
                earlier.read(
                    state,
                    &numbering,
                    columns,
                    &elsewhere.into_iter().filter_map(row_number).collect::<Result<Vec<_>>>()?,
                )?;
            }
            Ok(earlier)
        })?;
        let Some(UnfilledValue { row, column }) = unfilled else { return Ok(batch) };
        let message = format!(
            "the event leaves out the unchanged value of column {}, and the table has no earlier version of the row to take it \
             from; {TAKE_A_SNAPSHOT}",
            batch.schema().field(column).name()
        );
        Err(self.refuse(&rows[row], message))
    }

    /// Closes the files, and returns the change to commit with its checkpoint.
    pub fn finish(mut self) -> Result<(SnapshotChange, LogCheckpoint)> {
        self.write()?;
        self.close_files(self.logged.sequence)?;
        let log = &self.pair.log;
        let mut change = SnapshotChange::new(log);
        change.set_schema(log, Schema::clone(&self.schema))?;
        for (_, mut written) in self.written {
            written.schema = change.schema.clone();
            change.add(log, written)?;
        }
        Ok((change, self.logged))
    }
}
