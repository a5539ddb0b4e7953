//! Builds record batches and epoch histories for unit tests.

use super::{
    LeaderEpoch, Offset,
    batch::Header,
    epochs::{EpochStart, Epochs},
    records::TransactionMarker,
    rewrite::one_record,
};

/// Returns a history from pairs of an epoch and its start offset.
pub fn epochs(entries: &[(i32, i64)]) -> Epochs {
    Epochs::new(entries.iter().map(|&(epoch, start)| EpochStart { epoch: LeaderEpoch(epoch), start: Offset(start) }))
        .unwrap()
}

/// Returns a batch of one record, whose timestamp is ten times its offset.
pub fn plain(offset: i64, value: &[u8]) -> Vec<u8> {
    batch(offset, 0, -1, &[], value)
}

/// Returns a transactional batch of one record.
pub fn transactional(offset: i64, producer_id: i64) -> Vec<u8> {
    batch(offset, 0x10, producer_id, &[], b"in a transaction")
}

/// Returns a transaction marker.
pub fn marker(offset: i64, producer_id: i64, marker: TransactionMarker) -> Vec<u8> {
    batch(offset, 0x30, producer_id, &[0, 0, 0, u8::from(marker == TransactionMarker::Commit)], &[0; 6])
}

fn batch(offset: i64, attributes: i16, producer_id: i64, key: &[u8], value: &[u8]) -> Vec<u8> {
    let mut template = Header::default();
    template.base_offset = Offset(offset);
    template.max_timestamp = offset * 10;
    template.producer_id = producer_id;
    one_record(&template, attributes, 0, key, value)
}
