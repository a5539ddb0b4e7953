//! Limits transfers in one direction to the rates of their sidecar, topic and partition.
//!
//! Each of the three scopes has a token bucket that may go into debt. A transfer may proceed once none of its buckets
//! is in debt, and is then charged in full. If several transfers may proceed, urgent ones go first, then those of the
//! topic that was served least recently, and then the oldest. Transfers take turns because splitting the bandwidth
//! evenly would make all of them finish late.

use std::{collections::BTreeMap, time::Duration};

use coldlog_format::kafka::{PartitionId, Topic};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

/// How often a waiting transfer checks whether its limits or its urgency have changed.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A waiting transfer whose future has not been polled for this long is skipped, so that it does not block the others.
const WAITER_STALE_AFTER: Duration = Duration::from_secs(1);
/// The credit that an idle bucket can build up, in seconds at its rate. It is only enough to make up for timers that
/// fire late.
const MAX_BURST_SECONDS: f64 = 0.02;
/// The time constant of the moving average that measures usage.
const USAGE_DECAY_SECONDS: f64 = 30.0;
/// A bucket that has not been charged for this long is removed when another bucket is created.
const BUCKET_IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// The rate limits that apply to one transfer, in bytes per second. Zero means no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateLimits {
    /// The limit on all transfers of this process.
    pub sidecar: u64,
    /// The limit on the transfers of the topic.
    pub topic: u64,
    /// The limit on the transfers of the partition.
    pub partition: u64,
}

/// A request for permission to transfer some bytes.
#[derive(Clone, Copy)]
pub struct TransferRequest {
    /// The limits that apply now.
    pub limits: RateLimits,
    /// The number of bytes to charge.
    pub bytes: u64,
    /// True if a read is waiting for these bytes now. Such a transfer goes before read-ahead.
    pub is_urgent: bool,
}

/// The set of transfers that share one rate limit.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum LimitScope {
    /// All transfers of this process.
    Sidecar,
    /// The transfers of one topic.
    Topic(Topic),
    /// The transfers of one partition.
    Partition(PartitionId),
}

/// The token buckets and the queue of waiting transfers, for one direction.
#[derive(Default)]
pub struct RateLimiter {
    state: Mutex<LimiterState>,
    waiter_removed: Notify,
}

#[derive(Default)]
struct LimiterState {
    buckets: BTreeMap<LimitScope, TokenBucket>,
    waiters_by_ticket: BTreeMap<u64, Waiter>,
    /// The source of both ticket numbers and charge numbers.
    sequence: u64,
}

struct TokenBucket {
    charged_at: Instant,
    /// The debt at `charged_at`. A negative value is credit.
    owed_bytes: f64,
    /// The moving average of the usage at `charged_at`.
    bytes_per_second: f64,
    /// The sequence number of the latest charge.
    last_charge: u64,
}

struct ScopedLimit {
    scope: LimitScope,
    bytes_per_second: u64,
}

struct Waiter {
    limits: [ScopedLimit; 3],
    is_urgent: bool,
    polled_at: Instant,
}

/// Removes a waiter from the queue when it proceeds or is cancelled.
struct WaiterGuard<'a> {
    limiter: &'a RateLimiter,
    ticket: u64,
}

impl RateLimits {
    /// No limit in any scope.
    pub const NONE: Self = Self { sidecar: 0, topic: 0, partition: 0 };

    /// Returns the lowest of the limits that are set.
    pub fn lowest(self) -> Option<u64> {
        [self.sidecar, self.topic, self.partition].into_iter().filter(|rate| *rate > 0).min()
    }

    /// Returns the limits of the sidecar, the topic and the partition, in that order.
    fn scoped_to(self, id: &PartitionId) -> [ScopedLimit; 3] {
        [
            ScopedLimit { scope: LimitScope::Sidecar, bytes_per_second: self.sidecar },
            ScopedLimit { scope: LimitScope::Topic(id.topic.clone()), bytes_per_second: self.topic },
            ScopedLimit { scope: LimitScope::Partition(id.clone()), bytes_per_second: self.partition },
        ]
    }
}

impl RateLimiter {
    /// Returns a ticket for a new transfer. Within a topic, transfers with earlier tickets go first.
    pub fn ticket(&self) -> u64 {
        let mut state = self.state.lock();
        state.sequence += 1;
        state.sequence
    }

