//! Reads a table's Parquet files, and converts their rows to a given schema, which may be newer than the file. Only the
//! byte ranges that are needed are fetched.

use std::{fs::File, io, io::Read, ops::Range, os::unix::fs::FileExt, sync::Arc};

use arrow_array::{Array, ArrayRef, ListArray, MapArray, RecordBatch, StructArray, cast::AsArray, new_null_array};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Field, Fields, SchemaRef};
use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    memory_budget::OverBudget,
};
use coldlog_store::PART_BYTES;
use iceberg::{
    arrow::schema_to_arrow_schema,
    spec::{DataFile, NestedFieldRef, Schema},
};
use parking_lot::Mutex;
use parquet::{
    arrow::{
        PARQUET_FIELD_ID_META_KEY, ProjectionMask,
        arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection},
    },
    errors::ParquetError,
    file::{
        metadata::{ColumnChunkMetaData, PageIndexPolicy, ParquetMetaData, RowGroupMetaData},
        page_index::offset_index::OffsetIndexMetaData,
        reader::{ChunkReader, Length},
    },
};

use super::Table;
use crate::{
    blocking_pool::block_on,
    iceberg::catalog::files::TableFiles,
    library_errors::{arrow_error, iceberg_error, parquet_error},
    record_memory,
    record_memory::UNSPILLED_COPIES,
};

const BATCH_BYTES: i64 = 1 << 20;
/// The size limit of a batch among a file's widest rows, and the size above which a row or a page counts as large.
const LARGE_BYTES: i64 = 8 << 20;
/// The size above which a page holds more than ordinary values.
const FULL_PAGE_BYTES: i64 = 2 << 20;
/// The memory that reading a row takes, as a multiple of its size: a compressed page, and two decompressed copies.
const READ_COPIES: usize = 3;
/// The size of each fetch when only some rows are read.
const SPARSE_FETCH_BYTES: u64 = 256 << 10;
const RESTORE_ADVICE: &str =
    "restore that file from a backup, or roll the table back to a snapshot from before it was added";

/// The path, size and row count of a Parquet file in a table.
#[derive(Clone)]
pub struct StoredFile {
    pub path: String,
    pub bytes: u64,
    pub rows: u64,
}

/// A local copy of a file, whose blocks are fetched when they are first read.
struct LocalCopy {
    files: Arc<TableFiles>,
    stored: StoredFile,
    block_bytes: u64,
    local: File,
    is_fetched: Mutex<Vec<bool>>,
    /// The last fetch error. The parquet crate would turn it into text, which would make the file look damaged.
    failure: Mutex<Option<Error>>,
}

struct Cursor(Arc<LocalCopy>, u64);

/// How a read treats a file that has large rows.
enum LargeRows {
    Refuse,
    /// Reads the file if this many copies of a row fit in the table's `row_memory`.
    Charge(usize),
}

pub fn arrow_schema_of(fields: impl IntoIterator<Item = NestedFieldRef>) -> Result<SchemaRef> {
    Ok(Arc::new(
        schema_to_arrow_schema(&Schema::builder().with_fields(fields).build().map_err(iceberg_error)?)
            .map_err(iceberg_error)?,
    ))
}

impl StoredFile {
    pub fn of(file: &DataFile) -> Self {
        Self { path: file.file_path().into(), bytes: file.file_size_in_bytes(), rows: file.record_count() }
    }

