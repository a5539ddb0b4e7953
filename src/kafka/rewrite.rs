//! Writing batches of magic 2.

use std::ops::Range;

use super::{
    batch::{Header, NO_TIMESTAMP, crc32c},
    records::Marker,
};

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
    let (key, version_and_coordinator_epoch) = ([0, 0, 0, u8::from(marker == Marker::Commit)], [0; 6]);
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
        prost::encoding::encode_varint(bytes.len() as u64 * 2, &mut out);
        [&out, bytes].concat()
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
    let (length, crc) = (covered.len() as i32 + 9, crc32c(&covered).to_be_bytes());
    [&like.base_offset.to_be_bytes()[..], &length.to_be_bytes(), &like.leader_epoch.to_be_bytes(), &[2], &crc, &covered]
        .concat()
}
