//! Fills in unchanged TOAST values. PostgreSQL does not log a large value that an update leaves unchanged.

use std::collections::{BTreeMap, HashMap};

use arrow_array::{Array, RecordBatch, new_null_array};
use arrow_schema::SchemaRef;
use arrow_select::interleave::interleave;
use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::Offset;

use crate::{
    cdc::apply::{key_encoder::KeyEncoder, row_numbering::RowNumbering},
    iceberg::table::{Table, batch_bytes, value_bytes},
    library_errors::arrow_error,
    record_memory,
    rows::Value,
};

/// The text that Debezium sends in place of an unchanged TOAST value.
pub const PLACEHOLDER: &str = "__debezium_unavailable_value";
const PLACEHOLDER_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const PLACEHOLDER_UUID: uuid::Uuid = uuid::uuid!("b68a35a7-17ad-35b3-af2a-ae46edb4545a");

/// The metadata of one row in a batch.
#[derive(Default)]
pub struct RowMetadata {
    pub record: RecordLocation,
    pub is_delete: bool,
    /// True if the row is the second half of a key change: the row that was just deleted, inserted under its new key.
    pub is_rekeyed: bool,
    /// The indexes of the columns that the event left out.
    pub missing_columns: Vec<usize>,
    /// True if a previous version of the row must exist to supply the missing values.
    pub requires_previous_row: bool,
    /// True if the table must not have the row's key already.
    pub requires_new_key: bool,
}

/// The partition index and offset of the record that a row came from.
#[derive(Clone, Copy, Default)]
pub struct RecordLocation {
    pub partition: usize,
    pub offset: Offset,
}

/// The row and column, within a batch, of a missing value that could not be filled in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnfilledValue {
    pub row: usize,
    pub column: usize,
}

/// The previous versions of some rows. `found` maps a key's index in the list of keys to look up to an index into
/// `batches` and a row in that batch.
pub struct PreviousRows {
    /// The bytes that may still be read.
    spare_bytes: usize,
    batches: Vec<RecordBatch>,
    found: HashMap<usize, (usize, usize)>,
}

/// Returns true if the value is Debezium's placeholder, in any of its encodings.
pub fn is_placeholder(value: &Value) -> bool {
    match value {
        Value::Text(text) => {
            [PLACEHOLDER, PLACEHOLDER_BASE64].contains(&&**text)
                || text.strip_prefix("{\"").and_then(|rest| rest.strip_prefix(PLACEHOLDER)).is_some_and(|rest| {
                    rest.strip_prefix("\":\"").and_then(|rest| rest.strip_prefix(PLACEHOLDER)) == Some("\"}")
                })
        }
        Value::Bytes(bytes) => **bytes == *PLACEHOLDER.as_bytes(),
        Value::List(items) if let [only] = &items[..] => {
            only.as_uuid() == Some(PLACEHOLDER_UUID.into_bytes()) || is_placeholder(only)
        }
        Value::List(items) => items.iter().map(Value::as_long).eq(PLACEHOLDER.bytes().map(|byte| Some(byte.into()))),
        Value::Map(pairs) => matches!(&pairs[..], [(key, _)] if is_placeholder(key)),
        Value::Struct(fields) => matches!(&fields[..], [(name, _)] if name == PLACEHOLDER),
        _ => false,
    }
}

/// Subtracts the bytes of some values, and fails if too few are left.
fn spend(spare_bytes: &mut usize, bytes: usize) -> Result<()> {
    *spare_bytes =
        spare_bytes.checked_sub(bytes).ok_or_else(|| record_memory::exceeded("a row with its unchanged values"))?;
    Ok(())
}

impl PreviousRows {
    /// Creates an empty set, into which at most `max_bytes` can be read.
    pub fn new(max_bytes: usize) -> Self {
        Self { spare_bytes: max_bytes, batches: Vec::new(), found: HashMap::new() }
    }