    /// Calls `take` with each batch, and the number of rows before that batch. Fails with [`OverBudget`] before the
    /// first batch if a row needs more than the table's `row_memory`.
    pub fn read(
        &self,
        table: &Table,
        schema: &SchemaRef,
        take: impl FnMut(u64, RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.read_some(table, schema, None, take)
    }

    /// Reads like `read`, and also counts the memory for writing the rows to another file without a spill file.
    pub fn read_to_copy(
        &self,
        table: &Table,
        schema: &SchemaRef,
        take: impl FnMut(u64, RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.read_batches(table, schema, None, LargeRows::Charge(UNSPILLED_COPIES), take)
    }

    /// Reads like `read`, unless the file has a large row, which would take several times its size in memory. It then
    /// fails with [`OverBudget`] before the first batch.
    pub fn read_unless_large(
        &self,
        table: &Table,
        schema: &SchemaRef,
        take: impl FnMut(u64, RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.read_batches(table, schema, None, LargeRows::Refuse, take)
    }

    /// Reads like `read`, but only the rows at `positions` if they are given. The positions must ascend.
    pub fn read_some(
        &self,
        table: &Table,
        schema: &SchemaRef,
        positions: Option<&[u64]>,
        take: impl FnMut(u64, RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.read_batches(table, schema, positions, LargeRows::Charge(READ_COPIES), take)
    }

    fn read_batches(
        &self,
        table: &Table,
        schema: &SchemaRef,
        positions: Option<&[u64]>,
        large_rows: LargeRows,
        mut take: impl FnMut(u64, RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let block_bytes = if positions.is_some() { SPARSE_FETCH_BYTES } else { PART_BYTES as u64 };
        let copy = Arc::new(LocalCopy {
            files: table.files().clone(),
            stored: self.clone(),
            block_bytes,
            local: table.lakehouse.scratch_file()?,
            is_fetched: Mutex::new(vec![false; self.bytes.div_ceil(block_bytes) as usize]),
            failure: Mutex::default(),
        });
        // A decoding error here means that the file is damaged, and must not be attributed to a record.
        let attribute_error = |error: Error| match copy.failure.lock().take().unwrap_or(error.with_kind(Kind::DataLoss))
        {
            error if error.kind == Kind::DataLoss => {
                error.context(format_args!("{} is damaged", self.path)).with_advice(RESTORE_ADVICE)
            }
            error => error.context(&self.path),
        };
        let mut before = 0;
        let reader = open(&copy).map_err(attribute_error)?;
        match large_rows {
            LargeRows::Refuse if has_large_rows(reader.metadata()) => return Err(OverBudget::error(&self.path)),
            LargeRows::Charge(copies)
                if row_memory(reader.metadata(), &projection(&reader, schema), copies) > table.row_memory =>
            {
                return Err(record_memory::exceeded(&format!("a row of {}", self.path)));
            }
            _ => {}
        }
        for rows in batches(reader, self.rows, schema, positions).map_err(attribute_error)? {
            let rows = rows.map_err(attribute_error)?;
            let count = rows.num_rows() as u64;
            take(before, rows)?;
            before += count;
        }
        Ok(())
    }
}

fn open(copy: &Arc<LocalCopy>) -> Result<ParquetRecordBatchReaderBuilder<Cursor>> {
    let options =
        ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional).with_skip_arrow_metadata(true);
    ParquetRecordBatchReaderBuilder::try_new_with_options(Cursor(copy.clone(), 0), options).map_err(parquet_error)
}

/// Selects the file's columns that the schema has.
fn projection(reader: &ParquetRecordBatchReaderBuilder<Cursor>, schema: &SchemaRef) -> ProjectionMask {
    let is_wanted = |found: &Field| id(found).is_none() || schema.fields().iter().any(|field| id(field) == id(found));
    let wanted = reader.schema().fields().iter().enumerate().filter(|(_, found)| is_wanted(found));
    ProjectionMask::roots(reader.parquet_schema(), wanted.map(|(at, _)| at))
}

fn batches(
    mut reader: ParquetRecordBatchReaderBuilder<Cursor>,
    row_count: u64,
    schema: &SchemaRef,
    positions: Option<&[u64]>,
) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
    let mask = projection(&reader, schema);
    let widest = reader.metadata().row_groups().iter().map(row_bytes).max().unwrap_or(1);
    // The average of a row group hides a run of wide rows among many narrow ones.
    let widest_in_page = page_row_bytes(reader.metadata()).fold(1, i64::max);
    if let Some(positions) = positions {
        let ranges = positions.iter().map(|position| *position as usize..*position as usize + 1);
        reader = reader.with_row_selection(RowSelection::from_consecutive_ranges(ranges, row_count as usize));
    }
    let reader = reader
        .with_projection(mask)
        .with_batch_size((BATCH_BYTES / widest).min(LARGE_BYTES / widest_in_page).clamp(1, 8192) as usize)
        .build()
        .map_err(parquet_error)?;
    Ok(reader.map(|rows| {
        RecordBatch::try_new(schema.clone(), conform_fields(&rows.map_err(arrow_error)?.into(), schema.fields())?)
            .map_err(arrow_error)
    }))
}

impl LocalCopy {
    fn fill(&self, range: Range<u64>) -> Result<()> {
        let mut is_fetched = self.is_fetched.lock();
        for block in range.start / self.block_bytes..range.end.div_ceil(self.block_bytes) {
            if let Some(is_fetched @ false) = is_fetched.get_mut(block as usize) {
                let files = &self.files;
                let start = block * self.block_bytes;
                let range = start..self.stored.bytes.min(start + self.block_bytes);
                let bytes = files.invalidate_if_refused(block_on(
                    files.store()?.read_range(files.key(&self.stored.path)?, range.clone()),
                ))?;
                if bytes.len() as u64 != range.end - start {
                    bail!(DataLoss, "the file is shorter than its manifest says");
                }
                self.local.write_all_at(&bytes, start)?;
                *is_fetched = true;
            }
        }
        Ok(())
    }

    fn read_exact(&self, buffer: &mut [u8], start: u64) -> io::Result<()> {
        self.fill(start..start + buffer.len() as u64)
            .map_err(|error| io::Error::other(self.failure.lock().insert(error).clone()))?;
        self.local.read_exact_at(buffer, start)
    }
}

impl Length for Cursor {
    fn len(&self) -> u64 {
        self.0.stored.bytes
    }
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.len().saturating_sub(self.1).min(buffer.len() as u64);
        self.0.read_exact(&mut buffer[..length as usize], self.1)?;
        self.1 += length;
        Ok(length as usize)
    }
}

impl ChunkReader for Cursor {
    type T = io::BufReader<Self>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(io::BufReader::new(Self(self.0.clone(), start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("a byte range extends past the end of the file".into()));
        }
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes, start)?;
        Ok(bytes.into())
    }
}

fn id(field: &Field) -> Option<&String> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)
}

