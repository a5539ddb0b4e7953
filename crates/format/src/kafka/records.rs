//! Reads the records inside a batch of a Kafka `.log` file, for magic 0, 1 and 2.

use bytes::{Buf, Bytes};
use coldlog_common::error::{Error, Kind, Result, bail};

use super::{
    Offset,
    batch::{HEADER_BYTES, Header, NO_TIMESTAMP, field},
    codec::decompress,
};

/// One Kafka record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The record's offset in its partition.
    pub offset: Offset,
    /// The timestamp in milliseconds that a consumer would see, or [`NO_TIMESTAMP`].
    pub timestamp: i64,
    /// The key, or `None` if it is null.
    pub key: Option<Bytes>,
    /// The value, or `None` if it is null.
    pub value: Option<Bytes>,
    /// The record's headers.
    pub headers: Headers,
}

/// An iterator over a record's header keys and values. Each header is decoded only when the iterator reaches it,
/// because a decoded list of all headers could take thirty times the batch's size.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers {
    count: i64,
    bytes: Bytes,
}

impl Iterator for Headers {
    type Item = (Bytes, Option<Bytes>);

    fn next(&mut self) -> Option<Self::Item> {
        if self.count <= 0 {
            return None;
        }
        let header = (varint_bytes(&mut self.bytes).ok()??, varint_bytes(&mut self.bytes).ok()?);
        self.count -= 1;
        Some(header)
    }
}

impl<'a> FromIterator<(&'a [u8], Option<&'a [u8]>)> for Headers {
    fn from_iter<I: IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>>(headers: I) -> Self {
        let mut encoded = Vec::new();
        let mut count = 0;
        for (key, value) in headers {
            for part in [Some(key), value] {
                // A length is in zigzag form, where -1 stands for null and becomes 1.
                prost::encoding::encode_varint(part.map_or(1, |bytes| 2 * bytes.len() as u64), &mut encoded);
                encoded.extend(part.unwrap_or_default());
            }
            count += 1;
        }
        Self { count, bytes: encoded.into() }
    }
}

impl Headers {
    /// Returns the encoded size of the remaining headers.
    pub fn encoded_bytes(&self) -> usize {
        self.bytes.len()
    }

    fn parse(mut bytes: Bytes) -> Result<Self> {
        // Most records have no headers, and this shortcut avoids reference counting for them.
        if bytes.first() == Some(&0) {
            return Ok(Self::default());
        }
        let headers = Self { count: varint(&mut bytes)?, bytes };
        if headers.clone().count() as i64 != headers.count {
            return Err(malformed());
        }
        Ok(headers)
    }
}

/// The control record that ends a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionMarker {
    /// The transaction was aborted.
    Abort,
    /// The transaction was committed.
    Commit,
}

/// Calls `visit` with each record in order. Records are decoded one at a time, because a batch can hold millions.
pub fn for_each(header: &Header, batch: &Bytes, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
    if header.magic < 2 {
        return for_each_message(header, batch, visit);
    }
    let base_timestamp = i64::from_be_bytes(field(batch, 27)?);
    let count = i32::from_be_bytes(field(batch, 57)?);
    let mut records = decompress(header.codec(), header.magic, batch.slice(HEADER_BYTES..))?;
    for _ in 0..count {
        let mut record = varint_bytes(&mut records)?.ok_or_else(malformed)?;
        let _attributes = record.try_get_u8().map_err(|_| malformed())?;
        let created = base_timestamp.wrapping_add(varint(&mut record)?);
        let offset = header.base_offset.wrapping_add(varint(&mut record)?);
        let key = varint_bytes(&mut record)?;
        let value = varint_bytes(&mut record)?;
        let headers = Headers::parse(record)?;
        let timestamp = if header.has_log_append_time() { header.max_timestamp } else { created };
        visit(Record { offset, timestamp, key, value, headers })?;
    }
    if count < 0 || !records.is_empty() {
        bail!(Invalid, "corrupt batch: it holds more than the {count} records that it declares");
    }
    Ok(())
}

