//! Rows on their way into a change log's next snapshot.

use std::sync::Arc;

use arrow_array::RecordBatch;
use coldlog_common::error::{Error, Kind, Result};
use iceberg::spec::{Schema, SchemaRef};

use super::{
    recent_keys::RecentKeys,
    toast,
    toast::{Earlier, RecordPlace, Row, Unfilled},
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
    iceberg::table::{DataWriter, SnapshotChange, StoredFile, Table, TableContents, WrittenFiles},
    rows::{Columns, Value, evolve::SchemaDraft},
};

const BATCH_BYTES: usize = 4 << 20;
/// A batch grows when its holes are filled, so it takes as many as came to about this last time.
const FILLED_BYTES: usize = 16 << 20;
const FIRST_HOLES: usize = 64;

pub struct ChangeLogWriter<'a> {
    pair: &'a mut TablePair,
    keys: &'a KeyStore,
    applied: StateCheckpoint,
    /// With the rows so far.
    pub logged: LogCheckpoint,
    pub schema: SchemaRef,
    columns: Columns,
    rows: Vec<Row>,
    holes: usize,
    most_holes: usize,
    writer: DataWriter,
    /// Each with the last sequence in it.
    written: Vec<(i64, WrittenFiles)>,
    /// None where the key index has to catch up before it is asked.
    recent_keys: Option<RecentKeys>,
    /// The record to blame for the last error. A row is checked only when its batch is written.
    pub refused: Option<RecordPlace>,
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
            holes: 0,
            most_holes: FIRST_HOLES,
            writer: writer(&pair.log, &schema)?,
            written: Vec::new(),
            recent_keys: None,
            refused: None,
            schema,
            pair,
        })
    }

    pub fn draft(&self) -> SchemaDraft<'static> {
        SchemaDraft::new(
            &self.schema,
            self.pair.log.metadata().last_column_id().max(self.schema.highest_field_id()),
            |_| Ok(()),
        )
    }

    /// While `logged` still has the shape of the rows so far.
    pub fn adopt(&mut self, schema: Schema) -> Result<()> {
        if schema.as_struct() != self.schema.as_struct() {
            self.write()?;
            (self.columns, self.schema) = (Columns::new(&schema)?, Arc::new(schema));
            self.close_files(self.logged.sequence)?;
        }
        self.recent_keys = None;
        Ok(())
    }

    /// For a row that empties the table, and was pushed last.
    pub fn count_truncation(&mut self) -> Result<()> {
        self.count(Row { is_delete: true, ..Row::default() });
        self.write()?;
        self.logged.cleared = self.logged.sequence;
        self.recent_keys = None;
        Ok(())
    }

    /// An error means that the row does not fit, and nothing has changed.
    pub fn push(&mut self, row: &Value) -> Result<()> {
        self.columns.push(row)
    }

    /// For the row that was pushed last.
    pub fn count(&mut self, row: Row) {
        self.holes += row.holes.len();
        self.rows.push(row);
        self.logged.sequence += 1;
    }

    pub fn write_if_due(&mut self) -> Result<()> {
        if self.columns.bytes() >= BATCH_BYTES || self.holes >= self.most_holes { self.write() } else { Ok(()) }
    }

    pub fn write(&mut self) -> Result<()> {
        let Some(mut batch) = self.columns.take()? else { return Ok(()) };
        let rows = std::mem::take(&mut self.rows);
        let holes = std::mem::take(&mut self.holes);
        self.check_new_keys(&batch, &rows)?;
        if holes > 0 {
            batch = self.fill(batch, &rows)?;
            self.most_holes = (FILLED_BYTES * holes / batch.get_array_memory_size().max(1)).clamp(1, holes * 8);
        }
        self.writer.write(batch)
    }

    fn close_files(&mut self, sequence: i64) -> Result<()> {
        let written = std::mem::replace(&mut self.writer, writer(&self.pair.log, &self.schema)?).finish()?;
        self.written.extend((!written.files.is_empty()).then_some((sequence, written)));
        Ok(())
    }

    /// Brings the index up to a sequence, with the rows that are written and not committed.
    fn catch_up(&mut self, index: &KeyIndex, sequence: i64) -> Result<()> {
        self.close_files(sequence)?;
        let TablePair { log, pending, .. } = &mut *self.pair;
        let from = self.applied.sequence.max(self.logged.cleared);
        index.catch_up(pending, (log, &self.schema), (from, sequence), |after| {
            let uncommitted =
                self.written.iter().filter(|(last, _)| *last > after).flat_map(|(_, written)| &written.files);
            Ok(log_files(log, &self.applied, after)?.into_iter().chain(uncommitted.map(StoredFile::of)).collect())
        })
    }

    fn refuse(&mut self, row: &Row, why: String) -> Error {
        self.refused = Some(row.record);
        Error::new(Kind::Invalid, why)
    }

    fn check_new_keys(&mut self, batch: &RecordBatch, rows: &[Row]) -> Result<()> {
        self.recent_keys.take_if(|recent| recent.is_full());
        let has_new_keys = rows.iter().any(|row| row.has_new_key);
        if self.recent_keys.is_none() && !has_new_keys {
            return Ok(());
        }
        let Some(key) = KeyEncoder::of(&self.logged.source_schema, &self.schema)? else { return Ok(()) };
        let index = self.keys.index(&self.pair.state.name, key)?;
        let has_state = self.logged.cleared <= self.applied.sequence;
        if self.recent_keys.is_none() {
            self.catch_up(&index, self.logged.sequence - rows.len() as i64)?;
            let state = &self.pair.state;
            if has_state && !index.is_synced(state)? {
                index.sync(state, &TableContents::of(state)?)?;
            }
        }
        let was_live = |key: &[u8]| match index.is_live_in_pending(key)? {
            Some(is_live) => Ok(is_live),
            None => Ok(has_state && index.state_place(key)?.is_some()),
        };
        let Some(at) = self.recent_keys.get_or_insert_default().first_clash(batch, rows, &index.key, was_live)? else {
            return Ok(());
        };
        let why = format!(
            "it creates a row whose key ({}) the table already has, so the key is deferrable or not unique, or a delete \
             or a truncation was not sent; give the table a primary key that is NOT DEFERRABLE and Debezium \
             skipped.operations=none, and {TAKE_A_SNAPSHOT}",
            self.logged.source_schema.key.join(", ")
        );
        Err(self.refuse(&rows[at], why))
    }

    fn fill(&mut self, batch: RecordBatch, rows: &[Row]) -> Result<RecordBatch> {
        let Some(key) = KeyEncoder::of(&self.logged.source_schema, &self.schema)? else { return Ok(batch) };
        let index = self.keys.index(&self.pair.state.name, key)?;
        let (batch, unfilled) = toast::fill(batch, rows, &index.key, |keys, columns| {
            self.catch_up(&index, self.logged.sequence - rows.len() as i64)?;
            let TablePair { log, state, pending, .. } = &*self.pair;
            let mut earlier = Earlier::default();
            let mut in_log = Vec::new();
            let mut elsewhere = Vec::new();
            for (number, key) in keys.iter().enumerate() {
                match index.pending_place(key)? {
                    Some(place) => in_log.push((number, place)),
                    None => elsewhere.push(number),
                }
            }
            earlier.read(log, &pending.places, columns, &in_log)?;
            if !elsewhere.is_empty() && self.logged.cleared <= self.applied.sequence {
                let (places, _) = index.sync(state, &TableContents::of(state)?)?;
                let place =
                    |number: usize| index.state_place(keys[number]).map(|place| Some((number, place?))).transpose();
                earlier.read(
                    state,
                    &places,
                    columns,
                    &elsewhere.into_iter().filter_map(place).collect::<Result<Vec<_>>>()?,
                )?;
            }
            Ok(earlier)
        })?;
        let Some(Unfilled { row, column }) = unfilled else { return Ok(batch) };
        let why = format!(
            "it leaves out the unchanged value of column {}, and the table has no earlier version of the row to take it \
             from; {TAKE_A_SNAPSHOT}",
            batch.schema().field(column).name()
        );
        Err(self.refuse(&rows[row], why))
    }

    pub fn finish(mut self) -> Result<(SnapshotChange, LogCheckpoint)> {
        self.write()?;
        self.close_files(self.logged.sequence)?;
        let log = &self.pair.log;
        let mut change = SnapshotChange::new(log);
        change.reshape(log, Schema::clone(&self.schema))?;
        for (_, mut written) in self.written {
            written.schema = change.schema.clone();
            change.add(log, written)?;
        }
        Ok((change, self.logged))
    }
}
