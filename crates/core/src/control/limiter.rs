//! Holds transfers in one direction to the rates of their sidecar, topic and partition.
//!
//! Bytes are paid for after they pass. Of those whose three rates are paid up, a waiting reader goes first, then the
//! topic that has gone longest without a turn, then the oldest transfer: shared evenly, all would finish late.

use std::{collections::BTreeMap, time::Duration};

use coldlog_format::kafka::{PartitionId, Topic};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

/// How soon a waiter sees a changed limit, or a reader that has come to wait for it.
const LOOK_AGAIN: Duration = Duration::from_millis(100);
/// A waiter that its owner has stopped polling must not hold up the rest.
const ABSENT_AFTER: Duration = Duration::from_secs(1);
/// Idle time earns only what makes up for a late timer.
const MOST_SAVED_SECONDS: f64 = 0.02;
const USE_FADES_IN_SECONDS: f64 = 30.0;
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// In bytes a second; 0 is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub sidecar: u64,
    pub topic: u64,
    pub partition: u64,
}

#[derive(Clone, Copy)]
pub struct Demand {
    pub limits: Limits,
    pub bytes: u64,
    pub is_urgent: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Sidecar,
    Topic(Topic),
    Partition(PartitionId),
}

#[derive(Default)]
pub struct Limiter {
    state: Mutex<State>,
    left: Notify,
}

#[derive(Default)]
struct State {
    accounts: BTreeMap<Scope, Account>,
    /// By ticket.
    waiting: BTreeMap<u64, Waiter>,
    /// Numbers both tickets and turns.
    counter: u64,
}

struct Account {
    at: Instant,
    owed_bytes: f64,
    bytes_per_second: f64,
    turn: u64,
}

struct Waiter {
    scopes: [(Scope, u64); 3],
    is_urgent: bool,
    seen: Instant,
}

struct Waiting<'a>(&'a Limiter, u64);

impl Limits {
    pub const NONE: Self = Self { sidecar: 0, topic: 0, partition: 0 };

    pub fn tightest(self) -> Option<u64> {
        [self.sidecar, self.topic, self.partition].into_iter().filter(|rate| *rate > 0).min()
    }

    fn scopes(self, id: &PartitionId) -> [(Scope, u64); 3] {
        let topic = Scope::Topic(id.topic.clone());
        let partition = Scope::Partition(id.clone());
        [(Scope::Sidecar, self.sidecar), (topic, self.topic), (partition, self.partition)]
    }
}

impl Limiter {
    /// One transfer's place in the order.
    pub fn ticket(&self) -> u64 {
        let mut state = self.state.lock();
        state.counter += 1;
        state.counter
    }

    /// One call at a time for a ticket. `demand` is asked again while it waits, and its last answer is what passed.
    pub async fn admit(&self, partition: &PartitionId, ticket: u64, mut demand: impl FnMut() -> Demand) {
        let mut waiting = None;
        loop {
            let Demand { limits, bytes, is_urgent } = demand();
            let now = Instant::now();
            if limits == Limits::NONE {
                return;
            }
            let one_left = self.left.notified();
            waiting.get_or_insert_with(|| Waiting(self, ticket));
            let paid_at = {
                let (mut state, scopes) = (self.state.lock(), limits.scopes(partition));
                let paid_at = state.paid_at(&scopes, now);
                state.waiting.insert(ticket, Waiter { scopes, is_urgent, seen: now });
                if paid_at <= now && state.next(now) == Some(ticket) {
                    return state.charge(limits.scopes(partition), bytes, now);
                }
                paid_at
            };
            let wake = if paid_at > now { paid_at.min(now + LOOK_AGAIN) } else { now + LOOK_AGAIN };
            let _either_way = tokio::time::timeout_at(wake, one_left).await;
        }
    }

    /// For bytes that could not wait.
    pub fn charge(&self, partition: &PartitionId, limits: Limits, bytes: u64) {
        if limits != Limits::NONE {
            self.state.lock().charge(limits.scopes(partition), bytes, Instant::now());
        }
    }

    /// Bytes a second that have lately passed under a limit.
    pub fn usage(&self) -> BTreeMap<Scope, f64> {
        let (state, now) = (self.state.lock(), Instant::now());
        state.accounts.iter().map(|(scope, account)| (scope.clone(), account.usage(now))).collect()
    }
}

impl State {
    fn paid_at(&self, scopes: &[(Scope, u64); 3], now: Instant) -> Instant {
        let paid_at = |(scope, rate): &(Scope, u64)| {
            let account = self.accounts.get(scope).filter(|account| *rate > 0 && account.owed_bytes > 0.0)?;
            Some(account.at + Duration::from_secs_f64(account.owed_bytes / *rate as f64))
        };
        scopes.iter().filter_map(paid_at).max().unwrap_or(now)
    }

