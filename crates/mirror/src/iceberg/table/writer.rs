//! Writes rows to Parquet files near the target size, in bounded memory regardless of the number of partitions.
//!
//! The rows of one table partition, the current one, are encoded as they arrive. The rows of other partitions are
//! buffered. When the buffers are full, the partition with the largest buffer becomes the current one. Each file is
//! written to local disk, and uploaded while the next is written. Large rows go to files of their own.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io::{Read, Seek},
    sync::Arc,
};

use arrow_array::RecordBatch;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_store::{BufferPool, Store, put_stream, split_into_parts};
use futures::{StreamExt, stream};
use iceberg::{
    arrow::schema_to_arrow_schema,
    spec::{
        DataContentType, DataFile, DataFileBuilder, DataFileFormat, ManifestContentType, ManifestFile, PartitionSpec,
        SchemaRef, Struct,
    },
};
use parquet::{
    arrow::{ArrowWriter, arrow_writer::ArrowWriterOptions},
    basic::{Compression, ZstdLevel},
    file::{
        metadata::ParquetMetaData,
        properties::{EnabledStatistics, WriterProperties},
        writer::SerializedFileWriter,
    },
};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{Table, batch_bytes, bounds, large_row, splitter::Splitter};
use crate::{
    blocking_pool::block_on,
    iceberg::{
        catalog::files::{TableFiles, UncommittedFiles},
        lakehouse::Lakehouse,
    },
    library_errors::{iceberg_error, parquet_error},
    rows::Spill,
    settings::TARGET_FILE_BYTES,
};

const FILE_NAME_PREFIX: &str = "coldlog-";
const DEFAULT_TARGET_BYTES: u64 = 128 << 20;
const MAX_BUFFERED_BYTES: usize = 24 << 20;
const ROW_GROUP_BYTES: usize = 40 << 20;
/// A larger batch has a large row, and gets a row group of its own. An open row group keeps copies of its largest values.
const LARGE_BATCH_BYTES: usize = 12 << 20;
const MAX_OPEN_FILES: usize = 16;
const PARALLEL_UPLOADS: usize = 3;
const READ_BYTES: u64 = 1 << 20;
/// The length to which a column's lower and upper bounds are truncated, since every manifest entry repeats them.
const BOUND_BYTES: usize = 32;
/// The size limit of a Parquet dictionary page. A larger dictionary outgrows the CPU cache, and saves little beyond
/// what compression does.
const DICTIONARY_BYTES: usize = 128 << 10;

/// Writes and uploads Parquet files of one schema and one partition spec.
pub struct DataWriter {
    // This field is dropped first, so that uploads stop before their files are deleted.
    uploads: VecDeque<AbortOnDropHandle<Result<()>>>,
    lakehouse: Arc<Lakehouse>,
    store: Arc<TableFiles>,
    pub arrow: arrow_schema::SchemaRef,
    splitter: Splitter,
    properties: WriterProperties,
    target_bytes: usize,
    buffered: HashMap<Struct, (usize, Vec<RecordBatch>)>,
    buffered_bytes: usize,
    open: HashMap<Struct, ArrowWriter<File>>,
    current: Option<Struct>,
    /// The open file of large rows, and its partition.
    large_rows: Option<(Struct, SerializedFileWriter<File>)>,
    pub written: WrittenFiles,
}

/// Files of one schema and one partition spec.
pub struct WrittenFiles {
    pub schema: SchemaRef,
    pub spec: PartitionSpec,
    pub content: ManifestContentType,
    pub files: Vec<DataFile>,
    pub uncommitted: UncommittedFiles,
}

/// Returns true if coldlog wrote the file. Another writer's file may lack the field ids that a rewrite relies on.
pub fn is_own_file(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with(FILE_NAME_PREFIX))
}

impl Table {
    pub fn target_file_bytes(&self) -> u64 {
        self.numeric_property(TARGET_FILE_BYTES).filter(|bytes| *bytes > 0).unwrap_or(DEFAULT_TARGET_BYTES)
    }
}

