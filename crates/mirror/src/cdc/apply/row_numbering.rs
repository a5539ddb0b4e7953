//! Numbers the rows of some files on from a base for each, so that one number says where a row is.

use coldlog_common::error::{Error, Kind, Result};

use crate::{iceberg::table::StoredFile, library_errors::LocalIndexError};

/// By ascending base.
#[derive(Default)]
pub struct RowNumbering(pub Vec<(i64, StoredFile)>);

impl RowNumbering {
    pub fn end(&self) -> i64 {
        self.0.last().map_or(0, |(base, file)| base + file.rows as i64)
    }

    /// The file's place among them, and the row's position in it.
    pub fn find(&self, place: i64) -> Result<(usize, u64)> {
        let at = self.0.partition_point(|(base, _)| *base <= place).checked_sub(1);
        let found =
            at.map(|at| (at, place.abs_diff(self.0[at].0))).filter(|(at, position)| *position < self.0[*at].1.rows);
        found.ok_or_else(|| {
            Error::new(Kind::DataLoss, "the key index names a row that is in no file")
                .with_source(LocalIndexError::DanglingRows)
        })
    }
}