    /// Waits until a transfer may proceed, and charges it.
    ///
    /// `request` is called repeatedly during the wait, so that changes to the limits or the urgency take effect. The
    /// bytes of its last result are charged. Only one call may use a ticket at a time.
    pub async fn acquire(&self, partition: &PartitionId, ticket: u64, mut request: impl FnMut() -> TransferRequest) {
        let mut guard = None;
        loop {
            let TransferRequest { limits, bytes, is_urgent } = request();
            let now = Instant::now();
            if limits == RateLimits::NONE {
                return;
            }
            let waiter_removed = self.waiter_removed.notified();
            guard.get_or_insert_with(|| WaiterGuard { limiter: self, ticket });
            let ready_at = {
                let mut state = self.state.lock();
                let waiter = Waiter { limits: limits.scoped_to(partition), is_urgent, polled_at: now };
                let ready_at = state.debt_cleared_at(&waiter.limits, now);
                state.waiters_by_ticket.insert(ticket, waiter);
                if ready_at <= now && state.next_ticket(now) == Some(ticket) {
                    return state.charge(limits.scoped_to(partition), bytes, now);
                }
                ready_at
            };
            let wake_at = if ready_at > now { ready_at.min(now + POLL_INTERVAL) } else { now + POLL_INTERVAL };
            _ = tokio::time::timeout_at(wake_at, waiter_removed).await;
        }
    }

    /// Charges bytes that were transferred without waiting.
    pub fn charge(&self, partition: &PartitionId, limits: RateLimits, bytes: u64) {
        if limits != RateLimits::NONE {
            self.state.lock().charge(limits.scoped_to(partition), bytes, Instant::now());
        }
    }

    /// Returns each scope's recent throughput in bytes per second. Only rate-limited transfers count.
    pub fn usage(&self) -> BTreeMap<LimitScope, f64> {
        let state = self.state.lock();
        let now = Instant::now();
        state.buckets.iter().map(|(scope, bucket)| (scope.clone(), bucket.usage(now))).collect()
    }
}

impl LimiterState {
    /// Returns the time from which none of these scopes is in debt.
    fn debt_cleared_at(&self, limits: &[ScopedLimit; 3], now: Instant) -> Instant {
        let cleared_at = |ScopedLimit { scope, bytes_per_second }: &ScopedLimit| {
            let bucket = self.buckets.get(scope).filter(|bucket| *bytes_per_second > 0 && bucket.owed_bytes > 0.0)?;
            Some(bucket.charged_at + Duration::from_secs_f64(bucket.owed_bytes / *bytes_per_second as f64))
        };
        limits.iter().filter_map(cleared_at).max().unwrap_or(now)
    }

    /// Returns the ticket with the highest priority among the waiters that may proceed.
    fn next_ticket(&self, now: Instant) -> Option<u64> {
        let is_ready = |waiter: &Waiter| {
            now - waiter.polled_at < WAITER_STALE_AFTER && self.debt_cleared_at(&waiter.limits, now) <= now
        };
        let rank = |(ticket, waiter): (&u64, &Waiter)| {
            let [_, topic, _] = &waiter.limits;
            (!waiter.is_urgent, self.buckets.get(&topic.scope).map_or(0, |bucket| bucket.last_charge), *ticket)
        };
        self.waiters_by_ticket.iter().filter(|(_, waiter)| is_ready(waiter)).map(rank).min().map(|(.., ticket)| ticket)
    }

    fn charge(&mut self, limits: [ScopedLimit; 3], bytes: u64, now: Instant) {
        self.sequence += 1;
        for ScopedLimit { scope, bytes_per_second } in limits {
            if !self.buckets.contains_key(&scope) {
                self.buckets.retain(|_, bucket| now - bucket.charged_at < BUCKET_IDLE_TIMEOUT);
            }
            let unused = TokenBucket { charged_at: now, owed_bytes: 0.0, bytes_per_second: 0.0, last_charge: 0 };
            let bucket = self.buckets.entry(scope).or_insert(unused);
            let rate = bytes_per_second as f64;
            let bytes = bytes as f64;
            let refilled = rate * (now - bucket.charged_at).as_secs_f64();
            let still_owed = (bucket.owed_bytes - refilled).max(-rate * MAX_BURST_SECONDS);
            *bucket = TokenBucket {
                charged_at: now,
                owed_bytes: if rate > 0.0 { still_owed + bytes } else { 0.0 },
                bytes_per_second: bucket.usage(now) + bytes / USAGE_DECAY_SECONDS,
                last_charge: self.sequence,
            };
        }
    }
}

