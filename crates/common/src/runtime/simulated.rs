//! A seeded random number generator and a simulated clock, which replace the real ones on one thread.

use std::cell::RefCell;

use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::time::Instant;

const START_TIME_MS: i64 = 1_800_000_000_000;

thread_local! {
    static SIMULATION: RefCell<Option<(StdRng, Instant)>> = const { RefCell::new(None) };
}

/// Restores the real clock and random number generator when it is dropped.
pub struct Guard;

/// Starts a simulation on this thread. The clock follows tokio's, which the caller has paused.
pub fn begin(seed: u64) -> Guard {
    SIMULATION.set(Some((StdRng::seed_from_u64(seed), Instant::now())));
    Guard
}

impl Drop for Guard {
    fn drop(&mut self) {
        SIMULATION.set(None);
    }
}

/// Returns true if a simulation is running on this thread.
pub fn is_simulated() -> bool {
    SIMULATION.with_borrow(Option::is_some)
}

/// Returns the simulated time, if a simulation is running.
pub fn now_ms() -> Option<i64> {
    SIMULATION.with_borrow(|state| state.as_ref().map(|(_, began)| START_TIME_MS + began.elapsed().as_millis() as i64))
}

/// Returns the next seeded random number, if a simulation is running.
pub fn random() -> Option<u64> {
    SIMULATION.with_borrow_mut(|state| state.as_mut().map(|(generator, _)| generator.next_u64()))
}
