//! Tracks the rows that only one side of a comparison has, in a SQLite file so that memory does not grow with the
//! table.

use coldlog_common::error::Result;
use rusqlite::Connection;
use serde::Serialize;

use crate::{iceberg::lakehouse::Lakehouse, library_errors::index_error};

/// The scratch table. `surplus` is the row's count in the Iceberg table minus its count in the source.
const SCHEMA_SQL: &str = "
    PRAGMA cache_size = -65536;
    CREATE TABLE rows (key TEXT, cells BLOB, surplus INTEGER, PRIMARY KEY (key, cells)) WITHOUT ROWID";
/// The length of each value's digest in `RowDigest::cells`.
pub const DIGEST_BYTES: usize = 8;

/// The rows that have no match on the other side so far.
pub struct Differences(Connection);

/// A row reduced to its key and hashes.
pub struct RowDigest {
    /// The key as printed, or the start of the row if the table has no key.
    pub key: String,
    /// A digest of each value.
    pub cells: Vec<u8>,
}

/// The way in which a row differs between the source and the Iceberg table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DifferenceKind {
    /// Only the source has the row.
    Missing,
    /// Only the Iceberg table has the row, or it has more copies.
    Extra,
    /// Both sides have the key, with different values.
    Changed,
}

pub struct Difference {
    pub key: String,
    pub kind: DifferenceKind,
    /// The indexes of the columns that differ.
    pub columns: Vec<usize>,
    pub rows: u64,
}

impl Differences {
    pub fn new(lakehouse: &Lakehouse) -> Result<Self> {
        lakehouse.scratch_database(SCHEMA_SQL).map(Self)
    }

    /// Counts a row. `surplus` is 1 for a row of the Iceberg table, and -1 for a row of the source.
    pub fn add(&self, row: &RowDigest, surplus: i64) -> Result<()> {
        let upsert = "INSERT INTO rows VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET surplus = surplus + ?3";
        self.0
            .prepare_cached(upsert)
            .map_err(index_error)?
            .execute((&row.key, &row.cells, surplus))
            .map_err(index_error)?;
        let cancel = "DELETE FROM rows WHERE key = ?1 AND cells = ?2 AND surplus = 0";
        self.0
            .prepare_cached(cancel)
            .map_err(index_error)?
            .execute((&row.key, &row.cells))
            .map(drop)
            .map_err(index_error)
    }

    /// Resolves a difference if this row from the change log equals an unmatched source row. Returns true if it does.
    pub fn resolve_version(&self, row: &RowDigest, has_key: bool) -> Result<bool> {
        let mut find = self
            .0
            .prepare_cached("SELECT 1 FROM rows WHERE key = ?1 AND cells = ?2 AND surplus < 0")
            .map_err(index_error)?;
        let is_awaited = find.exists((&row.key, &row.cells)).map_err(index_error)?;
        if is_awaited && has_key {
            self.0
                .prepare_cached("DELETE FROM rows WHERE key = ?1")
                .map_err(index_error)?
                .execute([&row.key])
                .map_err(index_error)?;
        } else if is_awaited {
            self.add(row, 1)?;
        }
        Ok(is_awaited)
    }

    /// Resolves the differences that a delete in the change log explains, and returns their number.
    pub fn resolve_delete(&self, key: &str) -> Result<usize> {
        let delete =
            "DELETE FROM rows WHERE key = ?1 AND NOT EXISTS (SELECT 1 FROM rows WHERE key = ?1 AND surplus < 0)";
        self.0.prepare_cached(delete).map_err(index_error)?.execute([key]).map_err(index_error)
    }

    /// Resolves every row that only the Iceberg table has, after a truncation in the change log. Returns their number.
    pub fn resolve_truncation(&self) -> Result<usize> {
        self.0.execute("DELETE FROM rows WHERE surplus > 0", ()).map_err(index_error)
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(!self.0.prepare("SELECT 1 FROM rows").map_err(index_error)?.exists(()).map_err(index_error)?)
    }

    /// Calls `visit` with each remaining difference, in key order.
    pub fn each(&self, has_key: bool, mut visit: impl FnMut(Difference)) -> Result<()> {
        let mut query = self.0.prepare("SELECT key, cells, surplus FROM rows ORDER BY key").map_err(index_error)?;
        let read =
            |row: &rusqlite::Row| Ok((row.get::<_, String>(0)?, row.get::<_, Vec<u8>>(1)?, row.get::<_, i64>(2)?));
        let mut rows = query.query_map((), read).map_err(index_error)?.peekable();
        while let Some((key, cells, surplus)) = rows.next().transpose().map_err(index_error)? {
            let is_other_side = |next: &rusqlite::Result<(String, Vec<u8>, i64)>| {
                next.as_ref().is_ok_and(|(other, _, opposite)| has_key && *other == key && *opposite == -surplus)
            };
            let (kind, columns) = match rows.next_if(is_other_side).transpose().map_err(index_error)? {
                Some((_, other, _)) => {
                    let pairs = cells.chunks(DIGEST_BYTES).zip(other.chunks(DIGEST_BYTES)).enumerate();
                    (DifferenceKind::Changed, pairs.filter(|(_, (a, b))| a != b).map(|(at, _)| at).collect())
                }
                None if surplus > 0 => (DifferenceKind::Extra, Vec::new()),
                None => (DifferenceKind::Missing, Vec::new()),
            };
            visit(Difference { key, kind, columns, rows: surplus.unsigned_abs() });
        }
        Ok(())
    }
}