    /// Reads previous rows from a table. `wanted` pairs each key's index in the list of keys to look up with its row
    /// number.
    pub fn read(
        &mut self,
        table: &Table,
        numbering: &RowNumbering,
        schema: &SchemaRef,
        wanted: &[(usize, i64)],
    ) -> Result<()> {
        let mut files = BTreeMap::<usize, BTreeMap<u64, usize>>::new();
        for (number, row_number) in wanted {
            let (file, position) = numbering.find(*row_number)?;
            files.entry(file).or_default().insert(position, *number);
        }
        for (file, rows) in files {
            let file = &numbering.0[file].1;
            let (positions, numbers): (Vec<u64>, Vec<usize>) = rows.into_iter().unzip();
            let mut numbers = numbers.into_iter();
            file.read_some(table, schema, Some(&positions), |_, rows| {
                spend(&mut self.spare_bytes, batch_bytes(&rows))?;
                self.found.extend(
                    (0..rows.num_rows()).zip(&mut numbers).map(|(row, number)| (number, (self.batches.len(), row))),
                );
                self.batches.push(rows);
                Ok(())
            })?;
            if numbers.next().is_some() {
                bail!(DataLoss, "{} has fewer rows than its manifest says", file.path);
            }
        }
        Ok(())
    }
}

/// Fills in a batch's missing values from the previous version of each row.
///
/// `look_up` receives the keys that have no previous row in the batch, and the columns to read. A value that is not
/// found becomes null. The first such value in a row with `requires_previous_row` is also returned. Fails if the
/// filled columns would have more than `max_bytes`.
pub fn fill(
    batch: RecordBatch,
    rows: &[RowMetadata],
    key: &KeyEncoder,
    max_bytes: usize,
    look_up: impl FnOnce(&[&[u8]], &SchemaRef) -> Result<PreviousRows>,
) -> Result<(RecordBatch, Option<UnfilledValue>)> {
    let mut keys = Vec::with_capacity(rows.len());
    key.each(&batch, |_, key| {
        keys.push(key.to_vec());
        Ok(())
    })?;
    // Each row's candidate previous versions: `Ok` is a row in this batch, and `Err` is an index into `wanted`.
    let mut before = Vec::<Vec<Result<usize, usize>>>::new();
    let mut wanted = Vec::new();
    let mut last = HashMap::<&[u8], usize>::new();
    let mut outside = HashMap::<&[u8], usize>::new();
    for (at, row) in rows.iter().enumerate() {
        // A rekeyed row is looked up under its old key and then under its new key. The table has the new key if it
        // loaded a Debezium snapshot that was taken after the key change.
        let candidates =
            keys[at.saturating_sub(row.is_rekeyed.into())..=at].iter().filter(|_| !row.missing_columns.is_empty());
        let sources = candidates.map(|key| {
            last.get(&key[..]).copied().ok_or_else(|| {
                *outside.entry(key).or_insert_with(|| {
                    wanted.push(&key[..]);
                    wanted.len() - 1
                })
            })
        });
        before.push(sources.collect());
        if !row.is_delete {
            last.insert(&keys[at], at);
        }
    }
    let mut columns_to_fill: Vec<usize> = rows.iter().flat_map(|row| row.missing_columns.clone()).collect();
    columns_to_fill.sort();
    columns_to_fill.dedup();
    let earlier = if wanted.is_empty() {
        PreviousRows::new(0)
    } else {
        look_up(&wanted, &batch.schema().project(&columns_to_fill).map_err(arrow_error)?.into())?
    };
    let mut columns = batch.columns().to_vec();
    let mut unfilled = Vec::new();
    let mut spare_bytes = max_bytes;
    let null_pick = (earlier.batches.len() + 1, 0);
    for (projected, column) in columns_to_fill.into_iter().enumerate() {
        let mut picks: Vec<(usize, usize)> = (0..rows.len()).map(|at| (0, at)).collect();
        for at in (0..rows.len()).filter(|at| rows[*at].missing_columns.contains(&column)) {
            let pick = before[at].iter().find_map(|source| match source {
                Ok(row) => Some(picks[*row]).filter(|pick| *pick != null_pick),
                Err(number) => earlier.found.get(number).map(|(batch, row)| (batch + 1, *row)),
            });
            unfilled.extend(
                (pick.is_none() && rows[at].requires_previous_row).then_some(UnfilledValue { row: at, column }),
            );
            picks[at] = pick.unwrap_or(null_pick);
        }
        let null = new_null_array(batch.column(column).data_type(), 1);
        let others = earlier.batches.iter().map(|rows| rows.column(projected)).chain([&null]);
        let sources: Vec<&dyn Array> = [batch.column(column)].into_iter().chain(others).map(|array| &**array).collect();
        spend(&mut spare_bytes, picks.iter().map(|(source, row)| value_bytes(sources[*source], *row..row + 1)).sum())?;
        columns[column] = interleave(&sources, &picks).map_err(arrow_error)?;
    }
    Ok((RecordBatch::try_new(batch.schema(), columns).map_err(arrow_error)?, unfilled.into_iter().min()))
}
