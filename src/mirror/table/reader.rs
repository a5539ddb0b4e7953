//! Reads one of the mirror's own files as rows of a later schema.

use std::{io::Write, sync::Arc};

use arrow_array::{Array, ArrayRef, ListArray, MapArray, RecordBatch, StructArray, cast::AsArray, new_null_array};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Field, Fields, SchemaRef};
use parquet::{
    arrow::{PARQUET_FIELD_ID_META_KEY, arrow_reader::ParquetRecordBatchReaderBuilder},
    file::metadata::RowGroupMetaData,
};

use super::Table;
use crate::{
    error::{Result, bail},
    mirror::wait,
    store::PART_BYTES,
};

const BATCH_BYTES: i64 = 1 << 20;

pub fn read_rows(
    table: &Table,
    path: &str,
    size: u64,
    schema: &SchemaRef,
    mut take: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let (files, mut copy) = (table.files(), table.lake.scratch_file()?);
    for start in (0..size).step_by(PART_BYTES) {
        copy.write_all(
            &files.judged(wait(files.store()?.read_range(files.key(path)?, start..start + PART_BYTES as u64)))?,
        )?;
    }
    let reader = ParquetRecordBatchReaderBuilder::try_new(copy)?;
    let widest = reader.metadata().row_groups().iter().map(row_bytes).max().unwrap_or(1);
    for rows in reader.with_batch_size((BATCH_BYTES / widest).clamp(1, 8192) as usize).build()? {
        take(RecordBatch::try_new(schema.clone(), conform_fields(&rows?.into(), schema.fields())?)?)?;
    }
    Ok(())
}

fn row_bytes(group: &RowGroupMetaData) -> i64 {
    let sizes = group
        .columns()
        .iter()
        .map(|chunk| chunk.unencoded_byte_array_data_bytes().unwrap_or(0) + 8 * chunk.num_values());
    (sizes.sum::<i64>() / group.num_rows().max(1)).max(1)
}

/// By id, so that renamed, added and dropped columns come out right.
fn conform_fields(old: &StructArray, fields: &Fields) -> Result<Vec<ArrayRef>> {
    let id = |field: &Field| field.metadata().get(PARQUET_FIELD_ID_META_KEY).cloned();
    let ids: Vec<_> = old.fields().iter().map(|field| id(field)).collect();
    if ids.contains(&None) {
        bail!(Invalid, "a column has no field id");
    }
    let column = |field: &Arc<Field>| {
        let wanted = id(field);
        match ids.iter().position(|id| *id == wanted) {
            Some(at) => conform(old.column(at), field.data_type()),
            None => Ok(new_null_array(field.data_type(), old.len())),
        }
    };
    fields.iter().map(column).collect()
}

fn conform(old: &ArrayRef, kind: &DataType) -> Result<ArrayRef> {
    let nulls = old.nulls().cloned();
    Ok(match (kind, old.as_struct_opt(), old.as_list_opt::<i32>(), old.as_map_opt()) {
        (DataType::Struct(fields), Some(old), ..) => {
            Arc::new(StructArray::try_new(fields.clone(), conform_fields(old, fields)?, nulls)?)
        }
        (DataType::List(element), _, Some(old), _) => {
            let values = conform(old.values(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), old.offsets().clone(), values, nulls)?)
        }
        (DataType::Map(entry, is_sorted), .., Some(old)) => {
            let entries = conform(&(Arc::new(old.entries().clone()) as ArrayRef), entry.data_type())?;
            Arc::new(MapArray::try_new(
                entry.clone(),
                old.offsets().clone(),
                entries.as_struct().clone(),
                nulls,
                *is_sorted,
            )?)
        }
        // A safe cast would turn what does not fit into null.
        _ => cast_with_options(old, kind, &CastOptions { safe: false, ..CastOptions::default() })?,
    })
}
