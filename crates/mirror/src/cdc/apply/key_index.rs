//! The key index, which locates each row of a current-state table and each key's latest unapplied change.
//!
//! The index is a SQLite file and only a cache. Its `stamps` table records the Iceberg snapshot that the index
//! describes, and the index is rebuilt from the Iceberg table if that stamp does not match. The `place` columns hold
//! row numbers (see `RowNumbering`), and the `doomed` table holds the rows that the current apply deletes.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use arrow_array::{RecordBatch, cast::AsArray, types::Int64Type};
use coldlog_common::error::{Context, Error, Kind, Result, bail};
use iceberg::spec::{Operation, Schema};
use rusqlite::{Connection, OptionalExtension};
use twox_hash::XxHash3_128;

use super::{key_encoder::KeyEncoder, row_numbering::RowNumbering};
use crate::{
    cdc::{
        source_schema,
        source_schema::{OP, SEQUENCE},
    },
    iceberg::{
        catalog::TableName,
        table::{StoredFile, Table, TableContents, arrow_schema_of},
    },
    library_errors::{LocalIndexError, index_error},
};

const SCHEMA_SQL: &str = "
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -65536; PRAGMA journal_size_limit = 134217728; PRAGMA temp_store = MEMORY;
    CREATE TABLE IF NOT EXISTS stamps (name TEXT PRIMARY KEY, signature TEXT, snapshot INTEGER, next_place INTEGER);
    CREATE TABLE IF NOT EXISTS files (name TEXT, path TEXT, base INTEGER, PRIMARY KEY (name, path)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS doomed (place INTEGER PRIMARY KEY);";

/// The SQLite database that holds the key indexes of one source database.
pub struct KeyStore(Connection);

/// The unapplied changes that the key index covers: the sequence numbers after `from` and up to `until`.
///
/// This range is kept in memory and not in SQLite, because it can include files that are never committed to the change
/// log.
#[derive(Default)]
pub struct PendingChanges {
    signature: String,
    from: i64,
    until: i64,
    pub numbering: RowNumbering,
}

/// The key index of one table.
pub struct KeyIndex<'a> {
    connection: &'a Connection,
    name: String,
    pub key: KeyEncoder,
}

fn path_of(data_dir: &Path, name: &TableName) -> PathBuf {
    data_dir.join("keys").join(format!("{:032x}.db", XxHash3_128::oneshot(name.to_string().as_bytes())))
}

impl KeyStore {
    /// Opens or creates the file, and replaces it if it is corrupt.
    pub fn open(data_dir: &Path, name: &TableName) -> Result<Self> {
        let path = path_of(data_dir, name);
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o750).create(data_dir.join("keys"))?;
            let connection = Connection::open(&path).map_err(index_error)?;
            connection.execute_batch(SCHEMA_SQL).map_err(index_error)?;
            Result::<_>::Ok(Self(connection))
        };
        match open() {
            Err(error) if error.kind == Kind::DataLoss => Self::discard(data_dir, name).and_then(|()| open()),
            opened => opened,
        }
        .context(format_args!("the key index {}, which only one mirror can use at a time", path.display()))
    }

    /// Deletes the file, which must not be open.
    pub fn discard(data_dir: &Path, name: &TableName) -> Result<()> {
        let path = path_of(data_dir, name);
        [path.with_extension("db-wal"), path]
            .iter()
            .filter(|path| path.exists())
            .try_for_each(|path| Ok(fs::remove_file(path)?))
    }

    /// Begins a transaction, which is rolled back if the `KeyStore` is dropped before `commit`. After any error, the
    /// caller must drop the `KeyStore`.
    pub fn begin(&self) -> Result<()> {
        self.0.execute_batch("BEGIN").map_err(index_error)
    }

    pub fn commit(&self) -> Result<()> {
        self.0.execute_batch("COMMIT").map_err(index_error)
    }

    /// Frees SQLite's cache between commit cycles.
    pub fn release_memory(&self) -> Result<()> {
        self.0.execute_batch("PRAGMA shrink_memory").map_err(index_error)
    }

    /// Opens or creates the index of one current-state table.
    pub fn index(&self, state: &TableName, key: KeyEncoder) -> Result<KeyIndex<'_>> {
        let name = format!("{:032x}", XxHash3_128::oneshot(state.to_string().as_bytes()));
        self.0.execute_batch(&format!(
            "CREATE TABLE IF NOT EXISTS rows_{name} (key BLOB PRIMARY KEY, place INTEGER) WITHOUT ROWID;
             CREATE TABLE IF NOT EXISTS pending_{name} (
                 key BLOB, is_delete INTEGER, sequence INTEGER, place INTEGER, PRIMARY KEY (key, is_delete)) WITHOUT ROWID;"
        )).map_err(index_error)?;
        Ok(KeyIndex { connection: &self.0, name, key })
    }
}