/// Estimates a column chunk's decoded size, counting 8 bytes for each value plus the bytes of strings and binaries.
fn decoded_bytes(chunk: &ColumnChunkMetaData) -> i64 {
    chunk.unencoded_byte_array_data_bytes().unwrap_or(0) + 8 * chunk.num_values()
}

/// Estimates the decoded size of a row group's average row.
fn row_bytes(group: &RowGroupMetaData) -> i64 {
    (group.columns().iter().map(decoded_bytes).sum::<i64>() / group.num_rows().max(1)).max(1)
}

/// Estimates the memory for this many copies of the selected columns of the file's largest row, or returns 0 if no row is
/// large. A row that shares a page with others counts as that whole page.
fn row_memory(file: &ParquetMetaData, columns: &ProjectionMask, copies: usize) -> usize {
    let of_group = |(number, group): (usize, &RowGroupMetaData)| {
        let indexes = file.offset_index().and_then(|all| all.get(number));
        let of_column = |(at, chunk): (usize, &ColumnChunkMetaData)| {
            let pages = indexes.and_then(|indexes| indexes.get(at)?.unencoded_byte_array_data_bytes());
            stored_page_bytes(chunk.uncompressed_size(), pages.map_or(&[], Vec::as_slice))
                .filter(|bytes| *bytes > FULL_PAGE_BYTES)
                .fold(decoded_bytes(chunk) / group.num_rows().max(1), i64::max)
        };
        let bytes: i64 =
            group.columns().iter().enumerate().filter(|(at, _)| columns.leaf_included(*at)).map(of_column).sum();
        // Among several rows, the previous page and a dictionary are in memory too.
        let copies = if group.num_rows() > 1 { copies.max(READ_COPIES + 2) } else { copies };
        if bytes > LARGE_BYTES { (bytes as usize).saturating_mul(copies) } else { 0 }
    };
    file.row_groups().iter().enumerate().map(of_group).max().unwrap_or(0)
}

/// Returns the most bytes that the distinct values of each page can take, last page first, given each page's decoded
/// bytes. A dictionary holds a repeated value only once. The pages that use it come first in their column chunk, so it
/// takes at most the bytes that the later pages leave.
fn stored_page_bytes(chunk_bytes: i64, decoded_pages: &[i64]) -> impl Iterator<Item = i64> {
    decoded_pages.iter().rev().scan(chunk_bytes, |left, decoded| {
        let stored = *decoded.min(left);
        *left -= stored;
        Some(stored)
    })
}

