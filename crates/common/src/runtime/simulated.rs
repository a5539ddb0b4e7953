//! A seeded random number generator and a simulated clock, which replace the real ones on one thread.

use std::cell::RefCell;

use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::time::Instant;

const BEGINNING_MS: i64 = 1_800_000_000_000;

thread_local! {
    static STATE: RefCell<Option<(StdRng, Instant)>> = const { RefCell::new(None) };
}

pub struct Guard;

pub fn begin(seed: u64) -> Guard {
    STATE.set(Some((StdRng::seed_from_u64(seed), Instant::now())));
    Guard
}

impl Drop for Guard {
    fn drop(&mut self) {
        STATE.set(None);
    }
}

pub fn is_simulated() -> bool {
    STATE.with_borrow(Option::is_some)
}

pub fn now_ms() -> Option<i64> {
    STATE.with_borrow(|state| state.as_ref().map(|(_, began)| BEGINNING_MS + began.elapsed().as_millis() as i64))
}

pub fn random() -> Option<u64> {
    STATE.with_borrow_mut(|state| state.as_mut().map(|(generator, _)| generator.next_u64()))
}
