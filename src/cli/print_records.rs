//! Writes records in the output formats of `coldlog cat`.

use std::{
    fs::File,
    io::{self, BufWriter, IoSlice, Write},
    ops::Range,
    os::fd::AsFd,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use clap::ValueEnum;
use coldlog_common::error::{Context, Result};
use coldlog_core::read::{Batch, BatchRange, FetchedBatch};
use coldlog_format::kafka::{
    Offset, PartitionId, records,
    records::{Headers, Record},
};
use serde::{Serialize, Serializer, ser::SerializeSeq};

use super::output::check_write;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// One JSON object per record, each on its own line
    Json,
    /// The value of each record, followed by a newline
    Value,
    /// The stored batches byte for byte, including transaction markers and aborted batches
    Raw,
}

/// Writes records to standard output.
pub struct Printer {
    format: Format,
    show_aborted: bool,
    out: BufWriter<File>,
    /// False once the process that reads standard output has closed it.
    pub is_open: bool,
}

#[derive(Serialize)]
struct JsonRecord<'a> {
    topic: &'a str,
    partition: i32,
    offset: Offset,
    timestamp: i64,
    key: Option<JsonBytes<'a>>,
    value: Option<JsonBytes<'a>>,
    #[serde(serialize_with = "header_list")]
    headers: &'a Headers,
}

#[derive(Serialize)]
struct JsonHeader<'a> {
    key: JsonBytes<'a>,
    value: Option<JsonBytes<'a>>,
}

fn header_list<S: Serializer>(headers: &Headers, serializer: S) -> Result<S::Ok, S::Error> {
    let mut list = serializer.serialize_seq(None)?;
    for (key, value) in headers.clone() {
        list.serialize_element(&JsonHeader { key: json_bytes(&key), value: value.as_ref().map(json_bytes) })?;
    }
    list.end()
}

/// Bytes in JSON, written as a string if they are valid UTF-8 and as base64 otherwise.
#[derive(Serialize)]
#[serde(untagged)]
enum JsonBytes<'a> {
    Utf8(&'a str),
    Binary { base64: String },
}

fn json_bytes(bytes: &Bytes) -> JsonBytes<'_> {
    std::str::from_utf8(bytes).map_or_else(|_| JsonBytes::Binary { base64: STANDARD.encode(bytes) }, JsonBytes::Utf8)
}

impl Printer {
    pub fn new(format: Format, show_aborted: bool) -> Result<Self> {
        // Write to the file descriptor directly, because `Stdout` would search every write for a newline.
        let out = File::from(io::stdout().as_fd().try_clone_to_owned().context("standard output")?);
        Ok(Self { format, show_aborted, out: BufWriter::with_capacity(256 << 10, out), is_open: true })
    }

    /// Prints the records of `range` that are below the offset `end`. The raw format prints whole batches.
    pub fn print(&mut self, partition: &PartitionId, range: &BatchRange, end: Offset) -> Result<()> {
        if self.format == Format::Raw {
            return self.write(|out| write_batches(out, range));
        }
        let mut next = range.offsets.start;
        for FetchedBatch { batch, is_aborted } in &range.batches {
            self.print_batch(partition, batch, *is_aborted, next..end)?;
            next = batch.header.last_offset + 1;
        }
        Ok(())
    }

    fn print_batch(
        &mut self,
        partition: &PartitionId,
        batch: &Batch,
        is_aborted: bool,
        wanted: Range<Offset>,
    ) -> Result<()> {
        if batch.header.is_control() || is_aborted && !self.show_aborted {
            return Ok(());
        }
        let format = self.format;
        records::for_each(&batch.header, &batch.bytes, |record| {
            if wanted.contains(&record.offset) {
                self.write(|out| write_record(out, format, partition, &record))
            } else {
                Ok(())
            }
        })
        .context(format_args!("{partition} at offset {}", batch.header.base_offset))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.write(Write::flush)
    }

    fn write(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        self.is_open = self.is_open && check_write(write(&mut self.out))?;
        Ok(())
    }
}

/// Writes all batches with vectored writes, which are large enough to bypass the output buffer.
fn write_batches(out: &mut impl Write, range: &BatchRange) -> io::Result<()> {
    let mut slices: Vec<IoSlice> =
        range.batches.iter().map(|FetchedBatch { batch, .. }| IoSlice::new(&batch.bytes)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match out.write_vectored(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => IoSlice::advance_slices(&mut rest, count),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn write_record(out: &mut impl Write, format: Format, partition: &PartitionId, record: &Record) -> io::Result<()> {
    if format == Format::Value {
        out.write_all(record.value.as_deref().unwrap_or_default())?;
    } else {
        let line = JsonRecord {
            topic: partition.topic.as_str(),
            partition: partition.number,
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.as_ref().map(json_bytes),
            value: record.value.as_ref().map(json_bytes),
            headers: &record.headers,
        };
        serde_json::to_writer(&mut *out, &line)?;
    }
    out.write_all(b"\n")
}
