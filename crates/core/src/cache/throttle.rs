//! Under a download limit, cuts a run of blocks into requests that wait their turn, a waiting reader's first.
//!
//! The wait comes before a request, since an open one would go on filling its socket's buffer.

use std::ops::Range;

use coldlog_format::segment::BLOCK_BYTES;

use super::{Cache, Segment, load::Run};
use crate::control::Demand;

const REQUESTS_A_SECOND: u64 = 8;

impl Cache {
    /// Takes consecutive blocks out of a run that has some. With no limit, that is as many as there are.
    pub(super) async fn next_request(&self, segment: &Segment, run: &mut Run, ticket: u64) -> Run {
        let mut places = 0..0;
        let demand = || {
            let limits = self.control.download_limits(&segment.partition.topic);
            let most = limits.tightest().map(|rate| (rate / REQUESTS_A_SECOND / BLOCK_BYTES).max(1) as usize);
            let awaited = most.and_then(|_| run.iter().position(|(_, claim)| claim.is_awaited()));
            places = consecutive(run, awaited.unwrap_or(0), most.unwrap_or(usize::MAX));
            let bytes = run.range(places.clone()).map(|(block, _)| segment.meta.stored_length(*block) as u64).sum();
            Demand { limits, bytes, is_urgent: awaited.is_some() }
        };
        self.control.downloads.admit(&segment.partition, ticket, demand).await;
        run.drain(places).collect()
    }
}

fn consecutive(run: &Run, from: usize, most: usize) -> Range<usize> {
    let blocks = || run.range(from..).map(|(block, _)| *block);
    let followers = blocks().zip(blocks().skip(1)).take_while(|(block, next)| block + 1 == *next).count();
    from..from + (1 + followers).min(most)
}
