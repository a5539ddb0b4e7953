//! Batches and histories for unit tests.

use super::{
    batch::crc32c,
    epochs::{EpochStart, Epochs},
    records::Marker,
};

pub fn epochs(entries: &[(i32, i64)]) -> Epochs {
    Epochs::new(entries.iter().map(|&(epoch, start)| EpochStart { epoch, start })).unwrap()
}

/// A batch of one record, whose timestamp is ten times its offset.
pub fn plain(offset: i64, value: &[u8]) -> Vec<u8> {
    batch(offset, 0, -1, &[], value)
}

pub fn transactional(offset: i64, producer_id: i64) -> Vec<u8> {
    batch(offset, 0x10, producer_id, &[], b"in a transaction")
}

pub fn marker(offset: i64, producer_id: i64, marker: Marker) -> Vec<u8> {
    batch(offset, 0x30, producer_id, &[0, 0, 0, u8::from(marker == Marker::Commit)], &[0; 6])
}

fn batch(offset: i64, attributes: i16, producer_id: i64, key: &[u8], value: &[u8]) -> Vec<u8> {
    let sized = |bytes: &[u8]| {
        let mut out = Vec::new();
        prost::encoding::encode_varint(bytes.len() as u64 * 2, &mut out);
        [&out, bytes].concat()
    };
    let timestamp = (offset * 10).to_be_bytes();
    let record = sized(&[&[0, 0, 0][..], &sized(key), &sized(value), &[0]].concat());
    let covered = [
        &attributes.to_be_bytes()[..],
        &[0; 4],
        &timestamp,
        &timestamp,
        &producer_id.to_be_bytes(),
        &[0; 6],
        &1i32.to_be_bytes(),
        &record,
    ]
    .concat();
    let length = covered.len() as i32 + 9;
    [&offset.to_be_bytes()[..], &length.to_be_bytes(), &[0; 4], &[2], &crc32c(&covered).to_be_bytes(), &covered]
        .concat()
}
