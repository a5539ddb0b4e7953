//! Makes a cold seek take one round trip, by requesting a segment's `.meta` and its likely blocks together.
//!
//! The blocks are estimated from the offset, as if all records had the same size. They are verified once the `.meta`
//! has arrived. If the estimate is wrong, the reader requests the right blocks as usual.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use coldlog_common::error::Result;
use coldlog_format::{
    kafka::Offset,
    segment::{BLOCK_BYTES, Entry},
};

use super::{
    BlockClaim, Cache,
    key::Key,
    load::{Body, LoadKind, decode},
};
use crate::{index::Partition, rate_limit::RateLimits};

/// The allowance on each side of the estimate, since a read starts at the beginning of a batch and ends inside one.
const MARGIN_BYTES: u64 = 64 << 10;
/// The most bytes of a read that are requested in advance. This is the size of Kafka's default fetch.
const MAX_READ_BYTES: u64 = 1 << 20;

impl Cache {
    /// Starts the downloads that a read of `bytes` from `offset` probably needs, unless the `.meta` is already cached.
    ///
    /// Each block has its own request, because a single connection to a store is slow.
    pub fn prepare_seek(self: &Arc<Self>, partition: &Arc<Partition>, entry: &Entry, offset: Offset, bytes: u64) {
        if entry.key.is_attached() {
            let Some((source, key)) = partition.attached_source(&entry.key) else { return };
            let Some(entry) = source.cached_view().get(&key).copied() else { return };
            return self.prepare_seek(&source, &entry, offset, bytes);
        }
        let meta = Key::meta(entry);
        // Under a rate limit, a wrong estimate would delay the blocks that readers wait for.
        if self.memory.contains_or_is_loading(&meta)
            || self.disk_with(&meta).is_some()
            || self.control.download_limits(&partition.id.topic) != RateLimits::NONE
        {
            return;
        }
        for block in likely_blocks(entry, offset, bytes.min(MAX_READ_BYTES)) {
            let key = Key::block(entry, block);
            if let Some(range) = stored_range(entry, block).filter(|_| self.disk_with(&key).is_none())
                && let Some(claim) = self.memory.claim_if_missing(key)
            {
                let claim = BlockClaim { block, claim };
                tokio::spawn(self.clone().load_with_meta(partition.clone(), *entry, claim, range));
            }
        }
    }

    async fn load_with_meta(
        self: Arc<Self>,
        partition: Arc<Partition>,
        entry: Entry,
        claim: BlockClaim,
        range: Range<u64>,
    ) {
        let segment = self.segment(&partition, &entry);
        let stored = async { Ok(self.download_range(&partition, &entry, range).await.ok()) };
        let (segment, stored) = match tokio::try_join!(biased; segment, stored) {
            Ok(both) => both,
            Err(error) => return claim.claim.complete(Err(error)),
        };
        if let Some(stored) = stored
            && let Ok(decoded) = decode(&segment, claim.block, stored.clone()).await
        {
            return self.cache_block(claim.claim, decoded, stored, LoadKind::OnDemand).await;
        }
        // The ordinary load retries, and describes a failure that lasts.
        self.load_blocks(segment, vec![claim], LoadKind::OnDemand).await;
    }

    async fn download_range(&self, partition: &Arc<Partition>, entry: &Entry, range: Range<u64>) -> Result<Bytes> {
        let store = partition.archive.stores.get(entry.store).await?;
        let _slot = self.acquire_on_demand_slot(&*store).await?;
        let objects = partition.archive.objects.locate(&partition.id, entry).await?;
        let range = objects.log_range(range);
        let download = async {
            let hedger = self.hedgers.of(entry.store);
            let mut body = Body::new(hedger.send(|| store.get(&objects.log_key, Some(range.clone()))).await?.body);
            let stored = body.take((range.end - range.start) as usize).await?;
            self.metrics.downloaded_bytes.inc_by(stored.len() as u64);
            body.finish().await?;
            Ok(stored)
        };
        store.retry_policy().once(download).await
    }
}

fn likely_blocks(entry: &Entry, offset: Offset, bytes: u64) -> Range<u32> {
    let offsets = (entry.key.end - entry.key.start).max(1);
    let before = (offset.max(entry.key.start) - entry.key.start).min(offsets);
    let position = (u128::from(entry.size) * before as u128 / offsets as u128) as u64;
    // The position of a segment's first offset is exact.
    let margin = if before == 0 { 0 } else { MARGIN_BYTES };
    let end = position.saturating_add(bytes + margin).min(entry.size);
    (position.saturating_sub(margin) / BLOCK_BYTES) as u32..end.div_ceil(BLOCK_BYTES) as u32
}

/// Returns the place of a block in the `.log` object, if the index entry alone determines it.
fn stored_range(entry: &Entry, block: u32) -> Option<Range<u64>> {
    let start = u64::from(block) * BLOCK_BYTES;
    if entry.stored_size == entry.size {
        return Some(start..entry.size.min(start + BLOCK_BYTES));
    }
    (entry.blocks() == 1 && entry.stored_size < 2 * BLOCK_BYTES).then_some(0..entry.stored_size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_covers_a_read_and_stays_inside_the_segment() {
        let entry = Entry { size: 10 * BLOCK_BYTES, ..Entry::example(1000..2000, 0, 0) };
        let blocks = |offset| likely_blocks(&entry, Offset(offset), BLOCK_BYTES);
        assert_eq!([blocks(0), blocks(1000), blocks(1450), blocks(1500)], [0..1, 0..1, 4..6, 4..7]);
        assert_eq!([blocks(1999), blocks(i64::MAX)], [9..10, 9..10]);
    }
}
