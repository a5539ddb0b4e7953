//! Reads and writes the position deletes of an unpartitioned table.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{Int64Array, RecordBatch, StringArray, cast::AsArray, types::Int64Type};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use coldlog_common::error::{Result, bail};
use iceberg::spec::{
    DataContentType, ManifestContentType, ManifestFile, NestedField, NestedFieldRef, PrimitiveType, Schema, Struct,
};

use super::{DataWriter, SnapshotChange, StoredFile, Table, arrow_schema_of};
use crate::library_errors::{arrow_error, iceberg_error};

const BATCH_ROWS: usize = 8192;

/// The files of a table's current snapshot.
pub struct TableContents {
    pub manifests: Vec<ManifestFile>,
    /// The data files, sorted by path, each with the index of its manifest.
    pub data: Vec<(StoredFile, usize)>,
    pub deletes: Vec<StoredFile>,
}

/// Writes position delete files. Rows must arrive in ascending order of path and position.
pub struct DeleteWriter(DataWriter);

/// Returns the columns of a position delete file, with the ids that Iceberg's specification reserves.
fn fields() -> [NestedFieldRef; 2] {
    [(2_147_483_546, "file_path", PrimitiveType::String), (2_147_483_545, "pos", PrimitiveType::Long)]
        .map(|(id, name, kind)| NestedField::required(id, name, kind.into()).into())
}

impl TableContents {
    /// Lists the table's files. Fails if another engine has added partitions or equality deletes.
    pub fn of(table: &Table) -> Result<Self> {
        let manifests = table.current_manifests()?;
        let mut data = Vec::new();
        let mut deletes = Vec::new();
        for (at, manifest_file) in manifests.iter().enumerate() {
            let manifest = table.manifest(manifest_file)?;
            for file in manifest.entries.iter().filter(|entry| entry.is_alive()).map(|entry| entry.data_file()) {
                let unsupported = match file.content_type() {
                    _ if manifest.spec.spec_id() != table.metadata().default_partition_spec_id() => "partitions",
                    DataContentType::EqualityDeletes => "equality deletes",
                    DataContentType::Data => {
                        data.push((StoredFile::of(file), at));
                        continue;
                    }
                    DataContentType::PositionDeletes => {
                        deletes.push(StoredFile::of(file));
                        continue;
                    }
                };
                bail!(
                    Refused,
                    "another engine added {unsupported} to {}; rewrite its files without them, or drop it",
                    table.name
                );
            }
        }
        data.sort_by(|a, b| a.0.path.cmp(&b.0.path));
        Ok(Self { manifests, data, deletes })
    }

    /// Returns a bitmap for each of `files`, in which the rows that are not deleted are set.
    pub fn live_rows(&self, table: &Table, files: &[&StoredFile]) -> Result<Vec<BooleanBuffer>> {
        let indexes: HashMap<&str, usize> = files.iter().enumerate().map(|(at, file)| (&*file.path, at)).collect();
        let all = |file: &&StoredFile| {
            let mut bits = BooleanBufferBuilder::new(file.rows as usize);
            bits.append_n(file.rows as usize, true);
            bits
        };
        let mut living = files.iter().map(all).collect::<Vec<_>>();
        let schema = arrow_schema_of(fields())?;
        for deletes in self.deletes.iter().filter(|_| !files.is_empty()) {
            deletes.read(table, &schema, |_, rows| {
                let paths = rows.column(0).as_string::<i32>();
                let positions = rows.column(1).as_primitive::<Int64Type>();
                for (path, position) in paths.iter().flatten().zip(positions.values()) {
                    let bits = indexes.get(path).map(|at| &mut living[*at]);
                    if let Some(bits) = bits.filter(|bits| (0..bits.len() as i64).contains(position)) {
                        bits.set_bit(*position as usize, false);
                    }
                }
                Ok(())
            })?;
        }
        Ok(living.iter_mut().map(BooleanBufferBuilder::finish).collect())
    }
}

impl DeleteWriter {
    pub fn new(table: &Table) -> Result<Self> {
        let schema = Schema::builder().with_fields(fields()).build().map_err(iceberg_error)?;
        let mut writer = DataWriter::of_schema(table, schema.into(), table.metadata().default_partition_spec())?;
        writer.written.content = ManifestContentType::Deletes;
        Ok(Self(writer))
    }

    /// Marks these positions of one data file as deleted.
    pub fn write(&mut self, path: &str, positions: impl Iterator<Item = Result<i64>>) -> Result<()> {
        let mut positions = positions.peekable();
        while positions.peek().is_some() {
            let batch: Vec<i64> = positions.by_ref().take(BATCH_ROWS).collect::<Result<_>>()?;
            let paths = StringArray::from_iter_values(std::iter::repeat_n(path, batch.len()));
            let rows =
                RecordBatch::try_new(self.0.arrow.clone(), vec![Arc::new(paths), Arc::new(Int64Array::from(batch))])
                    .map_err(arrow_error)?;
            self.0.encode(&Struct::empty(), &rows)?;
        }
        Ok(())
    }

    /// Adds the delete files to `change`. Returns true if there were any.
    pub fn finish(self, table: &Table, change: &mut SnapshotChange) -> Result<bool> {
        let mut written = self.0.finish()?;
        let has_any = !written.files.is_empty();
        written.schema = change.schema.clone();
        change.add(table, written).map(|()| has_any)
    }
}
