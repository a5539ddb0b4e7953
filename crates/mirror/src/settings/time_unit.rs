//! The unit of a number that stands for a time.

use coldlog_common::error::Result;

use super::choice::choose;

/// A unit of time. The discriminant is the power of ten that converts the unit to microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeUnit {
    /// `s`.
    Seconds = 6,
    /// `ms`.
    Milliseconds = 3,
    /// `us`.
    Microseconds = 0,
    /// `ns`.
    Nanoseconds = -3,
}

impl TimeUnit {
    /// Parses `s`, `ms`, `us` or `ns`.
    pub fn parse(text: &str) -> Result<Self> {
        choose(
            text,
            &[("s", Self::Seconds), ("ms", Self::Milliseconds), ("us", Self::Microseconds), ("ns", Self::Nanoseconds)],
        )
    }
}