impl WrittenFiles {
    /// Wraps data files without taking ownership, so that dropping the result does not delete them.
    pub fn borrowed(table: &Table, schema: SchemaRef, spec: PartitionSpec, files: Vec<DataFile>) -> Self {
        Self {
            schema,
            spec,
            content: ManifestContentType::Data,
            files,
            uncommitted: UncommittedFiles::new(table.files()),
        }
    }

    /// Returns a copy that does not own the files, for a change that may be retried with them.
    pub fn without_ownership(&self, table: &Table) -> Self {
        Self::borrowed(table, self.schema.clone(), self.spec.clone(), self.files.clone())
    }

    /// Fails unless the files hold exactly `expected` rows.
    pub fn check_rows(self, expected: u64) -> Result<Self> {
        let found: u64 = self.files.iter().map(DataFile::record_count).sum();
        if found != expected {
            bail!(
                DataLoss,
                "the rewritten files should hold {expected} rows but hold {found}, so the originals are kept"
            );
        }
        Ok(self)
    }

    /// Writes a manifest of the files, and transfers their ownership to `uncommitted`.
    pub fn write_manifest(
        self,
        table: &Table,
        snapshot_id: Option<i64>,
        uncommitted: &mut UncommittedFiles,
    ) -> Result<ManifestFile> {
        const INHERITED: i64 = -1;
        uncommitted.absorb(self.uncommitted);
        table.write_manifest(uncommitted, snapshot_id, (&self.schema, &self.spec, self.content), |manifest| {
            self.files.into_iter().try_for_each(|file| manifest.add_file(file, INHERITED))
        })
    }
}

impl DataWriter {
    /// Creates a writer for the table's current schema.
    pub fn new(table: &Table, spec: &PartitionSpec) -> Result<Self> {
        Self::of_schema(table, table.metadata().current_schema().clone(), spec)
    }

    pub fn of_schema(table: &Table, schema: SchemaRef, spec: &PartitionSpec) -> Result<Self> {
        Ok(Self {
            uploads: VecDeque::new(),
            lakehouse: table.lakehouse.clone(),
            store: table.files().clone(),
            arrow: Arc::new(schema_to_arrow_schema(&schema).map_err(iceberg_error)?),
            splitter: Splitter::new(&schema, spec)?,
            properties: properties(table),
            target_bytes: table.target_file_bytes().try_into().unwrap_or(usize::MAX),
            buffered: HashMap::new(),
            buffered_bytes: 0,
            open: HashMap::new(),
            current: None,
            large_rows: None,
            written: WrittenFiles {
                schema,
                spec: spec.clone(),
                content: ManifestContentType::Data,
                files: Vec::new(),
                uncommitted: UncommittedFiles::new(table.files()),
            },
        })
    }

    /// Disables the target size, so that input which is known to be about the right size stays in one file.
    pub fn without_target(self) -> Self {
        Self { target_bytes: usize::MAX, ..self }
    }

    /// Returns the number of files that finishing now would produce.
    pub fn file_count(&self) -> usize {
        self.written.files.len() + self.open.len() + self.buffered.len() + usize::from(self.large_rows.is_some())
    }

    /// Splits the rows by partition, and encodes or buffers them.
    pub fn write(&mut self, rows: RecordBatch) -> Result<()> {
        for (partition, rows) in self.splitter.split(rows)? {
            if self.current.as_ref() == Some(&partition) {
                self.encode(&partition, &rows)?;
                continue;
            }
            let bytes = rows.get_array_memory_size();
            let buffered = self.buffered.entry(partition).or_default();
            buffered.0 += bytes;
            self.buffered_bytes += bytes;
            buffered.1.push(rows);
        }
        while self.buffered_bytes > MAX_BUFFERED_BYTES {
            self.encode_largest_buffer()?;
        }
        Ok(())
    }

