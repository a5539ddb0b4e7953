//! Reads the keys and the headers of the records in a batch, without holding the decompressed records in memory.

use bytes::Bytes;
use coldlog_common::error::Result;

use super::{
    batch::{HEADER_BYTES, Header, field},
    record_stream::RecordStream,
    records::{self, malformed},
};

/// A part of a record that is not null.
pub enum RecordField<'a> {
    /// The record's key.
    Key(&'a [u8]),
    /// The name and the value of a header.
    Header(&'a [u8], &'a [u8]),
}

/// Calls `visit` with each key, and with each header if `wants_headers` is true. A field may be cut to `max_bytes`.
pub fn for_each(
    header: &Header,
    batch: &[u8],
    max_bytes: usize,
    wants_headers: bool,
    mut visit: impl FnMut(RecordField) -> Result<()>,
) -> Result<()> {
    if header.magic < 2 {
        let visit_key = |record: records::Record| record.key.map_or(Ok(()), |key| visit(RecordField::Key(&key)));
        return records::for_each(header, &Bytes::copy_from_slice(batch), visit_key);
    }
    let count = i32::from_be_bytes(field(batch, 57)?);
    let mut records = RecordStream::open(header, batch.get(HEADER_BYTES..).ok_or_else(malformed)?)?;
    let mut name = Vec::new();
    let mut value = Vec::new();
    for _ in 0..count {
        let length = u64::try_from(records.varint()?).map_err(|_| malformed())?;
        let end = records.position + length;
        let _attributes = records.byte()?;
        let _timestamp_delta = records.varint()?;
        let _offset_delta = records.varint()?;
        if read_field(&mut records, max_bytes, &mut name)? {
            visit(RecordField::Key(&name))?;
        }
        if wants_headers {
            read_field(&mut records, 0, &mut value)?;
            for _ in 0..records.varint()? {
                read_field(&mut records, max_bytes, &mut name)?;
                if read_field(&mut records, max_bytes, &mut value)? {
                    visit(RecordField::Header(&name, &value))?;
                }
            }
        }
        records.skip_to(end)?;
    }
    Ok(())
}

/// Reads up to `max_bytes` of the next field into `start`, and skips the rest. Returns false if the field is null.
fn read_field(records: &mut RecordStream, max_bytes: usize, start: &mut Vec<u8>) -> Result<bool> {
    let Ok(length) = u64::try_from(records.varint()?) else { return Ok(false) };
    let end = records.position + length;
    start.resize(length.min(max_bytes as u64) as usize, 0);
    records.fill(start)?;
    records.skip_to(end)?;
    Ok(true)
}
