//! Writes record batches of magic 2, as they appear in a Kafka `.log` file.

use std::ops::Range;

use bytes::Bytes;
use coldlog_common::error::{Result, bail};

use super::{
    LeaderEpoch, Offset,
    batch::{HEADER_BYTES, Header, NO_TIMESTAMP, crc32c, field},
    codec::compress,
    records::{self, TransactionMarker},
};

/// Returns a copy of a batch without the records below `start`, which must be inside the batch. A message of an older
/// format becomes a batch of magic 2.
pub fn from_offset(header: &Header, batch: &Bytes, start: Offset) -> Result<Vec<u8>> {
    let Ok(last_offset_delta @ 0..) = i32::try_from(header.last_offset - start) else {
        bail!(Invalid, "offset {start} is not inside the batch that ends at offset {}", header.last_offset);
    };
    let mut kept =
        if header.magic == 2 { batch[..HEADER_BYTES].to_vec() } else { empty_batch(Offset::ZERO..Offset(1)) };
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
            put_nullable(&mut body, record.key.as_deref());
            put_nullable(&mut body, record.value.as_deref());
            put_varint(&mut body, record.headers.clone().count() as i64);
            for (name, value) in record.headers {
                put_nullable(&mut body, Some(&name));
                put_nullable(&mut body, value.as_deref());
            }
            put_nullable(&mut encoded, Some(&body));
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
    kept[..8].copy_from_slice(&start.0.to_be_bytes());
    kept[8..12].copy_from_slice(&length.to_be_bytes());
    kept[23..27].copy_from_slice(&last_offset_delta.to_be_bytes());
    kept[35..43].copy_from_slice(&max_timestamp.to_be_bytes());
    kept[53..57].copy_from_slice(&sequence.to_be_bytes());
    kept[57..61].copy_from_slice(&count.to_be_bytes());
    Ok(with_epoch_and_producer(&kept, header.leader_epoch, header.producer_id))
}

fn put_varint(out: &mut Vec<u8>, value: i64) {
    prost::encoding::encode_varint((value << 1 ^ value >> 63) as u64, out);
}

/// Writes a length and the bytes. Null has the length -1.
fn put_nullable(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put_varint(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend(bytes.unwrap_or_default());
}

/// Returns a copy of a batch with another leader epoch and producer id. `batch` must be complete and verified.
pub fn with_epoch_and_producer(batch: &[u8], leader_epoch: LeaderEpoch, producer_id: i64) -> Vec<u8> {
    let mut batch = batch.to_vec();
    batch[12..16].copy_from_slice(&leader_epoch.0.to_be_bytes());
    batch[43..51].copy_from_slice(&producer_id.to_be_bytes());
    let crc = crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch
}

/// Returns the id that a producer's batches get in a new cluster. That cluster assigns ids from 0 again, and would
/// otherwise treat its producers' batches as duplicates of the restored ones.
pub fn restored_producer(producer_id: i64) -> i64 {
    if producer_id < 0 { -1 } else { producer_id | 1 << 62 }
}

/// Returns a batch as a new cluster must store it: under leader epoch 0, and under the restored producer id.
pub fn for_new_cluster(header: Header, batch: Bytes) -> Result<(Header, Bytes)> {
    if header.magic < 2 {
        return Ok((header, batch));
    }
    let batch = with_epoch_and_producer(&batch, LeaderEpoch::ZERO, restored_producer(header.producer_id));
    Ok((Header::parse(&batch)?, batch.into()))
}

/// Returns a marker at `offset` that ends a transaction. `last` is the header of the transaction's last batch.
pub fn marker_after(last: &Header, offset: Offset, marker: TransactionMarker) -> Vec<u8> {
    const TRANSACTIONAL_CONTROL: i16 = 0x30;
    let key = [0, 0, 0, u8::from(marker == TransactionMarker::Commit)];
    let version_and_coordinator_epoch = [0; 6];
    let mut header = *last;
    header.base_offset = offset;
    one_record(&header, TRANSACTIONAL_CONTROL, -1, &key, &version_and_coordinator_epoch)
}

/// Returns a batch that has offsets and no records, like those that compaction leaves. A consumer advances past it.
pub fn empty_batch(offsets: Range<Offset>) -> Vec<u8> {
    let mut template = Header::default();
    template.base_offset = offsets.start;
    template.max_timestamp = NO_TIMESTAMP;
    template.leader_epoch = LeaderEpoch::NONE;
    template.producer_id = -1;
    template.producer_epoch = -1;
    encode_batch(&template, 0, i32::try_from(offsets.end - offsets.start - 1).unwrap_or(i32::MAX), -1, None)
}

/// Returns a batch of one record, with the offset, timestamp, leader epoch and producer of `template`.
pub(super) fn one_record(template: &Header, attributes: i16, sequence: i32, key: &[u8], value: &[u8]) -> Vec<u8> {
    let sized = |bytes: &[u8]| {
        let mut out = Vec::new();
        put_nullable(&mut out, Some(bytes));
        out
    };
    let record = sized(&[&[0, 0, 0][..], &sized(key), &sized(value), &[0]].concat());
    encode_batch(template, attributes, 0, sequence, Some(&record))
}

fn encode_batch(
    template: &Header,
    attributes: i16,
    last_offset_delta: i32,
    sequence: i32,
    record: Option<&[u8]>,
) -> Vec<u8> {
    let timestamp = template.max_timestamp;
    let covered = [
        &attributes.to_be_bytes()[..],
        &last_offset_delta.to_be_bytes(),
        &timestamp.to_be_bytes(),
        &timestamp.to_be_bytes(),
        &template.producer_id.to_be_bytes(),
        &template.producer_epoch.to_be_bytes(),
        &sequence.to_be_bytes(),
        &i32::from(record.is_some()).to_be_bytes(),
        record.unwrap_or_default(),
    ]
    .concat();
    let length = covered.len() as i32 + 9;
    let crc = crc32c(&covered).to_be_bytes();
    [
        &template.base_offset.0.to_be_bytes()[..],
        &length.to_be_bytes(),
        &template.leader_epoch.0.to_be_bytes(),
        &[2],
        &crc,
        &covered,
    ]
    .concat()
}
