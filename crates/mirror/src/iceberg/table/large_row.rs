//! Writes one large row as a Parquet row group, without holding its strings and byte strings in memory.
//!
//! The parquet crate makes about five copies of a value while it encodes a page. It is therefore given the row with
//! empty values in place of the spilled ones. Each page that has such values is then written again as a stream, from
//! the levels that the crate encoded and the values in the spill file.

use std::{
    fs::File,
    io::{self, BufWriter, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::FileExt,
    sync::Arc,
};

use arrow_array::RecordBatch;
use bytes::Bytes;
use coldlog_common::error::{Result, bail};
use parquet::{
    arrow::{ArrowWriter, arrow_writer::ArrowWriterOptions},
    basic::{Compression, Encoding},
    column::{page::Page, writer::ColumnCloseResult},
    file::{
        metadata::ColumnChunkMetaData, properties::EnabledStatistics, serialized_reader::SerializedPageReader,
        writer::SerializedFileWriter,
    },
    schema::types::ColumnDescriptor,
};

use crate::{iceberg::lakehouse::Lakehouse, library_errors::parquet_error, rows::Spill};

/// The space that is left before a page for its header, which is written last because it holds the compressed size.
const HEADER_SPACE: u64 = 64;
/// The size of the length that precedes each value in Parquet's plain encoding.
const LENGTH_BYTES: usize = 4;
/// The Zstandard level of a streamed page. The table's own level is not used, since high levels need much memory.
const ZSTD_LEVEL: i32 = 1;

/// Appends a batch of one row to the file. `spill` has the values that the batch holds as empty ones.
pub fn append(
    file: &mut SerializedFileWriter<File>,
    row: &RecordBatch,
    mut spill: Spill,
    lakehouse: &Lakehouse,
) -> Result<()> {
    spill.flush()?;
    let spilled = |column: &ColumnDescriptor| {
        let info = column.self_type().get_basic_info();
        info.has_id().then(|| spill.values_of(info.id())).flatten()
    };
    let table_properties = file.properties().clone();
    let mut properties = (*table_properties).clone().into_builder();
    for column in file.schema_descr().columns().iter().filter(|column| spilled(column).is_some()) {
        let path = || column.path().clone();
        properties = properties
            .set_column_compression(path(), Compression::UNCOMPRESSED)
            .set_column_dictionary_enabled(path(), false)
            .set_column_encoding(path(), Encoding::PLAIN)
            .set_column_statistics_enabled(path(), EnabledStatistics::None);
    }
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut encoded = Vec::new();
    let mut writer = ArrowWriter::try_new_with_options(&mut encoded, row.schema(), options).map_err(parquet_error)?;
    writer.write(row).map_err(parquet_error)?;
    let footer = writer.close().map_err(parquet_error)?;
    let encoded = Bytes::from(encoded);

    let page_file = lakehouse.scratch_file()?;
    let mut group = file.next_row_group().map_err(parquet_error)?;
    for chunk in footer.row_groups().iter().flat_map(|group| group.columns()) {
        let appended = match spilled(chunk.column_descr()) {
            Some(values) => {
                let page = SpilledPage::new(&encoded, chunk, values)?;
                let chunk = page.write(&page_file, chunk, &spill, table_properties.compression(chunk.column_path()))?;
                group.append_column(&page_file, closed(chunk))
            }
            None => group.append_column(&encoded, closed(chunk.clone())),
        };
        appended.map_err(parquet_error)?;
    }
    group.close().map(drop).map_err(parquet_error)
}

fn closed(metadata: ColumnChunkMetaData) -> ColumnCloseResult {
    ColumnCloseResult {
        bytes_written: metadata.compressed_size() as u64,
        rows_written: 1,
        metadata,
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    }
}

/// The only page of a column whose values are spilled. A row is never split across pages.
struct SpilledPage<'a> {
    /// The encoded repetition and definition levels.
    levels: Bytes,
    /// The number of levels, which counts nulls too.
    level_count: u32,
    values: &'a [Range<u64>],
}

