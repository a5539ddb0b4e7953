//! Fills in the values that an update left out: PostgreSQL does not log a large value that has not changed.

use std::collections::{BTreeMap, HashMap};

use arrow_array::{Array, RecordBatch, new_null_array};
use arrow_schema::SchemaRef;
use arrow_select::interleave::interleave;
use coldlog_common::error::{Result, bail};

use crate::{
    cdc::apply::{key_encoder::KeyEncoder, row_numbering::RowNumbering},
    iceberg::table::Table,
    library_errors::arrow_error,
    rows::Value,
};

pub const PLACEHOLDER: &str = "__debezium_unavailable_value";
const PLACEHOLDER_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const PLACEHOLDER_UUID: uuid::Uuid = uuid::uuid!("b68a35a7-17ad-35b3-af2a-ae46edb4545a");

/// What is known of each row of a batch.
#[derive(Default)]
pub struct Row {
    pub record: RecordPlace,
    pub is_delete: bool,
    /// Whether it is the row before under a new key.
    pub is_moved: bool,
    /// The places of the columns that it left out.
    pub holes: Vec<usize>,
    /// Whether the table is wrong unless it has an earlier version of the row to take those from.
    pub needs_earlier: bool,
    /// Whether the table is wrong if it has the key already.
    pub has_new_key: bool,
}

/// Which record a row came from.
#[derive(Clone, Copy, Default)]
pub struct RecordPlace {
    pub partition: usize,
    pub offset: i64,
}

/// A value that was left out and not found, by its places in the batch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unfilled {
    pub row: usize,
    pub column: usize,
}

/// Earlier rows of some keys: batches, and for each key its batch and row.
#[derive(Default)]
pub struct Earlier {
    batches: Vec<RecordBatch>,
    found: HashMap<usize, (usize, usize)>,
}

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

impl Earlier {
    /// `wanted` has each key's number, and its row's place in these files.
    pub fn read(
        &mut self,
        table: &Table,
        places: &RowNumbering,
        schema: &SchemaRef,
        wanted: &[(usize, i64)],
    ) -> Result<()> {
        let mut files = BTreeMap::<usize, BTreeMap<u64, usize>>::new();
        for (number, place) in wanted {
            let (file, position) = places.find(*place)?;
            files.entry(file).or_default().insert(position, *number);
        }
        for (file, rows) in files {
            let (file, (positions, numbers)): (_, (Vec<u64>, Vec<usize>)) =
                (&places.0[file].1, rows.into_iter().unzip());
            let mut numbers = numbers.into_iter();
            file.read_some(table, schema, Some(&positions), |_, rows| {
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

/// `look_up` is given the keys with no earlier row in the batch, and the columns wanted of them. A value that is not
/// found becomes null, and the first such value of a row that `needs_earlier` is given too.
pub fn fill(
    batch: RecordBatch,
    rows: &[Row],
    key: &KeyEncoder,
    look_up: impl FnOnce(&[&[u8]], &SchemaRef) -> Result<Earlier>,
) -> Result<(RecordBatch, Option<Unfilled>)> {
    let mut keys = Vec::with_capacity(rows.len());
    key.each(&batch, |_, key| {
        keys.push(key.to_vec());
        Ok(())
    })?;
    // For each row, where its earlier version may be: in the batch, or else under the number of a key to look up.
    let mut before = Vec::<Vec<Result<usize, usize>>>::new();
    let mut wanted = Vec::new();
    let mut last = HashMap::<&[u8], usize>::new();
    let mut outside = HashMap::<&[u8], usize>::new();
    for (at, row) in rows.iter().enumerate() {
        // A snapshot that is ahead of the stream has a moved row under its new key already.
        let candidates = keys[at.saturating_sub(row.is_moved.into())..=at].iter().filter(|_| !row.holes.is_empty());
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
    let mut holed: Vec<usize> = rows.iter().flat_map(|row| row.holes.clone()).collect();
    holed.sort();
    holed.dedup();
    let earlier = if wanted.is_empty() {
        Earlier::default()
    } else {
        look_up(&wanted, &batch.schema().project(&holed).map_err(arrow_error)?.into())?
    };
    let mut columns = batch.columns().to_vec();
    let mut unfilled = Vec::new();
    let null_pick = (earlier.batches.len() + 1, 0);
    for (projected, column) in holed.into_iter().enumerate() {
        let mut picks: Vec<(usize, usize)> = (0..rows.len()).map(|at| (0, at)).collect();
        for at in (0..rows.len()).filter(|at| rows[*at].holes.contains(&column)) {
            let pick = before[at].iter().find_map(|source| match source {
                Ok(row) => Some(picks[*row]).filter(|pick| *pick != null_pick),
                Err(number) => earlier.found.get(number).map(|(batch, row)| (batch + 1, *row)),
            });
            unfilled.extend((pick.is_none() && rows[at].needs_earlier).then_some(Unfilled { row: at, column }));
            picks[at] = pick.unwrap_or(null_pick);
        }
        let null = new_null_array(batch.column(column).data_type(), 1);
        let others = earlier.batches.iter().map(|rows| rows.column(projected)).chain([&null]);
        let sources: Vec<&dyn Array> = [batch.column(column)].into_iter().chain(others).map(|array| &**array).collect();
        columns[column] = interleave(&sources, &picks).map_err(arrow_error)?;
    }
    Ok((RecordBatch::try_new(batch.schema(), columns).map_err(arrow_error)?, unfilled.into_iter().min()))
}
