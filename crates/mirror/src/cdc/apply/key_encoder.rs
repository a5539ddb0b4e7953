//! Encodes a row's key as bytes for the key index.

use std::fmt::Write;

use arrow_array::RecordBatch;
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use coldlog_common::error::{Error, Kind, Result};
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
            ArrayFormatter::try_new(
                rows.column(rows.schema_ref().index_of(&field.name).map_err(arrow_error)?),
                &options,
            )
            .map_err(arrow_error)
        };
        let columns = self.0.iter().map(formatter).collect::<Result<Vec<_>>>()?;
        let mut key = Vec::new();
        let mut text = String::new();
        for row in 0..rows.num_rows() {
            key.clear();
            for column in &columns {
                text.clear();
                write!(text, "{}", column.value(row))
                    .map_err(|_| Error::new(Kind::DataLoss, "cannot encode the value of a key column"))?;
                prost::encoding::encode_varint(text.len() as u64, &mut key);
                key.extend_from_slice(text.as_bytes());
            }
            visit(row, &key)?;
        }
        Ok(())
    }
}
