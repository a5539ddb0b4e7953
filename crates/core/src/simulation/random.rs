//! Random choices, drawn from the seeded generator of this thread's simulation.

use std::{ops::Range, time::Duration};

use coldlog_format::kafka::Offset;

/// Returns a random number in the range.
pub(super) fn within(range: Range<i64>) -> i64 {
    range.start + (coldlog_common::runtime::random() % range.end.abs_diff(range.start)) as i64
}

/// Returns true with a probability of 1 in `times`.
pub(super) fn one_in(times: i64) -> bool {
    within(0..times) == 0
}

pub(super) fn one_of<T: Clone>(choices: &[T]) -> T {
    choices[within(0..choices.len() as i64) as usize].clone()
}

/// Returns a random duration in this range of milliseconds.
pub(super) fn millis(range: Range<i64>) -> Duration {
    Duration::from_millis(within(range) as u64)
}

pub(super) fn offset_within(range: Range<Offset>) -> Offset {
    Offset(within(range.start.0..range.end.0))
}