/// Runs `work` in a transaction, unless one is already open.
fn atomically<T>(connection: &Connection, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if !connection.is_autocommit() {
        return work();
    }
    connection.execute_batch("BEGIN").map_err(index_error)?;
    let output = work()?;
    connection.execute_batch("COMMIT").map_err(index_error)?;
    Ok(output)
}

impl KeyIndex<'_> {
    /// Updates the index to the table's current snapshot. Returns the files' numbering and the first unused row number.
    pub fn sync(&self, state: &Table, contents: &TableContents) -> Result<(RowNumbering, i64)> {
        let connection = self.connection;
        let name = &self.name;
        let stamp = connection.query_row(
            "SELECT snapshot, next_place FROM stamps WHERE name = ?1 AND signature = ?2",
            (name, self.key.signature(state)),
            |row| Ok((row.get::<_, Option<i64>>(0)?, row.get::<_, i64>(1)?)),
        );
        // Compaction moves rows without changing them, so only its new files need to be read.
        let is_reusable = |(id, _): &(Option<i64>, i64)| {
            let mut rewrites =
                state.ancestry().take_while(|snapshot| snapshot.summary().operation == Operation::Replace);
            state.metadata().current_snapshot_id() == *id
                || rewrites.any(|rewrite| id.is_some() && rewrite.parent_snapshot_id() == *id)
        };
        let stamp = stamp.optional().map_err(index_error)?.filter(is_reusable);
        atomically(connection, || {
            if stamp.is_none() {
                self.clear()?;
            }
            let mut known = connection.prepare("SELECT path, base FROM files WHERE name = ?1").map_err(index_error)?;
            let known: HashMap<String, i64> = known
                .query_map([name], |row| Ok((row.get(0)?, row.get(1)?)))
                .map_err(index_error)?
                .collect::<Result<_, _>>()
                .map_err(index_error)?;
            let mut numbering = RowNumbering::default();
            let mut new = Vec::new();
            for (file, _) in &contents.data {
                match known.get(&file.path) {
                    Some(base) => numbering.0.push((*base, file.clone())),
                    None => new.push(file),
                }
            }
            if stamp.is_none() && !new.is_empty() {
                tracing::info!("{}: building the key index from {} files", state.name, new.len());
            }
            numbering.0.sort_by_key(|(base, file)| (*base, file.rows));
            let mut next = stamp.map_or(0, |(_, next)| next);
            let schema = arrow_schema_of(self.key.0.clone())?;
            for (file, living) in new.iter().zip(contents.live_rows(state, &new)?) {
                file.read(state, &schema, |before, rows| {
                    let is_living =
                        |row: usize| before as usize + row < living.len() && living.value(before as usize + row);
                    self.put(&rows, next + before as i64, is_living)
                })?;
                numbering.0.push((next, (*file).clone()));
                next += file.rows as i64;
            }
            if stamp.is_none_or(|(id, _)| id != state.metadata().current_snapshot_id()) {
                connection.execute("DELETE FROM files WHERE name = ?1", [name]).map_err(index_error)?;
                self.stamp(state, state.metadata().current_snapshot_id(), &numbering, next)?;
            }
            Ok((numbering, next))
        })
    }

    /// Returns true if the index describes the table's current snapshot. This reads none of the table's files.
    pub fn is_synced(&self, state: &Table) -> Result<bool> {
        let stamp = (&self.name, self.key.signature(state), state.metadata().current_snapshot_id());
        let query = "SELECT 1 FROM stamps WHERE name = ?1 AND signature = ?2 AND snapshot IS ?3";
        self.connection.prepare_cached(query).map_err(index_error)?.exists(stamp).map_err(index_error)
    }

    /// Removes the current-state table's rows and files from the index. The pending changes stay.
    pub fn clear(&self) -> Result<()> {
        self.connection.execute(&format!("DELETE FROM rows_{}", self.name), ()).map_err(index_error)?;
        self.connection.execute("DELETE FROM files WHERE name = ?1", [&self.name]).map(drop).map_err(index_error)
    }

    /// Indexes the rows that `is_wanted` selects. The batch's first row has the number `row_number`.
    pub fn put(&self, rows: &RecordBatch, row_number: i64, is_wanted: impl Fn(usize) -> bool) -> Result<()> {
        let upsert = format!("INSERT INTO rows_{} VALUES (?1, ?2) ON CONFLICT DO UPDATE SET place = ?2", self.name);
        let mut upsert = self.connection.prepare_cached(&upsert).map_err(index_error)?;
        self.key.each(rows, |row, key| {
            if is_wanted(row) {
                upsert.execute((key, row_number + row as i64)).map_err(index_error)?;
            }
            Ok(())
        })
    }

    /// Records the Iceberg snapshot that the index describes. `added` lists the files that are not recorded yet, and
    /// `next` is the first unused row number.
    pub fn stamp(&self, state: &Table, snapshot: Option<i64>, added: &RowNumbering, next: i64) -> Result<()> {
        let mut add = self.connection.prepare_cached("INSERT INTO files VALUES (?1, ?2, ?3)").map_err(index_error)?;
        added
            .0
            .iter()
            .try_for_each(|(base, file)| add.execute((&self.name, &file.path, base)).map(drop))
            .map_err(index_error)?;
        let stamp = (&self.name, self.key.signature(state), snapshot, next);
        self.connection.execute("REPLACE INTO stamps VALUES (?1, ?2, ?3, ?4)", stamp).map(drop).map_err(index_error)
    }

    /// Indexes the changes whose sequence numbers are after `from` and up to `until`. `files` is given a sequence
    /// number, and returns the change log's files that hold later changes.
    pub fn catch_up(
        &self,
        pending: &mut PendingChanges,
        (log, schema): (&Table, &Schema),
        (from, until): (i64, i64),
        files: impl FnOnce(i64) -> Result<Vec<StoredFile>>,
    ) -> Result<()> {
        let name = &self.name;
        let signature = self.key.signature(log);
        let upsert = format!(
            "INSERT INTO pending_{name} VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT DO UPDATE SET sequence = ?3, place = ?4 WHERE sequence < ?3"
        );
        let cdc_columns =
            [source_schema::required(schema, SEQUENCE)?.clone(), source_schema::required(schema, OP)?.clone()];
        let schema = arrow_schema_of(cdc_columns.into_iter().chain(self.key.0.clone()))?;
        atomically(self.connection, || {
            if (&pending.signature, pending.from) != (&signature, from) {
                self.connection.execute(&format!("DELETE FROM pending_{name}"), ()).map_err(index_error)?;
                *pending = PendingChanges { signature, from, until: from, numbering: RowNumbering::default() };
            }
            let mut upsert = self.connection.prepare_cached(&upsert).map_err(index_error)?;
            let mut found = 0;
            for file in if pending.until < until { files(pending.until)? } else { Vec::new() } {
                let base = pending.numbering.end();
                file.read(log, &schema, |before, rows| {
                    let sequences = rows.column(0).as_primitive::<Int64Type>();
                    let ops = rows.column(1).as_string::<i32>();
                    self.key.each(&rows, |row, key| {
                        if (pending.until + 1..=until).contains(&sequences.value(row)) {
                            upsert
                                .execute((
                                    key,
                                    ops.value(row) == "d",
                                    sequences.value(row),
                                    base + before as i64 + row as i64,
                                ))
                                .map_err(index_error)?;
                            found += 1;
                        }
                        Ok(())
                    })
                })?;
                pending.numbering.0.push((base, file));
            }
            check_row_count(log, found, pending.until, until)?;
            pending.until = until;
            Ok(())
        })
    }

    /// Returns the row number of the key's latest pending change that is not a delete, even if a later change deletes
    /// the key.
    pub fn pending_row_number(&self, key: &[u8]) -> Result<Option<i64>> {
        self.row_number(&format!("SELECT place FROM pending_{} WHERE key = ?1 AND is_delete = 0", self.name), key)
    }

    /// Returns whether a key exists after its latest pending change, or `None` if it has no pending change.
    pub fn is_live_in_pending(&self, key: &[u8]) -> Result<Option<bool>> {
        let query = format!("SELECT is_delete FROM pending_{} WHERE key = ?1 ORDER BY sequence DESC", self.name);
        Ok(self.row_number(&query, key)?.map(|is_delete| is_delete == 0))
    }

    /// Returns the number of a key's row in the current-state table.
    pub fn state_row_number(&self, key: &[u8]) -> Result<Option<i64>> {
        self.row_number(&format!("SELECT place FROM rows_{} WHERE key = ?1", self.name), key)
    }

    fn row_number(&self, query: &str, key: &[u8]) -> Result<Option<i64>> {
        self.connection
            .prepare_cached(query)
            .map_err(index_error)?
            .query_row([key], |row| row.get(0))
            .optional()
            .map_err(index_error)
    }

    /// Calls `visit` with the sequence number of each key's latest pending change, unless that change is a delete.
    pub fn each_surviving_sequence(&self, mut visit: impl FnMut(i64)) -> Result<()> {
        // In a query with `max`, SQLite takes `is_delete` from the row that has the maximum.
        let mut latest = self
            .connection
            .prepare(&format!("SELECT max(sequence), is_delete FROM pending_{} GROUP BY key", self.name))
            .map_err(index_error)?;
        let mut rows = latest.query(()).map_err(index_error)?;
        while let Some(row) = rows.next().map_err(index_error)? {
            if !row.get::<_, bool>(1).map_err(index_error)? {
                visit(row.get(0).map_err(index_error)?);
            }
        }
        Ok(())
    }

    /// Finds the current-state rows that the pending changes replace or delete, and removes the deleted keys from the
    /// index. Calls `visit` for each data file, in path order, with the positions of those rows in the file.
    pub fn collect_position_deletes(
        &self,
        numbering: &RowNumbering,
        mut visit: impl FnMut(&str, &mut dyn Iterator<Item = Result<i64>>) -> Result<()>,
    ) -> Result<()> {
        let connection = self.connection;
        let name = &self.name;
        connection.execute("DELETE FROM doomed", ()).map_err(index_error)?;
        let mut unmatched = connection.execute(
            &format!("INSERT OR IGNORE INTO doomed SELECT r.place FROM pending_{name} p CROSS JOIN rows_{name} r ON r.key = p.key"),
            (),
        ).map_err(index_error)?;
        let mut deleted =
            connection.prepare(&format!("SELECT key FROM pending_{name} WHERE is_delete")).map_err(index_error)?;
        let mut delete = connection.prepare(&format!("DELETE FROM rows_{name} WHERE key = ?1")).map_err(index_error)?;
        deleted
            .query_map((), |row| row.get::<_, Vec<u8>>(0))
            .map_err(index_error)?
            .try_for_each(|key| delete.execute([key?]).map(drop))
            .map_err(index_error)?;
        let mut files: Vec<_> = numbering.0.iter().collect();
        files.sort_by_key(|(_, file)| &file.path);
        let mut positions_in_file = connection
            .prepare("SELECT place - ?1 FROM doomed WHERE place >= ?1 AND place < ?2 ORDER BY place")
            .map_err(index_error)?;
        for (base, file) in files {
            let positions =
                positions_in_file.query_map((base, base + file.rows as i64), |row| row.get(0)).map_err(index_error)?;
            visit(
                &file.path,
                &mut positions.inspect(|_| unmatched -= 1).map(|position| position.map_err(index_error)),
            )?;
        }
        if unmatched > 0 {
            let error =
                Error::new(Kind::DataLoss, format!("the key index refers to {unmatched} rows that are in no file"));
            return Err(error.with_source(LocalIndexError::DanglingRows));
        }
        Ok(())
    }
}

/// Fails unless one row was found for each sequence number after `from` and up to `until`.
pub fn check_row_count(log: &Table, found: i64, from: i64, until: i64) -> Result<()> {
    if found != until - from {
        bail!(
            Refused,
            "{} has {found} rows from {SEQUENCE} {} to {until}, so another engine has changed it; roll back that change",
            log.name,
            from + 1
        );
    }
    Ok(())
}
