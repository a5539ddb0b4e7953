//! Reads the offset and the timestamp of each record in a batch, without holding the decompressed records in memory.

use std::ops::ControlFlow;

use bytes::Buf;
use coldlog_common::error::{Result, bail};

use super::{
    Offset,
    batch::{HEADER_BYTES, Header, NO_TIMESTAMP, PREFIX_BYTES, field},
    record_stream::RecordStream,
    records::malformed,
};

/// The position of a record in its partition and in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordTime {
    /// The record's offset.
    pub offset: Offset,
    /// The timestamp in milliseconds that a consumer would see, or [`NO_TIMESTAMP`].
    pub timestamp: i64,
}

/// Calls `visit` with each record in order, until it breaks. Keys, values and headers are skipped without being checked.
pub fn for_each(header: &Header, batch: &[u8], mut visit: impl FnMut(RecordTime) -> ControlFlow<()>) -> Result<()> {
    if header.magic < 2 {
        return for_each_message(header, batch, visit);
    }
    let base_timestamp = i64::from_be_bytes(field(batch, 27)?);
    let count = i32::from_be_bytes(field(batch, 57)?);
    let mut records = RecordStream::open(header, batch.get(HEADER_BYTES..).ok_or_else(malformed)?)?;
    for _ in 0..count {
        let length = u64::try_from(records.varint()?).map_err(|_| malformed())?;
        let end = records.position + length;
        let _attributes = records.byte()?;
        let created = base_timestamp.wrapping_add(records.varint()?);
        let offset = header.base_offset.wrapping_add(records.varint()?);
        let timestamp = if header.has_log_append_time() { header.max_timestamp } else { created };
        if visit(RecordTime { offset, timestamp }).is_break() {
            return Ok(());
        }
        records.skip_to(end)?;
    }
    if count < 0 || !records.buffered()?.is_empty() {
        bail!(Invalid, "corrupt batch: it holds more than the {count} records that it declares");
    }
    Ok(())
}

/// Visits the records of a message of magic 0 or 1.
fn for_each_message(outer: &Header, batch: &[u8], mut visit: impl FnMut(RecordTime) -> ControlFlow<()>) -> Result<()> {
    if outer.codec() == 0 {
        _ = visit(RecordTime { offset: outer.last_offset, timestamp: outer.max_timestamp });
        return Ok(());
    }
    let mut body = batch.get(Header::length(batch)?..).ok_or_else(malformed)?;
    let _key = take_field(&mut body)?;
    let compressed = take_field(&mut body)?;
    // In magic 1, inner offsets are relative, and the wrapper has the absolute offset of the last message.
    let mut shift = 0;
    if outer.magic == 1 {
        for_each_inner(outer, compressed, |inner| {
            shift = outer.last_offset - inner.last_offset;
            ControlFlow::Continue(())
        })?;
    }
    for_each_inner(outer, compressed, |inner| {
        let timestamp = match outer.magic {
            0 => NO_TIMESTAMP,
            _ if outer.has_log_append_time() => outer.max_timestamp,
            _ => inner.max_timestamp,
        };
        visit(RecordTime { offset: inner.last_offset.wrapping_add(shift), timestamp })
    })
}

/// Splits off the key or the value of a message. A null field is returned as empty.
fn take_field<'a>(body: &mut &'a [u8]) -> Result<&'a [u8]> {
    let length = body.try_get_i32().map_err(|_| malformed())?;
    body.split_off(..length.max(0) as usize).ok_or_else(malformed)
}

/// Visits the header of each message inside a compressed message.
fn for_each_inner(outer: &Header, compressed: &[u8], mut visit: impl FnMut(&Header) -> ControlFlow<()>) -> Result<()> {
    let mut messages = RecordStream::open(outer, compressed)?;
    while !messages.buffered()?.is_empty() {
        let start = messages.position;
        let mut bytes = [0; HEADER_BYTES];
        messages.fill(&mut bytes[..PREFIX_BYTES])?;
        let length = Header::length(&bytes)?;
        messages.fill(&mut bytes[PREFIX_BYTES..length])?;
        let header = Header::parse(&bytes)?;
        if header.magic == 2 || header.codec() != 0 {
            bail!(Invalid, "corrupt batch: a compressed message holds something other than plain messages");
        }
        if visit(&header).is_break() {
            break;
        }
        messages.skip_to(start + header.size as u64)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::{codec, fixtures};

    /// Returns a batch with one record of 4 MiB, whose compressed form lacks its last tenth.
    fn cut_short(codec: u8) -> (Header, Vec<u8>) {
        let value: Vec<u8> = (0..1u32 << 20).flat_map(|number| (number / 64).to_be_bytes()).collect();
        let mut batch = fixtures::plain(7, &value);
        let records = batch.split_off(HEADER_BYTES);
        // The low bits of the attributes hold the codec.
        batch[22] = codec;
        let blocks = records.chunks(64 << 10).map(|block| codec::compress(codec, block.to_vec()).unwrap());
        if codec == 2 {
            batch.extend(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01");
            blocks.for_each(|block| batch.extend([&(block.len() as u32).to_be_bytes()[..], &block].concat()));
        } else {
            batch.extend(blocks.flatten());
        }
        batch.truncate(batch.len() / 10 * 9);
        (Header::parse(&batch).unwrap(), batch)
    }

    #[test]
    fn a_record_is_visited_before_the_rest_of_its_batch_is_decompressed() {
        for codec in 0..=4 {
            let (header, batch) = cut_short(codec);
            let mut first = None;
            for_each(&header, &batch, |time| {
                first = Some(time);
                ControlFlow::Break(())
            })
            .unwrap();
            assert_eq!(first, Some(RecordTime { offset: Offset(7), timestamp: 70 }), "codec {codec}");
            assert!(for_each(&header, &batch, |_| ControlFlow::Continue(())).is_err(), "codec {codec}");
        }
    }
}
