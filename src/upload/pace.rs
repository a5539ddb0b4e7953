//! Holds all uploads together to a rate.
//!
//! The oldest upload goes first. If they shared the rate evenly, they could all run out of time together, for ever.

use std::{collections::BTreeSet, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub struct Pace {
    /// In bytes a second; 0 is no limit.
    rate: u64,
    state: Mutex<State>,
    left: Notify,
}

struct State {
    /// When everything let through so far is paid for.
    free_at: Instant,
    tickets: u64,
    waiting: BTreeSet<u64>,
}

/// One upload's place in the order.
pub struct Ticket<'a> {
    pace: &'a Pace,
    number: u64,
}

struct Waiting<'a>(&'a Ticket<'a>);

impl Pace {
    pub fn new(rate: u64) -> Self {
        let state = State { free_at: Instant::now(), tickets: 0, waiting: BTreeSet::new() };
        Self { rate, state: Mutex::new(state), left: Notify::new() }
    }

    pub fn ticket(&self) -> Ticket<'_> {
        let mut state = self.state.lock();
        state.tickets += 1;
        Ticket { pace: self, number: state.tickets }
    }
}

impl Ticket<'_> {
    /// One call at a time. Idle time earns nothing, so there is no burst after it.
    pub async fn admit(&self, bytes: usize) {
        let (Pace { rate, state, left }, arrived) = (self.pace, Instant::now());
        if *rate == 0 {
            return;
        }
        state.lock().waiting.insert(self.number);
        let _waiting = Waiting(self);
        loop {
            let one_left = left.notified();
            let turn = {
                let mut state = state.lock();
                let turn = (state.waiting.first() == Some(&self.number)).then_some(state.free_at.max(arrived));
                if let Some(turn) = turn.filter(|turn| *turn <= Instant::now()) {
                    state.free_at = turn + Duration::from_secs_f64(bytes as f64 / *rate as f64);
                    return;
                }
                turn
            };
            match turn {
                Some(turn) => tokio::time::sleep_until(turn).await,
                None => one_left.await,
            }
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Ticket { pace, number } = self.0;
        pace.state.lock().waiting.remove(number);
        pace.left.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    /// Three parts of 500 bytes each. Gives when each upload sent its last, in ms, unless it ran out of time.
    async fn uploads(rate: u64, seconds_allowed: [u64; 3]) -> Vec<Option<u128>> {
        let pace = Pace::new(rate);
        sleep(Duration::from_secs(60)).await;
        let start = Instant::now();
        let upload = async || {
            let ticket = pace.ticket();
            for _ in 0..3 {
                ticket.admit(500).await;
            }
            start.elapsed().as_millis()
        };
        join_all(seconds_allowed.map(async |seconds| timeout(Duration::from_secs(seconds), upload()).await.ok())).await
    }

    #[tokio::test(start_paused = true)]
    async fn uploads_take_the_rate_oldest_first_and_save_nothing_up() {
        assert_eq!(uploads(1000, [9; 3]).await, [Some(1000), Some(2500), Some(4000)]);
        assert_eq!(uploads(0, [9; 3]).await, [Some(0); 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_that_gives_up_holds_nobody_back() {
        assert_eq!(uploads(500, [9, 1, 9]).await, [Some(2000), None, Some(5000)]);
    }
}
