//! Applies download rate limits by splitting a load into smaller requests. Blocks that a reader waits for go first.
//!
//! The wait for the rate limit comes before each request and not while its response is read, because an open request
//! would keep filling its socket's buffer.

use std::ops::Range;

use coldlog_format::segment::BLOCK_BYTES;

use super::{BlockClaim, Cache, CachedSegment, load::ClaimQueue};
use crate::rate_limit::TransferRequest;

/// The number of requests into which one second's worth of the rate limit is split. A request is at least one block.
const REQUESTS_PER_SECOND: u64 = 8;

impl Cache {
    /// Waits for the rate limit, and then removes the blocks of the next request from a queue that is not empty.
    ///
    /// The blocks are consecutive. Without a rate limit, the request takes as many as it can.
    pub(super) async fn next_request(
        &self,
        segment: &CachedSegment,
        queue: &mut ClaimQueue,
        ticket: u64,
    ) -> ClaimQueue {
        let mut positions = 0..0;
        let demand = || {
            let limits = self.control.download_limits(&segment.partition.topic);
            let max_blocks = limits.lowest().map(|rate| (rate / REQUESTS_PER_SECOND / BLOCK_BYTES).max(1) as usize);
            let awaited = max_blocks.and_then(|_| queue.iter().position(|pending| pending.claim.is_awaited()));
            positions = consecutive(queue, awaited.unwrap_or(0), max_blocks.unwrap_or(usize::MAX));
            let bytes = queue
                .range(positions.clone())
                .map(|BlockClaim { block, .. }| segment.meta.stored_length(*block) as u64)
                .sum();
            TransferRequest { limits, bytes, is_urgent: awaited.is_some() }
        };
        self.control.download_limiter.acquire(&segment.partition, ticket, demand).await;
        queue.drain(positions).collect()
    }
}

/// Returns the positions of up to `max_blocks` consecutive blocks, starting at the position `from`.
fn consecutive(queue: &ClaimQueue, from: usize, max_blocks: usize) -> Range<usize> {
    let blocks = || queue.range(from..).map(|BlockClaim { block, .. }| *block);
    let followers = blocks().zip(blocks().skip(1)).take_while(|(block, next)| block + 1 == *next).count();
    from..from + (1 + followers).min(max_blocks)
}
