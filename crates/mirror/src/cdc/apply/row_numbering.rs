//! Numbers rows consecutively across files, so that one number identifies a file and a position in it.

use coldlog_common::error::{Error, Kind, Result};

use crate::{iceberg::table::StoredFile, library_errors::LocalIndexError};

/// Each file with the number of its first row, in ascending order.
#[derive(Default)]
pub struct RowNumbering(pub Vec<(i64, StoredFile)>);

impl RowNumbering {
    /// Returns the number after the last row.
    pub fn end(&self) -> i64 {
        self.0.last().map_or(0, |(base, file)| base + file.rows as i64)
    }

    /// Returns the index of the file that holds a row, and the row's position in that file.
    pub fn find(&self, row_number: i64) -> Result<(usize, u64)> {
        let at = self.0.partition_point(|(base, _)| *base <= row_number).checked_sub(1);
        let found = at
            .map(|at| (at, row_number.abs_diff(self.0[at].0)))
            .filter(|(at, position)| *position < self.0[*at].1.rows);
        found.ok_or_else(|| {
            Error::new(Kind::DataLoss, "the key index refers to a row that is in no file")
                .with_source(LocalIndexError::DanglingRows)
        })
    }
}
