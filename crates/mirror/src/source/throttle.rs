//! Enforces each topic's rate limits, in bytes and in records.

use std::time::Duration;

use coldlog_core::{
    policy::MirrorLimits,
    rate_limit::{RateLimiter, RateLimits, TransferRequest},
};
use coldlog_format::kafka::PartitionId;

use crate::blocking_pool::block_on;

/// The largest chunk. It is limited because a fetch can decompress to far more than its size.
const MAX_CHUNK: Amount = Amount { bytes: 4 << 20, records: 2000 };
/// Under a rate limit, records pass in this many chunks a second.
const CHUNKS_PER_SECOND: u64 = 10;
/// How often a waiting caller checks whether it should give up.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A number of records and their total size.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub bytes: u64,
    pub records: u64,
}

/// The rate limiters that all tables of a mirror share.
#[derive(Default)]
pub struct Throttle {
    bytes: RateLimiter,
    records: RateLimiter,
}

impl Amount {
    /// Counts one record of this size.
    pub fn add_record(&mut self, bytes: u64) {
        self.bytes += bytes;
        self.records += 1;
    }

    /// Returns true if either the bytes or the records have reached the limit.
    pub fn reaches(self, limit: Self) -> bool {
        self.bytes >= limit.bytes || self.records >= limit.records
    }
}

/// Returns how much to read between two calls of `Throttle::admit`.
pub fn chunk_limit(policy: &MirrorLimits) -> Amount {
    let limit = |rate: u64, max: u64| if rate == 0 { max } else { (rate / CHUNKS_PER_SECOND).clamp(1, max) };
    Amount { bytes: limit(policy.byte_rate, MAX_CHUNK.bytes), records: limit(policy.record_rate, MAX_CHUNK.records) }
}

impl Throttle {
    /// Blocks until the rate limits allow `amount`. Returns false if `is_over` became true first.
    pub fn admit(&self, id: &PartitionId, policy: &MirrorLimits, amount: Amount, is_over: &dyn Fn() -> bool) -> bool {
        let admit = |limiter: &RateLimiter, rate: u64, amount: u64| {
            if rate == 0 || amount == 0 {
                return true;
            }
            let demand = TransferRequest {
                limits: RateLimits { topic: rate, ..RateLimits::NONE },
                bytes: amount,
                is_urgent: false,
            };
            let ticket = limiter.ticket();
            while block_on(async { tokio::time::timeout(POLL_INTERVAL, limiter.acquire(id, ticket, || demand)).await })
                .is_err()
            {
                if is_over() {
                    return false;
                }
            }
            true
        };
        admit(&self.bytes, policy.byte_rate, amount.bytes) && admit(&self.records, policy.record_rate, amount.records)
    }
}
