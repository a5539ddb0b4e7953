//! Compares the contents of a stored row with those of a record that has the same offset, timestamp and key.
//!
//! The row may have been written with other settings or by another release. The comparison ignores the differences
//! that those usually cause, but a rounded value, a changed `rename` or a changed time unit still makes a row differ
//! from its own record.

use std::collections::{BTreeMap, HashSet};

use arrow_array::RecordBatch;
use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::{error::Result, memory_budget::OverBudget};
use coldlog_format::kafka::{PartitionId, records::Record};
use iceberg::spec::{Schema, SchemaRef};
use twox_hash::XxHash3_128;

use crate::{
    commit_cycle::RecordInput,
    decode::Decoder,
    iceberg::{layout, replace::stored_row, table::Table},
    record_memory::{LARGE_ROW_BYTES, refuse_if_exceeded},
    rows::{Columns, MAX_ROW_BYTES, NULLS, Value, paths, pointer_steps, transform::TOMBSTONE},
    settings::{Format, TableRule},
    source::records::header_memory,
    topic::sink,
};

/// The length of the pieces in which a value's text is hashed, so that a byte string is never encoded whole.
const PIECE_BYTES: usize = 64 << 10;

/// The hash of a value's path in four bytes, followed by the fields of its `ValueHashes`.
type Entry = [u8; 12];

/// The hashes of one scalar value.
struct ValueHashes {
    exact: u32,
    /// The hash of the value in the column, which differs from `exact` only if the value is rescued.
    nearest: u32,
}

/// The hashes of a row's scalar values. The first byte is 1 if the row has all of its record's values in columns, and
/// the sorted entries follow.
pub struct Fingerprint(pub Vec<u8>);

impl Fingerprint {
    /// Returns the fingerprint of a row in a batch that has all of the schema's columns, unless the row is unreadable.
    pub fn of_row(rule: &TableRule, schema: &Schema, rows: &RecordBatch, at: usize) -> Option<Self> {
        let mut row = stored_row::read(rule, [schema, schema], &HashSet::new(), rows, at).ok()?;
        // Release 0.1.0 wrote no tombstone column, and left out some of the values that are now rescued.
        let is_from_old_release = rule.format != Format::Raw && paths::find(&row.fields, TOMBSTONE).is_none();
        let is_complete = row.rescued.is_empty() && !is_from_old_release;
        paths::remove(&mut row.fields, NULLS);
        let mut values = BTreeMap::new();
        add_values(&mut values, 0, &row.fields);
        for (pointer, value) in &row.rescued {
            let path = pointer_steps(pointer).fold(0, |parent, step| hash(parent, step.as_bytes()));
            let in_column = values.remove(&path);
            add_values(&mut values, path, value);
            if let Some((rescued, in_column)) = values.get_mut(&path).zip(in_column) {
                rescued.nearest = in_column.nearest;
            }
        }
        let entry = |(path, value): (u32, ValueHashes)| {
            [path, value.exact, value.nearest].into_iter().flat_map(u32::to_be_bytes)
        };
        Some(Self([is_complete.into()].into_iter().chain(values.into_iter().flat_map(entry)).collect()))
    }

    fn entries(&self) -> &[Entry] {
        self.0[1..].as_chunks().0
    }

    /// Returns true if the two have different contents. Pass the result of [`has_lost_fields`] for their table.
    pub fn differs_from(&self, other: &Self, has_lost_fields: bool) -> bool {
        let lacks_values_of = |a: &Self, b: &Self| a.0[0] == 1 && a.entries().len() < b.entries().len();
        let has_other_value = |entry: &Entry| {
            let found = other.entries().binary_search_by(|candidate| candidate[..4].cmp(&entry[..4]));
            // A row may have only the nearest value: release 0.1.0 rescued nothing, and a rename leaves old pointers.
            let is_same = |a: &Entry, b: &Entry| a[4..8] == b[4..8] || a[4..8] == b[8..] || a[8..] == b[4..8];
            found.is_ok_and(|at| !is_same(entry, &other.entries()[at]))
        };
        self.entries().iter().any(has_other_value)
            || !has_lost_fields && (lacks_values_of(self, other) || lacks_values_of(other, self))
    }
}

/// Returns true if a row may lack fields of its record, because the table has had a `drop` or has lost a column.
pub fn has_lost_fields(table: &Table) -> bool {
    let current = table.metadata().current_schema();
    let mut ids = table.metadata().schemas_iter().flat_map(|schema| schema.field_id_to_fields().keys());
    layout::has_had_drops(table) || ids.any(|id| current.field_by_id(*id).is_none())
}

/// Returns true if a column has changed its type or is gone, which can make a row differ from its own record.
pub fn has_changed_columns(table: &Table) -> bool {
    let current = table.metadata().current_schema();
    let mut fields = table.metadata().schemas_iter().flat_map(|schema| schema.field_id_to_fields().values());
    fields.any(|old| {
        current.field_by_id(old.id).is_none_or(|new| old.field_type.is_primitive() && old.field_type != new.field_type)
    })
}

fn hash(seed: u32, bytes: &[u8]) -> u32 {
    XxHash3_128::oneshot_with_seed(seed.into(), bytes) as u32
}

