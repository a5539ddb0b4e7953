//! The reasons why a read finds no data, which decide how the read is retried.

use coldlog_common::error::Error;

/// The cause of a read's `NotFound` error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum ReadMiss {
    /// A segment was deleted or moved after the reader chose it. The read can restart with the cached view.
    #[error("the segment is no longer in the archive")]
    SegmentGone,
    /// No segment covers the offset. Only a new listing can show whether the gap has been filled.
    #[error("the offset is in a gap")]
    InGap,
}

impl ReadMiss {
    /// Returns true if this miss caused the error.
    pub fn caused(self, error: &Error) -> bool {
        error.source_as() == Some(&self)
    }
}