impl TokenBucket {
    fn usage(&self, now: Instant) -> f64 {
        self.bytes_per_second * (-(now - self.charged_at).as_secs_f64() / USAGE_DECAY_SECONDS).exp()
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.limiter.state.lock().waiters_by_ticket.remove(&self.ticket);
        self.limiter.waiter_removed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use coldlog_format::kafka::Uuid;
    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    const SIDECAR: RateLimits = RateLimits { sidecar: 1000, ..RateLimits::NONE };

    /// Transfers parts of 1000 bytes, and returns the seconds that passed until the last part was admitted.
    async fn transfer(
        limiter: &RateLimiter,
        name: (&str, i32),
        parts: usize,
        limits_and_urgency: impl Fn() -> (RateLimits, bool),
    ) -> u64 {
        let id = PartitionId { topic: Topic::new(name.0).unwrap(), topic_id: Uuid::ZERO, number: name.1 };
        let ticket = limiter.ticket();
        let start = Instant::now();
        for _ in 0..parts {
            limiter
                .acquire(&id, ticket, || TransferRequest {
                    limits: limits_and_urgency().0,
                    bytes: 1000,
                    is_urgent: limits_and_urgency().1,
                })
                .await;
        }
        start.elapsed().as_secs_f64().round() as u64
    }

    async fn finish_times(limits: RateLimits, names: &[(&str, i32)]) -> Vec<u64> {
        let limiter = RateLimiter::default();
        join_all(names.iter().map(|name| transfer(&limiter, *name, 3, || (limits, false)))).await
    }

    #[tokio::test(start_paused = true)]
    async fn each_scope_has_its_own_limit_and_the_oldest_transfer_goes_first() {
        let names = [("a", 0), ("a", 0), ("a", 1), ("b", 0)];
        assert_eq!(finish_times(RateLimits::NONE, &names).await, [0; 4]);
        assert_eq!(finish_times(RateLimits { partition: 1000, ..RateLimits::NONE }, &names).await, [2, 5, 2, 2]);
        assert_eq!(finish_times(RateLimits { topic: 1000, ..RateLimits::NONE }, &names).await, [2, 5, 8, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_topic_does_not_starve_another() {
        assert_eq!(finish_times(SIDECAR, &[("a", 0), ("a", 1), ("a", 2), ("b", 0)]).await, [4, 8, 11, 5]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_transfer_that_becomes_urgent_overtakes_read_ahead() {
        let limiter = RateLimiter::default();
        let is_awaited = Cell::new(false);
        let (ahead, awaited, ()) = tokio::join!(
            biased;
            transfer(&limiter, ("a", 0), 9, || (SIDECAR, false)),
            transfer(&limiter, ("a", 1), 1, || (SIDECAR, is_awaited.get())),
            async {
                sleep(Duration::from_millis(2500)).await;
                is_awaited.set(true);
            }
        );
        assert_eq!((ahead, awaited), (9, 3));
    }

    #[tokio::test(start_paused = true)]
    async fn a_changed_limit_applies_to_waiting_transfers() {
        let limiter = RateLimiter::default();
        let limits = Cell::new(RateLimits { sidecar: 1, ..RateLimits::NONE });
        let change = async {
            sleep(Duration::from_secs(5)).await;
            limits.set(SIDECAR);
        };
        assert_eq!(tokio::join!(transfer(&limiter, ("a", 0), 4, || (limits.get(), false)), change).0, 7);
    }

    #[tokio::test(start_paused = true)]
    async fn idle_time_earns_no_burst_and_a_cancelled_waiter_blocks_no_other() {
        let limiter = RateLimiter::default();
        let move_parts = |parts| transfer(&limiter, ("a", 0), parts, || (SIDECAR, false));
        move_parts(1).await;
        sleep(Duration::from_secs(60)).await;
        let (cancelled, next) =
            tokio::join!(biased; timeout(Duration::from_millis(1500), move_parts(9)), move_parts(2));
        assert_eq!((cancelled.ok(), next), (None, 3));
    }

    #[tokio::test(start_paused = true)]
    async fn usage_tracks_recent_throughput() {
        let limiter = RateLimiter::default();
        transfer(&limiter, ("a", 0), 300, || (SIDECAR, false)).await;
        assert!((990.0..1030.0).contains(&limiter.usage()[&LimitScope::Sidecar]));
        sleep(Duration::from_secs(300)).await;
        assert!(limiter.usage()[&LimitScope::Sidecar] < 1.0);
    }
}