impl<'a> SpilledPage<'a> {
    /// Reads the levels from the chunk that was encoded with empty values.
    fn new(encoded: &Bytes, chunk: &ColumnChunkMetaData, values: &'a [Range<u64>]) -> Result<Self> {
        let reader = SerializedPageReader::new(Arc::new(encoded.clone()), chunk, 1, None).map_err(parquet_error)?;
        let pages: Vec<Page> = reader.collect::<Result<_, _>>().map_err(parquet_error)?;
        if let [Page::DataPage { buf, num_values, encoding: Encoding::PLAIN, .. }] = &pages[..] {
            // Each kind of level has its length before it.
            let column = chunk.column_descr();
            let mut kinds = [column.max_rep_level(), column.max_def_level()].into_iter().filter(|max| *max > 0);
            let end = kinds.try_fold(0, |start: usize, _| {
                Some(start + LENGTH_BYTES + u32::from_le_bytes(*buf.get(start..)?.first_chunk()?) as usize)
            });
            if let Some(end) = end.filter(|end| end + values.len() * LENGTH_BYTES == buf.len()) {
                return Ok(Self { levels: buf.slice(..end), level_count: *num_values, values });
            }
        }
        bail!(Refused, "the page of column {} does not match the row's spilled values", chunk.column_path())
    }

    /// Writes the page to `file`, and returns the chunk's metadata with the page's position and sizes.
    fn write(
        &self,
        mut file: &File,
        chunk: &ColumnChunkMetaData,
        spill: &Spill,
        table_compression: Compression,
    ) -> Result<ColumnChunkMetaData> {
        let value_bytes: u64 = self.values.iter().map(|value| value.end - value.start).sum();
        let plain_bytes = (self.levels.len() + self.values.len() * LENGTH_BYTES) as u64 + value_bytes;
        file.seek(SeekFrom::Start(HEADER_SPACE))?;
        let mut output = BufWriter::new(file);
        // Parquet's Snappy pages cannot be written as a stream.
        let compression = if let Compression::ZSTD(_) = table_compression {
            let mut encoder = zstd::Encoder::new(&mut output, ZSTD_LEVEL)?;
            encoder.set_pledged_src_size(Some(plain_bytes))?;
            self.write_plain(spill, &mut encoder)?;
            encoder.finish()?;
            table_compression
        } else {
            self.write_plain(spill, &mut output)?;
            Compression::UNCOMPRESSED
        };
        let stored_bytes = output.stream_position()? - HEADER_SPACE;
        let header = self.header(plain_bytes, stored_bytes);
        let header_bytes = header.len() as u64;
        file.write_all_at(&header, HEADER_SPACE - header_bytes)?;
        chunk
            .clone()
            .into_builder()
            .set_compression(compression)
            .set_data_page_offset((HEADER_SPACE - header_bytes) as i64)
            .set_total_compressed_size((header_bytes + stored_bytes) as i64)
            .set_total_uncompressed_size((header_bytes + plain_bytes) as i64)
            .set_unencoded_byte_array_data_bytes(Some(value_bytes as i64))
            .build()
            .map_err(parquet_error)
    }

    fn write_plain(&self, spill: &Spill, output: &mut dyn Write) -> io::Result<()> {
        output.write_all(&self.levels)?;
        self.values.iter().try_for_each(|value| {
            output.write_all(&((value.end - value.start) as u32).to_le_bytes())?;
            spill.copy_to(value, output)
        })
    }

    /// Encodes Parquet's `PageHeader` in Thrift's compact protocol. The parquet crate encodes a header only for a page
    /// that is in memory.
    fn header(&self, plain_bytes: u64, stored_bytes: u64) -> Vec<u8> {
        // A field starts with the difference from the previous field's id, and its type.
        const NEXT_FIELD_I32: u8 = 0x15;
        const FIELD_AFTER_NEXT_STRUCT: u8 = 0x2c;
        const STOP: u8 = 0;
        const DATA_PAGE: u64 = 0;
        const PLAIN: u64 = 0;
        const RLE: u64 = 3;
        let add_fields = |header: &mut Vec<u8>, numbers: &[u64]| {
            for number in numbers {
                header.push(NEXT_FIELD_I32);
                prost::encoding::encode_varint(number * 2, header);
            }
        };
        let mut header = Vec::new();
        add_fields(&mut header, &[DATA_PAGE, plain_bytes, stored_bytes]);
        header.push(FIELD_AFTER_NEXT_STRUCT);
        add_fields(&mut header, &[self.level_count.into(), PLAIN, RLE, RLE]);
        header.extend([STOP, STOP]);
        header
    }
}