    /// Creates the spill file for a large row. The columns that decide the row's partition stay in memory.
    pub fn new_spill(&self) -> Result<Spill> {
        let partition_columns = self.written.spec.fields().iter().map(|field| field.source_id);
        Ok(Spill::new(self.lakehouse.scratch_file()?, partition_columns.collect()))
    }

    /// Writes a batch of one row, whose strings and byte strings are in `spill`.
    pub fn write_large_row(&mut self, row: RecordBatch, spill: Spill) -> Result<()> {
        let Some((partition, row)) = self.splitter.split(row)?.pop() else { bail!(Invalid, "a row has no partition") };
        let target_bytes = self.target_bytes;
        if self
            .large_rows
            .as_ref()
            .is_some_and(|(open, file)| *open != partition || file.bytes_written() >= target_bytes)
        {
            self.close_large_rows()?;
        }
        let (partition, mut file) = match self.large_rows.take() {
            Some(open) => open,
            None => (partition, self.new_file()?.into_serialized_writer().map_err(parquet_error)?.0),
        };
        large_row::append(&mut file, &row, spill, &self.lakehouse)?;
        self.large_rows = Some((partition, file));
        Ok(())
    }

    fn close_large_rows(&mut self) -> Result<()> {
        let Some((partition, mut writer)) = self.large_rows.take() else { return Ok(()) };
        let footer = writer.finish().map_err(parquet_error)?;
        self.start_upload(partition, &footer, writer.inner().try_clone()?)
    }

    fn encode_largest_buffer(&mut self) -> Result<()> {
        let largest = self.buffered.iter().max_by_key(|(_, (bytes, _))| *bytes).map(|(partition, _)| partition.clone());
        let Some((partition, (bytes, batches))) = largest.and_then(|partition| self.buffered.remove_entry(&partition))
        else {
            return Ok(());
        };
        self.buffered_bytes -= bytes;
        batches.into_iter().try_for_each(|rows| self.encode(&partition, &rows))
    }

    /// Encodes rows that all belong to one partition.
    pub fn encode(&mut self, partition: &Struct, rows: &RecordBatch) -> Result<()> {
        let previous = self.current.replace(partition.clone()).filter(|previous| previous != partition);
        if let Some(file) = previous.and_then(|previous| self.open.get_mut(&previous)) {
            file.flush().map_err(parquet_error)?;
        }
        let mut file = match self.open.remove(partition) {
            Some(file) => file,
            None => self.open_file()?,
        };
        let is_large = batch_bytes(rows) > LARGE_BATCH_BYTES;
        if is_large {
            file.flush().map_err(parquet_error)?;
        }
        file.write(rows).map_err(parquet_error)?;
        if file.bytes_written() + file.in_progress_size() >= self.target_bytes {
            return self.close(partition.clone(), file);
        }
        if is_large || file.memory_size() >= ROW_GROUP_BYTES {
            file.flush().map_err(parquet_error)?;
        }
        self.open.insert(partition.clone(), file);
        Ok(())
    }

    fn open_file(&mut self) -> Result<ArrowWriter<File>> {
        let largest =
            self.open.iter().max_by_key(|(_, file)| file.bytes_written()).map(|(partition, _)| partition.clone());
        if let Some((partition, file)) =
            largest.filter(|_| self.open.len() >= MAX_OPEN_FILES).and_then(|largest| self.open.remove_entry(&largest))
        {
            self.close(partition, file)?;
        }
        self.new_file()
    }

    fn new_file(&self) -> Result<ArrowWriter<File>> {
        let options = ArrowWriterOptions::new().with_properties(self.properties.clone()).with_skip_arrow_metadata(true);
        ArrowWriter::try_new_with_options(self.lakehouse.scratch_file()?, self.arrow.clone(), options)
            .map_err(parquet_error)
    }

    fn close(&mut self, partition: Struct, mut writer: ArrowWriter<File>) -> Result<()> {
        let footer = writer.finish().map_err(parquet_error)?;
        self.start_upload(partition, &footer, writer.inner().try_clone()?)
    }

