//! The seeded randomness and the simulated clock of this thread.

use std::{ops::Range, time::Duration};

pub(super) fn within(range: Range<i64>) -> i64 {
    range.start + (coldlog_common::runtime::random() % range.end.abs_diff(range.start)) as i64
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
