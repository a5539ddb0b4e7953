//! Holds a topic to its policy's limits. Amounts are bytes, and then records.

use std::time::Duration;

use coldlog_core::{
    control::{Demand, Limits},
    policy::Mirroring,
};
use coldlog_format::kafka::PartitionId;

use super::{Mirror, wait};

/// A fetch can unpack to far more than its size.
const MOST_AT_ONCE: [u64; 2] = [4 << 20, 2000];
/// Under a limit, records pass in this many portions a second.
const PORTIONS: u64 = 10;
const LOOK_AGAIN: Duration = Duration::from_millis(200);

fn rates(policy: &Mirroring) -> [u64; 2] {
    [policy.byte_rate, policy.record_rate]
}

/// How much to take before asking again.
pub fn portion(policy: &Mirroring) -> [u64; 2] {
    [0, 1].map(|at| match rates(policy)[at] {
        0 => MOST_AT_ONCE[at],
        rate => (rate / PORTIONS).clamp(1, MOST_AT_ONCE[at]),
    })
}

impl Mirror {
    /// False if the round was over before their turn came.
    pub(super) fn admit(
        &self,
        id: &PartitionId,
        policy: &Mirroring,
        amounts: [u64; 2],
        is_over: &dyn Fn() -> bool,
    ) -> bool {
        let demands = self.limiters.iter().zip(rates(policy).into_iter().zip(amounts));
        for (limiter, (rate, amount)) in demands.filter(|(_, (rate, amount))| *rate > 0 && *amount > 0) {
            let demand = Demand { limits: Limits { topic: rate, ..Limits::NONE }, bytes: amount, is_urgent: false };
            let ticket = limiter.ticket();
            while wait(async { tokio::time::timeout(LOOK_AGAIN, limiter.admit(id, ticket, || demand)).await }).is_err()
            {
                if is_over() {
                    return false;
                }
            }
        }
        true
    }
}