    /// Adds a finished file to the written files, and starts to upload it.
    fn start_upload(&mut self, partition: Struct, footer: &ParquetMetaData, mut file: File) -> Result<()> {
        let key = format!("data/{FILE_NAME_PREFIX}{}.parquet", Uuid::now_v7());
        let size = file.metadata()?.len();
        file.rewind()?;
        let mut builder = DataFileBuilder::default();
        let content = match self.written.content {
            ManifestContentType::Data => DataContentType::Data,
            ManifestContentType::Deletes => DataContentType::PositionDeletes,
        };
        builder.content(content).file_format(DataFileFormat::Parquet).file_size_in_bytes(size);
        builder
            .file_path(self.written.uncommitted.add(&key))
            .partition(partition)
            .partition_spec_id(self.written.spec.spec_id());
        bounds::set_statistics(footer, &self.written.schema, &mut builder);
        self.written.files.push(builder.build().map_err(|error| Error::new(Kind::Invalid, error))?);
        self.await_uploads(PARALLEL_UPLOADS - 1)?;
        let upload = upload(self.store.store()?, key, file, size, self.lakehouse.buffers.clone());
        self.uploads.push_back(AbortOnDropHandle::new(tokio::spawn(upload)));
        Ok(())
    }

    fn await_uploads(&mut self, max_pending: usize) -> Result<()> {
        while self.uploads.len() > max_pending
            && let Some(upload) = self.uploads.pop_front()
        {
            self.store
                .invalidate_if_refused(block_on(upload).map_err(|error| Error::new(Kind::Unavailable, error))?)?;
        }
        Ok(())
    }

    /// Finishes, and checks that the files hold `expected` rows.
    pub fn finish_rewrite(self, expected: u64) -> Result<WrittenFiles> {
        self.finish()?.check_rows(expected)
    }

    /// Closes all files, and waits for their uploads.
    pub fn finish(mut self) -> Result<WrittenFiles> {
        while !self.buffered.is_empty() {
            self.encode_largest_buffer()?;
        }
        std::mem::take(&mut self.open).into_iter().try_for_each(|(partition, file)| self.close(partition, file))?;
        self.close_large_rows()?;
        self.await_uploads(0)?;
        Ok(self.written)
    }
}

fn properties(table: &Table) -> WriterProperties {
    let level = table
        .numeric_property("write.parquet.compression-level")
        .and_then(|level| ZstdLevel::try_new(level.try_into().ok()?).ok());
    let compression = match table.property("write.parquet.compression-codec") {
        Some("uncompressed") => Compression::UNCOMPRESSED,
        Some("snappy") => Compression::SNAPPY,
        _ => Compression::ZSTD(level.unwrap_or_default()),
    };
    WriterProperties::builder()
        .set_compression(compression)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_statistics_truncate_length(Some(BOUND_BYTES))
        // Statistics and dictionaries for these columns help no query, and cost a pass over most of the bytes.
        .set_column_statistics_enabled("kafka_value".into(), EnabledStatistics::None)
        .set_column_dictionary_enabled("kafka_value".into(), false)
        .set_column_dictionary_enabled("kafka_offset".into(), false)
        .set_column_dictionary_enabled("kafka_timestamp".into(), false)
        .build()
}

async fn upload(store: Arc<dyn Store>, key: String, file: File, size: u64, buffers: Arc<BufferPool>) -> Result<()> {
    let chunks = stream::try_unfold(file, |mut file| {
        blocking(move || {
            let mut chunk = Vec::with_capacity(READ_BYTES as usize);
            Read::by_ref(&mut file).take(READ_BYTES).read_to_end(&mut chunk)?;
            Ok((!chunk.is_empty()).then(|| (chunk.into(), file)))
        })
    });
    put_stream(&*store, &key, split_into_parts(chunks.boxed(), size, &buffers.for_upload()), size).await
}
