//! Measures some of the rows of an Arrow array. Arrow's own figures count all of a list's items.

use std::ops::Range;

use arrow_array::{Array, RecordBatch, cast::AsArray};
use arrow_schema::DataType;

/// Estimates the bytes of these rows' values.
pub fn value_bytes(array: &dyn Array, rows: Range<usize>) -> usize {
    let items = |offsets: &[i32]| offsets[rows.start] as usize..offsets[rows.end] as usize;
    let contents = match array.data_type() {
        DataType::Utf8 => items(array.as_string::<i32>().value_offsets()).len(),
        DataType::LargeBinary => {
            let offsets = array.as_binary::<i64>().value_offsets();
            (offsets[rows.end] - offsets[rows.start]) as usize
        }
        DataType::Struct(_) => array.as_struct().columns().iter().map(|field| value_bytes(field, rows.clone())).sum(),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            value_bytes(list.values(), items(list.value_offsets()))
        }
        DataType::Map(..) => value_bytes(array.as_map().entries(), items(array.as_map().value_offsets())),
        _ => 0,
    };
    contents + 8 * rows.len()
}

/// Estimates the bytes of a batch, which may be a slice of a larger one.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| value_bytes(column, 0..batch.num_rows())).sum()
}
