//! Under a download limit, cuts a queue of blocks into requests that wait their turn, a waiting reader's first.
//!
//! The wait comes before a request, since an open one would go on filling its socket's buffer.

use std::ops::Range;

use coldlog_format::segment::BLOCK_BYTES;

use super::{BlockClaim, Cache, Segment, load::ClaimQueue};
use crate::control::Demand;

const REQUESTS_PER_SECOND: u64 = 8;

impl Cache {
    /// Takes consecutive blocks out of a queue that has some. With no limit, that is as many as there are.
    pub(super) async fn next_request(&self, segment: &Segment, queue: &mut ClaimQueue, ticket: u64) -> ClaimQueue {
        let mut positions = 0..0;
        let demand = || {
            let limits = self.control.download_limits(&segment.partition.topic);
            let max_blocks = limits.tightest().map(|rate| (rate / REQUESTS_PER_SECOND / BLOCK_BYTES).max(1) as usize);
            let awaited = max_blocks.and_then(|_| queue.iter().position(|pending| pending.claim.is_awaited()));
            positions = consecutive(queue, awaited.unwrap_or(0), max_blocks.unwrap_or(usize::MAX));
            let bytes = queue
                .range(positions.clone())
                .map(|BlockClaim { block, .. }| segment.meta.stored_length(*block) as u64)
                .sum();
            Demand { limits, bytes, is_urgent: awaited.is_some() }
        };
        self.control.downloads.admit(&segment.partition, ticket, demand).await;
        queue.drain(positions).collect()
    }
}

fn consecutive(queue: &ClaimQueue, from: usize, max_blocks: usize) -> Range<usize> {
    let blocks = || queue.range(from..).map(|BlockClaim { block, .. }| *block);
    let followers = blocks().zip(blocks().skip(1)).take_while(|(block, next)| block + 1 == *next).count();
    from..from + (1 + followers).min(max_blocks)
}