/// Returns a batch's first offset. This decompresses a message of magic 0 or 1, whose header has only its last offset.
pub fn first_offset(header: &Header, batch: &Bytes) -> Result<Offset> {
    let mut first = header.base_offset;
    if header.magic < 2 {
        for_each(header, batch, |record| {
            first = first.min(record.offset.max(Offset::ZERO));
            Ok(())
        })?;
    }
    Ok(first)
}

/// Returns the transaction marker in a control batch. KRaft's control batches, and batches that compaction has emptied,
/// have none.
pub fn marker(header: &Header, batch: &Bytes) -> Result<Option<TransactionMarker>> {
    let mut marker = None;
    for_each(header, batch, |record| {
        marker = match record.key.as_deref() {
            Some([_, _, 0, 0, ..]) => Some(TransactionMarker::Abort),
            Some([_, _, 0, 1, ..]) => Some(TransactionMarker::Commit),
            Some([_, _, _, _, ..]) => None,
            _ => bail!(Invalid, "corrupt batch: a control record has no type"),
        };
        Ok(())
    })?;
    Ok(marker)
}

/// Returns the value of a compressed message of magic 0 or 1, which holds its inner messages.
pub fn compressed_messages(header: &Header, batch: &Bytes) -> Result<Bytes> {
    message(header, batch)?.value.ok_or_else(malformed)
}

/// Visits the records of a message of magic 0 or 1.
fn for_each_message(outer: &Header, batch: &Bytes, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
    let wrapper = message(outer, batch)?;
    if outer.codec() == 0 {
        return visit(wrapper);
    }
    let inner = decompress(outer.codec(), outer.magic, wrapper.value.ok_or_else(malformed)?)?;
    // In magic 1, inner offsets are relative, and the wrapper has the absolute offset of the last message.
    let mut last_inner = Offset::ZERO;
    for_each_inner(inner.clone(), |record| {
        last_inner = record.offset;
        Ok(())
    })?;
    let shift = if outer.magic == 0 { 0 } else { outer.last_offset - last_inner };
    for_each_inner(inner, |record| {
        let timestamp = match outer.magic {
            0 => NO_TIMESTAMP,
            _ if outer.has_log_append_time() => outer.max_timestamp,
            _ => record.timestamp,
        };
        visit(Record { offset: record.offset.wrapping_add(shift), timestamp, ..record })
    })
}

fn for_each_inner(mut messages: Bytes, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
    while !messages.is_empty() {
        let header = Header::parse(&messages)?;
        if header.magic == 2 || header.codec() != 0 {
            bail!(Invalid, "corrupt batch: a compressed message holds something other than plain messages");
        }
        let bytes = take_nullable(&mut messages, header.size as i64)?.ok_or_else(malformed)?;
        visit(message(&header, &bytes)?)?;
    }
    Ok(())
}

fn message(header: &Header, bytes: &Bytes) -> Result<Record> {
    let mut body = bytes.clone();
    take_nullable(&mut body, Header::length(bytes)? as i64)?;
    let mut next = || {
        let length = body.try_get_i32().map_err(|_| malformed())?;
        take_nullable(&mut body, length.into())
    };
    let key = next()?;
    let value = next()?;
    Ok(Record { offset: header.last_offset, timestamp: header.max_timestamp, key, value, headers: Headers::default() })
}

fn varint(bytes: &mut Bytes) -> Result<i64> {
    let mut rest = &bytes[..];
    let zigzag = prost::encoding::decode_varint(&mut rest).map_err(|_| malformed())?;
    bytes.advance(bytes.len() - rest.len());
    Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

fn varint_bytes(bytes: &mut Bytes) -> Result<Option<Bytes>> {
    let length = varint(bytes)?;
    take_nullable(bytes, length)
}

/// Splits off `length` bytes. A negative length means null.
fn take_nullable(bytes: &mut Bytes, length: i64) -> Result<Option<Bytes>> {
    match usize::try_from(length) {
        Err(_) => Ok(None),
        Ok(length) if length <= bytes.len() => Ok(Some(bytes.split_to(length))),
        Ok(_) => Err(malformed()),
    }
}

pub(super) fn malformed() -> Error {
    Error::new(Kind::Invalid, "corrupt batch: a record is cut short or malformed")
}
