//! Writing batches of magic 2.

use std::ops::Range;

use bytes::Bytes;
use coldlog_common::error::{Result, bail};

use super::{
    batch::{HEADER_BYTES, Header, NO_TIMESTAMP, crc32c, field},
    codec::compress,
    records::{self, Marker},
};

/// The same batch without its records below `start`, which lies inside it. An older message becomes a batch of magic 2.
pub fn from_offset(header: &Header, batch: &Bytes, start: i64) -> Result<Vec<u8>> {
    let Ok(last_offset_delta @ 0..) = i32::try_from(header.last_offset - start) else {
        bail!(Invalid, "offset {start} is not inside the batch that ends at offset {}", header.last_offset);
    };
    let mut kept = if header.magic == 2 { batch[..HEADER_BYTES].to_vec() } else { empty_batch(0..1) };
    if header.magic < 2 {
        kept[22] = header.codec() | if header.has_log_append_time() { 0x08 } else { 0 };
    }
    let base_timestamp = i64::from_be_bytes(field(&kept, 27)?);
    let mut encoded = Vec::new();
    let mut count = 0i32;
    let mut max_timestamp = NO_TIMESTAMP;
    records::for_each(header, batch, |record| {
        if record.offset >= start {
            let mut body = vec![0];
            put_varint(&mut body, record.timestamp.wrapping_sub(base_timestamp));
            put_varint(&mut body, record.offset - start);
            put_sized(&mut body, record.key.as_deref());
            put_sized(&mut body, record.value.as_deref());
            put_varint(&mut body, record.headers.clone().count() as i64);
            for (name, value) in record.headers {
                put_sized(&mut body, Some(&name));
                put_sized(&mut body, value.as_deref());
            }
            put_sized(&mut encoded, Some(&body));
            count += 1;
            max_timestamp = max_timestamp.max(record.timestamp);
        }
        Ok(())
    })?;
    // Sequence numbers wrap to 0, and -1 means that the producer has none.
    let sequence = match i32::from_be_bytes(field(&kept, 53)?) {
        ..0 => -1,
        sequence => sequence.wrapping_add((start - header.base_offset) as i32) & i32::MAX,
    };
    kept.extend(compress(header.codec(), encoded)?);
    let length = kept.len() as i32 - 12;
    kept[..8].copy_from_slice(&start.to_be_bytes());
    kept[8..12].copy_from_slice(&length.to_be_bytes());
    kept[23..27].copy_from_slice(&last_offset_delta.to_be_bytes());
    kept[35..43].copy_from_slice(&max_timestamp.to_be_bytes());
    kept[53..57].copy_from_slice(&sequence.to_be_bytes());
    kept[57..61].copy_from_slice(&count.to_be_bytes());
    Ok(with_origin(&kept, header.leader_epoch, header.producer_id))
}

fn put_varint(out: &mut Vec<u8>, value: i64) {
    prost::encoding::encode_varint((value << 1 ^ value >> 63) as u64, out);
}

/// Null has the length -1.
fn put_sized(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put_varint(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend(bytes.unwrap_or_default());
}

/// The same records, as if from another leader and producer. `batch` is whole and checked.
pub fn with_origin(batch: &[u8], leader_epoch: i32, producer_id: i64) -> Vec<u8> {
    let mut batch = batch.to_vec();
    batch[12..16].copy_from_slice(&leader_epoch.to_be_bytes());
    batch[43..51].copy_from_slice(&producer_id.to_be_bytes());
    let crc = crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch
}

/// Ends the transaction that `last` is the latest batch of.
pub fn marker_after(last: &Header, offset: i64, marker: Marker) -> Vec<u8> {
    const TRANSACTIONAL_CONTROL: i16 = 0x30;
    let key = [0, 0, 0, u8::from(marker == Marker::Commit)];
    let version_and_coordinator_epoch = [0; 6];
    let mut header = *last;
    header.base_offset = offset;
    one_record(&header, TRANSACTIONAL_CONTROL, -1, &key, &version_and_coordinator_epoch)
}

/// What compaction leaves of a batch: no records, and offsets that a consumer moves past.
pub fn empty_batch(offsets: Range<i64>) -> Vec<u8> {
    let mut like = Header::default();
    (like.base_offset, like.max_timestamp, like.leader_epoch) = (offsets.start, NO_TIMESTAMP, -1);
    (like.producer_id, like.producer_epoch) = (-1, -1);
    framed(&like, 0, i32::try_from(offsets.end - offsets.start - 1).unwrap_or(i32::MAX), -1, None)
}

/// With the offset, time, leader and producer of `like`.
pub(super) fn one_record(like: &Header, attributes: i16, sequence: i32, key: &[u8], value: &[u8]) -> Vec<u8> {
    let sized = |bytes: &[u8]| {
        let mut out = Vec::new();
        put_sized(&mut out, Some(bytes));
        out
    };
    let record = sized(&[&[0, 0, 0][..], &sized(key), &sized(value), &[0]].concat());
    framed(like, attributes, 0, sequence, Some(&record))
}

fn framed(like: &Header, attributes: i16, last_offset_delta: i32, sequence: i32, record: Option<&[u8]>) -> Vec<u8> {
    let timestamp = like.max_timestamp;
    let covered = [
        &attributes.to_be_bytes()[..],
        &last_offset_delta.to_be_bytes(),
        &timestamp.to_be_bytes(),
        &timestamp.to_be_bytes(),
        &like.producer_id.to_be_bytes(),
        &like.producer_epoch.to_be_bytes(),
        &sequence.to_be_bytes(),
        &i32::from(record.is_some()).to_be_bytes(),
        record.unwrap_or_default(),
    ]
    .concat();
    let length = covered.len() as i32 + 9;
    let crc = crc32c(&covered).to_be_bytes();
    [&like.base_offset.to_be_bytes()[..], &length.to_be_bytes(), &like.leader_epoch.to_be_bytes(), &[2], &crc, &covered]
        .concat()
}
