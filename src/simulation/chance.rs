//! The seeded randomness and the simulated clock of this thread.

use std::{cell::RefCell, ops::Range, time::Duration};

use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::time::Instant;

const BEGINNING_MS: i64 = 1_800_000_000_000;

thread_local! {
    static STATE: RefCell<Option<(StdRng, Instant)>> = const { RefCell::new(None) };
}

pub(super) struct Guard;

pub(super) fn begin(seed: u64) -> Guard {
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

pub(super) fn within(range: Range<i64>) -> i64 {
    range.start + (crate::ambient::random() % range.end.abs_diff(range.start)) as i64
}

pub(super) fn one_in(times: i64) -> bool {
    within(0..times) == 0
}

pub(super) fn one_of<T: Clone>(choices: &[T]) -> T {
    choices[within(0..choices.len() as i64) as usize].clone()
}

pub(super) fn millis(range: Range<i64>) -> Duration {
    Duration::from_millis(within(range) as u64)
}
