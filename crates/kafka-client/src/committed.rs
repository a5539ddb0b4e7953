//! Removes aborted transactions and transaction markers from a fetch response, as a `read_committed` consumer does.

use std::{cmp::Reverse, collections::HashSet};

use bytes::Bytes;
use coldlog_common::error::Result;
use coldlog_core::read::Batch;
use coldlog_format::kafka::{
    Offset,
    batch::{Header, PREFIX_BYTES},
    records::{self, TransactionMarker},
};
use kafka_protocol::messages::fetch_response::AbortedTransaction;

use crate::epochs::ReadEpochs;

/// Returns the committed batches in `bytes`, and the offset after the last complete batch.
///
/// `fetch_offset` is the offset that was requested. The leader epoch of every batch is added to `epochs`.
pub(crate) fn committed_batches(
    mut bytes: Bytes,
    mut aborted: Vec<AbortedTransaction>,
    fetch_offset: Offset,
    epochs: &mut ReadEpochs,
) -> Result<(Vec<Batch>, Offset)> {
    let mut batches = Vec::new();
    let mut next_offset = fetch_offset;
    let mut aborting_producers = HashSet::new();
    aborted.sort_by_key(|transaction| Reverse(transaction.first_offset));
    // A broker may cut the last batch short.
    while bytes.len() >= PREFIX_BYTES && Header::declared_size(&bytes)? <= bytes.len() as i64 {
        let header = Header::parse(&bytes)?;
        let batch = Batch { header, bytes: bytes.split_to(header.size) };
        header.check(&batch.bytes)?;
        while let Some(transaction) =
            aborted.pop_if(|transaction| Offset(transaction.first_offset) <= header.last_offset)
        {
            aborting_producers.insert(transaction.producer_id.0);
        }
        epochs.record(header.leader_epoch, next_offset.max(header.base_offset)..header.last_offset + 1);
        next_offset = next_offset.max(header.last_offset + 1);
        if header.is_control() {
            if records::marker(&header, &batch.bytes)? == Some(TransactionMarker::Abort) {
                aborting_producers.remove(&header.producer_id);
            }
        } else if !header.is_transactional() || !aborting_producers.contains(&header.producer_id) {
            batches.push(batch);
        }
    }
    Ok((batches, next_offset))
}
