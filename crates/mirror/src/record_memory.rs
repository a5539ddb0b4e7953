//! The rules of `--max-record-memory` that several parts of the mirror share.

use coldlog_common::{
    error::{Error, Kind},
    memory_budget::OverBudget,
};

/// A row that takes more memory than this is a large row. A smaller one is always allowed.
pub const LARGE_ROW_BYTES: usize = 4 << 20;
/// The memory that writing a row without a spill file takes, as a multiple of the row's size. Most of the copies are
/// the parquet crate's.
pub const UNSPILLED_COPIES: usize = 8;

/// Returns the error for work that has to wait for more memory, because it cannot leave `subject` out.
pub fn exceeded(subject: &str) -> Error {
    refuse_if_exceeded(OverBudget::error(subject))
}

/// Changes the kind of an [`OverBudget`] error, so that the record is not skipped as a bad one. Keeps any other error.
pub fn refuse_if_exceeded(error: Error) -> Error {
    if OverBudget::caused(&error) {
        error.with_kind(Kind::Refused).with_advice("raise --max-record-memory")
    } else {
        error
    }
}
