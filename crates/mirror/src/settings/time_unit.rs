//! The unit of a number that stands for a time.

use coldlog_common::error::Result;

use super::choice::choose;

/// As the digits after the point that a microsecond has in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeUnit {
    Seconds = 6,
    Milliseconds = 3,
    Microseconds = 0,
    Nanoseconds = -3,
}

impl TimeUnit {
    pub fn parse(text: &str) -> Result<Self> {
        choose(
            text,
            &[("s", Self::Seconds), ("ms", Self::Milliseconds), ("us", Self::Microseconds), ("ns", Self::Nanoseconds)],
        )
    }
}