/// Adds the hash of each scalar in `value`, in a form that a change of its column's type does not affect.
fn add_values(values: &mut BTreeMap<u32, ValueHashes>, path: u32, value: &Value) {
    let mut add = |name: &str, inner: &Value| add_values(values, hash(path, name.as_bytes()), inner);
    let text = match value {
        Value::Null => return,
        Value::Struct(fields) => return fields.iter().for_each(|(name, inner)| add(name, inner)),
        Value::Map(pairs) => return pairs.iter().for_each(|(key, inner)| add(&key.plain(), inner)),
        Value::List(items) => return items.iter().enumerate().for_each(|(at, item)| add(&at.to_string(), item)),
        Value::Timestamp(micros) | Value::Timestamptz(micros) => micros.to_string().into(),
        Value::Double(number) => number.to_string().into(),
        Value::Float(number) => f64::from(*number).to_string().into(),
        number if number.is_number() && number.plain().contains('.') => {
            number.plain().trim_end_matches('0').trim_end_matches('.').to_owned().into()
        }
        Value::Bytes(bytes) => {
            let pieces = bytes.chunks(PIECE_BYTES / 4 * 3).map(|piece| BASE64_STANDARD.encode(piece));
            let exact = pieces.fold(0, |seed, piece| hash(seed, piece.as_bytes()));
            values.insert(path, ValueHashes { exact, nearest: exact });
            return;
        }
        other => other.plain(),
    };
    let is_time = matches!(value, Value::Timestamp(_) | Value::Timestamptz(_));
    // The seed keeps a time's microseconds from matching a rescued count in another unit.
    let exact = text.as_bytes().chunks(PIECE_BYTES).fold(is_time.into(), hash);
    values.insert(path, ValueHashes { exact, nearest: exact });
}

/// Computes the fingerprints of the rows that records would get in a table, without writing anything.
pub struct Fingerprinter<'a> {
    /// The table's rule without its filter, since a record may have passed an earlier filter.
    rule: TableRule,
    decoder: Decoder<'a>,
    schema: SchemaRef,
    columns: Columns,
}

impl<'a> Fingerprinter<'a> {
    pub fn new(input: RecordInput<'a>, table: &Table, rule: &'a TableRule) -> Result<Self> {
        let schema = table.metadata().current_schema().clone();
        let mut columns = Columns::new(&schema)?;
        sink::paths_that_parse_text(rule).iter().for_each(|paths| columns.parse_text_only_in(&schema, paths));
        let decoder = sink::decoder(input, table, rule);
        Ok(Self { rule: TableRule { filter: None, ..rule.clone() }, decoder, schema, columns })
    }

    /// Returns true if the rule's filter leaves the record out of the table. Fails if that takes more than `spare_bytes`.
    pub fn is_filtered_out(
        &mut self,
        rule: &TableRule,
        id: &PartitionId,
        record: &Record,
        spare_bytes: usize,
    ) -> Result<bool> {
        if self.prepare(id, record, spare_bytes)?.is_none() {
            return Ok(false);
        }
        let row = sink::row(rule, &self.decoder, id, record, spare_bytes, &mut |_| {});
        Ok(matches!(unless_bad(row.map_err(|failure| failure.error))?, Some(None)))
    }

    /// Returns `None` for a bad record. Fails if it takes more than `spare_bytes`.
    pub fn of_record(&mut self, id: &PartitionId, record: &Record, spare_bytes: usize) -> Result<Option<Fingerprint>> {
        let Some(left_bytes) = self.prepare(id, record, spare_bytes)? else { return Ok(None) };
        let row = sink::row(&self.rule, &self.decoder, id, record, spare_bytes, &mut |_| {});
        let Some(Some(row)) = unless_bad(row.map_err(|failure| failure.error))? else { return Ok(None) };
        // Reading the row back may copy its values.
        self.columns.max_row_bytes = (left_bytes / 2).clamp(LARGE_ROW_BYTES, MAX_ROW_BYTES);
        if unless_bad(self.columns.push_rescuing(&row))?.is_none() {
            return Ok(None);
        }
        drop(row);
        Ok(self.columns.take()?.and_then(|rows| Fingerprint::of_row(&self.rule, &self.schema, &rows, 0)))
    }

    /// Loads the record's schema. Returns the memory that is left after decoding the record, or `None` if it is bad.
    fn prepare(&mut self, id: &PartitionId, record: &Record, spare_bytes: usize) -> Result<Option<usize>> {
        self.decoder.begin(&id.topic);
        self.decoder.prepare(record)?;
        let spare_bytes = spare_bytes.checked_sub(header_memory(record));
        unless_bad(
            spare_bytes
                .ok_or_else(|| OverBudget::error("a record"))
                .and_then(|spare_bytes| self.decoder.memory_left(record, spare_bytes)),
        )
    }
}

/// Returns `None` for an error that makes a record bad. A lack of memory is still an error, because the record may have a
/// row from a run with a higher limit.
fn unless_bad<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if OverBudget::caused(&error) => {
            Err(refuse_if_exceeded(error.context("cannot compare a record with its row")))
        }
        outcome => Ok(outcome.ok()),
    }
}