    fn next(&self, now: Instant) -> Option<u64> {
        let is_ready = |waiter: &Waiter| now - waiter.seen < ABSENT_AFTER && self.paid_at(&waiter.scopes, now) <= now;
        let rank = |(ticket, waiter): (&u64, &Waiter)| {
            let [_, (topic, _), _] = &waiter.scopes;
            (!waiter.is_urgent, self.accounts.get(topic).map_or(0, |account| account.turn), *ticket)
        };
        self.waiting.iter().filter(|(_, waiter)| is_ready(waiter)).map(rank).min().map(|(.., ticket)| ticket)
    }

    fn charge(&mut self, scopes: [(Scope, u64); 3], bytes: u64, now: Instant) {
        self.counter += 1;
        for (scope, rate) in scopes {
            if !self.accounts.contains_key(&scope) {
                self.accounts.retain(|_, account| now - account.at < FORGET_AFTER);
            }
            let new = Account { at: now, owed_bytes: 0.0, bytes_per_second: 0.0, turn: 0 };
            let account = self.accounts.entry(scope).or_insert(new);
            let rate = rate as f64;
            let bytes = bytes as f64;
            let still_owed =
                (account.owed_bytes - rate * (now - account.at).as_secs_f64()).max(-rate * MOST_SAVED_SECONDS);
            *account = Account {
                at: now,
                owed_bytes: if rate > 0.0 { still_owed + bytes } else { 0.0 },
                bytes_per_second: account.usage(now) + bytes / USE_FADES_IN_SECONDS,
                turn: self.counter,
            };
        }
    }
}

impl Account {
    fn usage(&self, now: Instant) -> f64 {
        self.bytes_per_second * (-(now - self.at).as_secs_f64() / USE_FADES_IN_SECONDS).exp()
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.state.lock().waiting.remove(&self.1);
        self.0.left.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use coldlog_format::kafka::Uuid;
    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    const SIDECAR: Limits = Limits { sidecar: 1000, ..Limits::NONE };

    /// Moves parts of 1000 bytes, and gives the second at which the last passed.
    async fn transfer(limiter: &Limiter, name: (&str, i32), parts: usize, ask: impl Fn() -> (Limits, bool)) -> u64 {
        let id = PartitionId { topic: Topic::new(name.0).unwrap(), topic_id: Uuid::ZERO, number: name.1 };
        let ticket = limiter.ticket();
        let start = Instant::now();
        for _ in 0..parts {
            limiter.admit(&id, ticket, || Demand { limits: ask().0, bytes: 1000, is_urgent: ask().1 }).await;
        }
        start.elapsed().as_secs_f64().round() as u64
    }

    async fn finishes(limits: Limits, names: &[(&str, i32)]) -> Vec<u64> {
        let limiter = Limiter::default();
        join_all(names.iter().map(|name| transfer(&limiter, *name, 3, || (limits, false)))).await
    }

    #[tokio::test(start_paused = true)]
    async fn each_scope_holds_its_own_and_the_oldest_goes_first() {
        let names = [("a", 0), ("a", 0), ("a", 1), ("b", 0)];
        assert_eq!(finishes(Limits::NONE, &names).await, [0; 4]);
        assert_eq!(finishes(Limits { partition: 1000, ..Limits::NONE }, &names).await, [2, 5, 2, 2]);
        assert_eq!(finishes(Limits { topic: 1000, ..Limits::NONE }, &names).await, [2, 5, 8, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_topic_does_not_starve_another() {
        assert_eq!(finishes(SIDECAR, &[("a", 0), ("a", 1), ("a", 2), ("b", 0)]).await, [4, 8, 11, 5]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_goes_before_read_ahead_even_if_it_comes_to_wait_later() {
        let limiter = Limiter::default();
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
    async fn a_changed_limit_reaches_those_who_wait() {
        let limiter = Limiter::default();
        let limits = Cell::new(Limits { sidecar: 1, ..Limits::NONE });
        let change = async {
            sleep(Duration::from_secs(5)).await;
            limits.set(SIDECAR);
        };
        assert_eq!(tokio::join!(transfer(&limiter, ("a", 0), 4, || (limits.get(), false)), change).0, 7);
    }

    #[tokio::test(start_paused = true)]
    async fn idle_time_earns_nothing_and_one_who_gives_up_holds_nobody_back() {
        let limiter = Limiter::default();
        let move_parts = |parts| transfer(&limiter, ("a", 0), parts, || (SIDECAR, false));
        move_parts(1).await;
        sleep(Duration::from_secs(60)).await;
        let (gave_up, next) = tokio::join!(biased; timeout(Duration::from_millis(1500), move_parts(9)), move_parts(2));
        assert_eq!((gave_up.ok(), next), (None, 3));
    }

    #[tokio::test(start_paused = true)]
    async fn usage_follows_what_passes() {
        let limiter = Limiter::default();
        transfer(&limiter, ("a", 0), 300, || (SIDECAR, false)).await;
        assert!((990.0..1030.0).contains(&limiter.usage()[&Scope::Sidecar]));
        sleep(Duration::from_secs(300)).await;
        assert!(limiter.usage()[&Scope::Sidecar] < 1.0);
    }
}
