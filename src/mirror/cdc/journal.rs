//! Rows on their way into a change log's next snapshot.

use std::sync::Arc;

use arrow_array::RecordBatch;
use iceberg::spec::{Schema, SchemaRef};

use super::{
    key::Key,
    keys::Keys,
    marks::{Applied, Logged},
    member::{Member, log_files},
    toast::{self, Earlier, Row},
};
use crate::{
    error::Result,
    mirror::{
        rows::{Columns, Value, evolve::Draft},
        table::{Change, Contents, Stored, Table, Writer, Written},
    },
};

const BATCH_BYTES: usize = 4 << 20;
/// A batch grows when its holes are filled, so it takes as many as came to about this last time.
const FILLED_BYTES: usize = 16 << 20;
const FIRST_HOLES: usize = 64;

pub struct Journal<'a> {
    member: &'a mut Member,
    keys: &'a Keys,
    applied: Applied,
    /// With the rows so far.
    pub logged: Logged,
    pub schema: SchemaRef,
    columns: Columns,
    rows: Vec<Row>,
    holes: usize,
    most_holes: usize,
    writer: Writer,
    /// Each with the last sequence in it.
    written: Vec<(i64, Written)>,
    unfilled: usize,
}

fn writer(log: &Table, schema: &SchemaRef) -> Result<Writer> {
    Writer::of_schema(log, schema.clone(), log.metadata().default_partition_spec())
}

impl<'a> Journal<'a> {
    pub fn new(member: &'a mut Member, keys: &'a Keys) -> Result<Self> {
        let schema = member.log.metadata().current_schema().clone();
        Ok(Self {
            keys,
            applied: member.applied()?,
            logged: member.logged()?,
            columns: Columns::new(&schema)?,
            rows: Vec::new(),
            holes: 0,
            most_holes: FIRST_HOLES,
            writer: writer(&member.log, &schema)?,
            written: Vec::new(),
            unfilled: 0,
            schema,
            member,
        })
    }

    pub fn draft(&self) -> Draft<'static> {
        Draft::new(
            &self.schema,
            self.member.log.metadata().last_column_id().max(self.schema.highest_field_id()),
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
        let (rows, holes) = (std::mem::take(&mut self.rows), std::mem::take(&mut self.holes));
        if holes > 0 {
            batch = self.fill(batch, &rows)?;
            self.most_holes = (FILLED_BYTES * holes / batch.get_array_memory_size().max(1)).clamp(1, holes * 8);
        }
        self.writer.write(batch)
    }

    fn close_files(&mut self, sequence: i64) -> Result<()> {
        let written = std::mem::replace(&mut self.writer, writer(&self.member.log, &self.schema)?).finish()?;
        self.written.extend((!written.files.is_empty()).then_some((sequence, written)));
        Ok(())
    }

    fn fill(&mut self, batch: RecordBatch, rows: &[Row]) -> Result<RecordBatch> {
        let Some(key) = Key::of(&self.logged.shape, &self.schema)? else { return Ok(batch) };
        let (index, before) =
            (self.keys.index(&self.member.state.name, key)?, self.logged.sequence - rows.len() as i64);
        let (batch, unfilled) = toast::fill(batch, rows, &index.key, |keys, columns| {
            self.close_files(before)?;
            let Member { log, state, pending, .. } = &mut *self.member;
            let from = self.applied.sequence.max(self.logged.cleared);
            index.catch_up(pending, (log, &self.schema), (from, before), |after| {
                let uncommitted =
                    self.written.iter().filter(|(last, _)| *last > after).flat_map(|(_, written)| &written.files);
                Ok(log_files(log, &self.applied, after)?.into_iter().chain(uncommitted.map(Stored::of)).collect())
            })?;
            let (mut earlier, mut in_log, mut elsewhere) = (Earlier::default(), Vec::new(), Vec::new());
            for (number, key) in keys.iter().enumerate() {
                match index.pending_place(key)? {
                    Some(place) => in_log.push((number, place)),
                    None => elsewhere.push(number),
                }
            }
            earlier.read(log, &pending.places, columns, &in_log)?;
            if !elsewhere.is_empty() && self.logged.cleared <= self.applied.sequence {
                let (places, _) = index.sync(state, &Contents::of(state)?)?;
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
        self.unfilled += unfilled;
        Ok(batch)
    }

    pub fn finish(mut self) -> Result<(Change, Logged)> {
        self.write()?;
        self.close_files(self.logged.sequence)?;
        let log = &self.member.log;
        if self.unfilled > 0 {
            tracing::warn!(
                "{}: {} unchanged values are of rows that it does not have, and stay as they came",
                log.name,
                self.unfilled
            );
        }
        let mut change = Change::new(log);
        change.reshape(log, Schema::clone(&self.schema))?;
        for (_, mut written) in self.written {
            written.schema = change.schema.clone();
            change.add(log, written)?;
        }
        Ok((change, self.logged))
    }
}
