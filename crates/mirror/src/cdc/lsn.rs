//! Positions in PostgreSQL's write-ahead log (WAL) and in Debezium's stream of events.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A log sequence number: a position in the WAL. It is printed as a decimal number, as Debezium writes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Lsn(pub i64);

/// The position of an event in Debezium's stream.
///
/// The stream is in the order of these positions. It is not in the order of the events' own LSNs, because
/// transactions interleave in the WAL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(Lsn, Lsn)", into = "(Lsn, Lsn)")]
pub struct StreamPosition {
    /// The LSN of the last commit before the event's transaction.
    pub last_commit: Lsn,
    /// The event's own LSN.
    pub lsn: Lsn,
}

impl Lsn {
    /// A value above every real LSN.
    pub const MAX: Self = Self(i64::MAX);
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StreamPosition {
    /// A position before every event.
    pub const MIN: Self = Self { last_commit: Lsn(i64::MIN), lsn: Lsn(0) };
}

impl From<(Lsn, Lsn)> for StreamPosition {
    fn from((last_commit, lsn): (Lsn, Lsn)) -> Self {
        Self { last_commit, lsn }
    }
}

impl From<StreamPosition> for (Lsn, Lsn) {
    fn from(position: StreamPosition) -> Self {
        (position.last_commit, position.lsn)
    }
}
