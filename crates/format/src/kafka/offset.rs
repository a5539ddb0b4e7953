//! The position of a record in a partition.

use std::{
    fmt,
    num::ParseIntError,
    ops::{Add, Sub},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

/// The offset of a record in a partition. Adding a count gives another offset, and two offsets differ by a count.
///
/// `Display` and `Debug` both print the bare number, because object names, digests and messages contain it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Offset(pub i64);

impl Offset {
    /// The first offset of a new partition.
    pub const ZERO: Self = Self(0);
    /// A value below every real offset.
    pub const MIN: Self = Self(i64::MIN);
    /// A value above every real offset.
    pub const MAX: Self = Self(i64::MAX);

    /// Returns the number of offsets between this offset and `other`, whichever is larger.
    pub fn abs_diff(self, other: Self) -> u64 {
        self.0.abs_diff(other.0)
    }

    /// Adds a count, or returns `None` on overflow.
    pub fn checked_add(self, count: i64) -> Option<Self> {
        self.0.checked_add(count).map(Self)
    }

    /// Adds a count, and stops at `MIN` or `MAX` on overflow.
    pub fn saturating_add(self, count: i64) -> Self {
        Self(self.0.saturating_add(count))
    }

    /// Returns `self - earlier`, and stops at the limits of `i64` on overflow.
    pub fn saturating_distance_from(self, earlier: Self) -> i64 {
        self.0.saturating_sub(earlier.0)
    }

    /// Adds a count, and wraps around on overflow.
    pub fn wrapping_add(self, count: i64) -> Self {
        Self(self.0.wrapping_add(count))
    }
}

impl Add<i64> for Offset {
    type Output = Self;

    fn add(self, count: i64) -> Self {
        Self(self.0 + count)
    }
}

impl Sub<i64> for Offset {
    type Output = Self;

    fn sub(self, count: i64) -> Self {
        Self(self.0 - count)
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Self) -> i64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl FromStr for Offset {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
