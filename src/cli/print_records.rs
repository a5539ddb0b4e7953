//! Writes records in the output formats of `coldlog cat`.

use std::{
    fs::File,
    io::{self, BufWriter, IoSlice, Write},
    os::fd::AsFd,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use clap::ValueEnum;
use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_core::read::{BatchRange, FetchedBatch, RecordFilter};
use coldlog_format::kafka::{
    Offset, PartitionId,
    records::{Headers, Record},
};
use serde::{Serialize, Serializer, ser::SerializeSeq};
use serde_json::value::RawValue;

use super::{
    output::{self, check_write},
    record_decoder::RecordDecoder,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// One JSON object per record, each on its own line
    Json,
    /// The value of each record, followed by a newline
    Value,
    /// The stored batches byte for byte, including transaction markers and aborted batches
    Raw,
}

/// A record's key and value as JSON, each if it was decoded.
type Decoded = [Option<Box<RawValue>>; 2];

/// Writes records to standard output.
pub struct Printer {
    format: Format,
    decoder: Option<RecordDecoder>,
    /// The number of keys and values that could not be decoded, and the error of the first.
    undecoded: Option<(u64, Error)>,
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

/// Bytes in JSON. Unless they are decoded, they are written as a string if they are valid UTF-8, and else as base64.
#[derive(Serialize)]
#[serde(untagged)]
enum JsonBytes<'a> {
    Decoded(&'a RawValue),
    Utf8(&'a str),
    Binary { base64: String },
}

fn json_bytes(bytes: &Bytes) -> JsonBytes<'_> {
    std::str::from_utf8(bytes).map_or_else(|_| JsonBytes::Binary { base64: STANDARD.encode(bytes) }, JsonBytes::Utf8)
}

impl Printer {
    pub fn new(format: Format, decoder: Option<RecordDecoder>) -> Result<Self> {
        // Write to the file descriptor directly, because `Stdout` would search every write for a newline.
        let out = File::from(io::stdout().as_fd().try_clone_to_owned().context("standard output")?);
        Ok(Self { format, decoder, undecoded: None, out: BufWriter::with_capacity(256 << 10, out), is_open: true })
    }

    /// Prints the wanted records of `range`, or its whole batches in the raw format. Returns the offset of the first
    /// record that was left out because the outcome of its transaction is not archived.
    pub fn print(
        &mut self,
        partition: &PartitionId,
        range: &BatchRange,
        filter: &RecordFilter,
    ) -> Result<Option<Offset>> {
        let format = self.format;
        if format == Format::Raw {
            return self.write(|out| write_batches(out, range)).map(|()| None);
        }
        filter.for_each(partition, range, |record| {
            let decoded = self.decode(partition, &record)?;
            self.write(|out| write_record(out, format, partition, &record, &decoded))
        })
    }

    /// Returns the key and the value as JSON. One that cannot be decoded is counted, and is then printed as it is.
    fn decode(&mut self, partition: &PartitionId, record: &Record) -> Result<Decoded> {
        let mut decoded = Decoded::default();
        let Some(decoder) = &mut self.decoder else { return Ok(decoded) };
        let parts = decoder(record).into_iter().zip(["key", "value"]).zip(&mut decoded);
        for ((json, part), place) in parts.skip(usize::from(self.format == Format::Value)) {
            let parse = |json| RawValue::from_string(json).map_err(|error| Error::new(Kind::Invalid, error));
            let json = json.and_then(|json| json.map(parse).transpose());
            match json.context(format_args!("the {part} at offset {} of {partition}", record.offset)) {
                Ok(json) => *place = json,
                Err(error) if error.kind == Kind::Invalid => self.undecoded.get_or_insert((0, error)).0 += 1,
                Err(error) => return Err(error),
            }
        }
        Ok(decoded)
    }

    /// Prints an error and returns true if any key or value could not be decoded.
    pub fn report_undecoded(&self) -> bool {
        let Some((count, first)) = &self.undecoded else { return false };
        output::print_note(format_args!(
            "error: {count} keys or values cannot be decoded, and are printed as they are. The first is {first}"
        ));
        true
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

fn write_record(
    out: &mut impl Write,
    format: Format,
    partition: &PartitionId,
    record: &Record,
    [key, value]: &Decoded,
) -> io::Result<()> {
    if format == Format::Value {
        let decoded = value.as_ref().map(|json| json.get().as_bytes());
        out.write_all(decoded.or(record.value.as_deref()).unwrap_or_default())?;
    } else {
        let line = JsonRecord {
            topic: partition.topic.as_str(),
            partition: partition.number,
            offset: record.offset,
            timestamp: record.timestamp,
            key: key.as_deref().map(JsonBytes::Decoded).or_else(|| record.key.as_ref().map(json_bytes)),
            value: value.as_deref().map(JsonBytes::Decoded).or_else(|| record.value.as_ref().map(json_bytes)),
            headers: &record.headers,
        };
        serde_json::to_writer(&mut *out, &line)?;
    }
    out.write_all(b"\n")
}
