//! Encodes a row's key as bytes for the key index.

use std::fmt::Write;

use arrow_array::{Array, RecordBatch};
use arrow_cast::display::{ArrayFormatter, FormatOptions, array_value_to_string};
use arrow_schema::DataType;
use coldlog_common::error::Result;
use iceberg::spec::{NestedFieldRef, Schema};

use crate::{
    cdc::{checkpoint::SourceSchema, source_schema},
    iceberg::table::Table,
    library_errors::arrow_error,
};

/// An encoder for the given key columns.
pub struct KeyEncoder(pub Vec<NestedFieldRef>);

impl KeyEncoder {
    /// Returns the encoder for a table's key, or `None` if the table has no key.
    pub fn of(source_schema: &SourceSchema, log: &Schema) -> Result<Option<Self>> {
        let mut fields = source_schema
            .key
            .iter()
            .map(|name| source_schema::required(log, name).cloned())
            .collect::<Result<Vec<_>>>()?;
        fields.sort_by_key(|field| field.id);
        Ok((!fields.is_empty()).then_some(Self(fields)))
    }

    /// Identifies the table and its key columns. Keys that were encoded under different signatures are not comparable.
    pub fn signature(&self, table: &Table) -> String {
        let columns = self.0.iter().map(|field| format!(" {} {}", field.id, field.field_type));
        [table.metadata().uuid().to_string()].into_iter().chain(columns).collect()
    }

    /// Calls `visit` with each row's index and encoded key.
    ///
    /// Each value is encoded as its length and then its text. The length comes first so that values cannot run
    /// together, and it also makes non-negative integers sort numerically.
    pub fn each(&self, rows: &RecordBatch, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let options = FormatOptions::new().with_null("\0").with_display_error(false);
        let formatter = |field: &NestedFieldRef| {
            let array = rows.column(rows.schema_ref().index_of(&field.name).map_err(arrow_error)?);
            ArrayFormatter::try_new(array, &options).map(|formatter| (array, formatter)).map_err(arrow_error)
        };
        let columns = self.0.iter().map(formatter).collect::<Result<Vec<_>>>()?;
        let mut key = Vec::new();
        let mut text = String::new();
        for row in 0..rows.num_rows() {
            key.clear();
            for (array, formatter) in &columns {
                text.clear();
                if write!(text, "{}", formatter.value(row)).is_err() {
                    text = as_count(&array.slice(row, 1))?;
                }
                prost::encoding::encode_varint(text.len() as u64, &mut key);
                key.extend_from_slice(text.as_bytes());
            }
            visit(row, &key)?;
        }
        Ok(())
    }
}

/// Formats a date, a timestamp or a list of them as numbers. Arrow cannot format infinity or a very distant year.
fn as_count(value: &dyn Array) -> Result<String> {
    let counts = match value.data_type() {
        DataType::List(_) => DataType::new_list(DataType::Int64, true),
        _ => DataType::Int64,
    };
    arrow_cast::cast(value, &counts).and_then(|counts| array_value_to_string(&counts, 0)).map_err(arrow_error)
}
