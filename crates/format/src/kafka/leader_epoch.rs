//! The number that identifies a period of a partition's leadership.

use std::{fmt, num::ParseIntError, str::FromStr};

use serde::{Deserialize, Serialize};

/// A leader epoch. Kafka raises it each time that it elects a leader for the partition.
///
/// `Display` and `Debug` both print the bare number, because object names and messages contain it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LeaderEpoch(pub i32);

impl LeaderEpoch {
    /// The value that Kafka writes when there is no epoch. It is below every real epoch.
    pub const NONE: Self = Self(-1);
    /// The first epoch of a partition.
    pub const ZERO: Self = Self(0);
    /// A value above every real epoch.
    pub const MAX: Self = Self(i32::MAX);

    /// Returns the epoch before this one.
    pub fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

impl fmt::Display for LeaderEpoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for LeaderEpoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl FromStr for LeaderEpoch {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