/// Returns each column chunk that the file's offset index describes, with the number of its rows.
fn indexed_chunks(file: &ParquetMetaData) -> impl Iterator<Item = (&ColumnChunkMetaData, &OffsetIndexMetaData, i64)> {
    let groups = file.row_groups().iter().zip(file.offset_index().into_iter().flatten());
    groups.flat_map(|(group, indexes)| {
        group.columns().iter().zip(indexes).map(|(chunk, index)| (chunk, index, group.num_rows()))
    })
}

/// Returns the decoded bytes of the average row in each page of strings or byte strings.
fn page_row_bytes(file: &ParquetMetaData) -> impl Iterator<Item = i64> {
    indexed_chunks(file).flat_map(|(_, index, row_count)| {
        let starts = index.page_locations().iter().map(|page| page.first_row_index);
        let rows = starts.clone().zip(starts.skip(1).chain([row_count])).map(|(start, end)| end - start);
        let sizes = index.unencoded_byte_array_data_bytes().into_iter().flatten();
        sizes.zip(rows).map(|(bytes, rows)| bytes / rows.max(1))
    })
}

fn has_large_rows(file: &ParquetMetaData) -> bool {
    file.row_groups().iter().any(|group| row_bytes(group) > LARGE_BYTES)
        || indexed_chunks(file).any(|(chunk, index, _)| {
            let pages = index.unencoded_byte_array_data_bytes().map_or(&[][..], Vec::as_slice);
            stored_page_bytes(chunk.uncompressed_size(), pages).any(|bytes| bytes > LARGE_BYTES)
        })
}

/// Converts columns to `fields`. It matches them by id, which handles renamed, added and dropped columns.
fn conform_fields(old: &StructArray, fields: &Fields) -> Result<Vec<ArrayRef>> {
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

/// Converts an array to the type `kind`, and matches the fields of nested structs by id.
fn conform(old: &ArrayRef, kind: &DataType) -> Result<ArrayRef> {
    let nulls = old.nulls().cloned();
    Ok(match (kind, old.as_struct_opt(), old.as_list_opt::<i32>(), old.as_map_opt()) {
        (DataType::Struct(fields), Some(old), ..) => {
            Arc::new(StructArray::try_new(fields.clone(), conform_fields(old, fields)?, nulls).map_err(arrow_error)?)
        }
        (DataType::List(element), _, Some(old), _) => {
            let values = conform(old.values(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), old.offsets().clone(), values, nulls).map_err(arrow_error)?)
        }
        (DataType::Map(entry, is_sorted), .., Some(old)) => {
            let entries = conform(&(Arc::new(old.entries().clone()) as ArrayRef), entry.data_type())?;
            Arc::new(
                MapArray::try_new(entry.clone(), old.offsets().clone(), entries.as_struct().clone(), nulls, *is_sorted)
                    .map_err(arrow_error)?,
            )
        }
        // Arrow's safe cast would turn a value that does not fit into null, instead of failing.
        _ => {
            cast_with_options(old, kind, &CastOptions { safe: false, ..CastOptions::default() }).map_err(arrow_error)?
        }
    })
}

#[cfg(test)]
mod tests {
    use arrow_array::StringArray;
    use parquet::{arrow::ArrowWriter, file::metadata::ParquetMetaDataReader};

    use super::*;

    /// Writes the values to a file, and returns the memory for reading its largest row.
    fn memory_for(values: impl Iterator<Item = String>) -> usize {
        let column: ArrayRef = Arc::new(StringArray::from_iter_values(values));
        let batch = RecordBatch::try_from_iter([("v", column)]).unwrap();
        let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        (0..batch.num_rows()).step_by(100).for_each(|start| writer.write(&batch.slice(start, 100)).unwrap());
        let file = Bytes::from(writer.into_inner().unwrap());
        let reader = ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Required);
        let metadata = reader.parse_and_finish(&file).unwrap();
        let memory = row_memory(&metadata, &ProjectionMask::all(), READ_COPIES);
        assert_eq!(has_large_rows(&metadata), memory > 0);
        memory
    }

    #[test]
    fn a_page_of_repeated_small_values_is_not_a_large_row() {
        let repeated = || std::iter::repeat_n("x".repeat(5000), 3000);
        let distinct = |count| (0..count).map(|number| format!("{number:05000}"));
        assert_eq!(memory_for(repeated().chain(distinct(3000))), 0);
        assert!(memory_for(repeated().chain(["y".repeat(9 << 20)]).chain(distinct(2999))) > 27 << 20);
    }
}
