//! A catalog in a SQLite file, laid out as PyIceberg's SQL catalog and Iceberg's JDBC catalog expect.

use std::{collections::BTreeMap, io::Read, path::Path, sync::Arc, time::Duration};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use iceberg::spec::{FormatVersion, SortOrder, TableMetadata, TableMetadataBuilder};
use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags, OptionalExtension, TransactionBehavior};
use uuid::Uuid;

use super::{
    Catalog, Commit, NewTable, Refs, TableName, TableVersion, View,
    files::{TableFiles, Warehouse},
    new_directory_name, version_hint,
};
use crate::library_errors::{iceberg_error, sqlite_error};

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_METADATA_BYTES: u64 = 256 << 20;

const CREATE_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS iceberg_tables (
        catalog_name VARCHAR(255) NOT NULL, table_namespace VARCHAR(255) NOT NULL, table_name VARCHAR(255) NOT NULL,
        metadata_location VARCHAR(1000), previous_metadata_location VARCHAR(1000), iceberg_type VARCHAR(5),
        PRIMARY KEY (catalog_name, table_namespace, table_name));
    CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (
        catalog_name VARCHAR(255) NOT NULL, namespace VARCHAR(255) NOT NULL,
        property_key VARCHAR(255) NOT NULL, property_value VARCHAR(1000),
        PRIMARY KEY (catalog_name, namespace, property_key));";
const TABLE_CONDITION: &str = "catalog_name = 'coldlog' AND table_namespace = ?1 AND table_name = ?2";

/// A catalog that is stored in a local SQLite file.
pub struct Sqlite {
    connection: Mutex<Connection>,
    /// The URL that new tables go under.
    root: String,
    warehouse: Warehouse,
}

impl Sqlite {
    /// Opens the catalog. With `create`, the file and its tables are created if they are missing.
    pub fn open(path: &Path, root: Option<&str>, warehouse: Warehouse, create: bool) -> Result<Self> {
        let mut flags = OpenFlags::default();
        flags.set(OpenFlags::SQLITE_OPEN_CREATE, create);
        if let Some(directory) = path.parent().filter(|_| create) {
            std::fs::create_dir_all(directory)?;
        }
        let connection = Connection::open_with_flags(path, flags).map_err(sqlite_error)?;
        connection.busy_timeout(BUSY_TIMEOUT).map_err(sqlite_error)?;
        connection.execute_batch("PRAGMA synchronous = EXTRA").map_err(sqlite_error)?;
        if create {
            connection.execute_batch(CREATE_TABLES).map_err(sqlite_error)?;
        }
        let root = warehouse.root(root, &path.with_file_name("warehouse")).context("the warehouse")?;
        Ok(Self { connection: Mutex::new(connection), root, warehouse })
    }

    fn write(&self, files: &TableFiles, metadata: &TableMetadata, number: u64) -> Result<TableVersion> {
        let json = serde_json::to_vec(metadata).map_err(|error| Error::new(Kind::Invalid, error))?;
        let path = files.path(&format!("metadata/{number:05}-{}.metadata.json", Uuid::now_v7()));
        files.put(&path, json.clone().into())?;
        self.version(path, &json, Some(metadata.clone()))
    }

    /// Writes the table's next metadata file. Also returns the old metadata files to delete once the commit succeeds.
    fn prepare(&self, Commit { base, proposal, .. }: &Commit) -> Result<(TableVersion, Vec<String>)> {
        let builder = TableMetadata::clone(&base.metadata).into_builder(base.metadata_file.clone());
        let built = proposal
            .updates
            .iter()
            .cloned()
            .try_fold(builder, |builder, update| update.apply(builder))
            .map_err(iceberg_error)?
            .build()
            .map_err(iceberg_error)?;
        let number = base
            .metadata_file
            .as_ref()
            .and_then(|path| path.rsplit('/').next()?.split('-').next()?.parse::<u32>().ok());
        let next = self.write(&base.files, &built.metadata, number.map_or(0, |number| u64::from(number) + 1))?;
        let deletes = built.metadata.properties().get("write.metadata.delete-after-commit.enabled");
        let expired = built.expired_metadata_logs.into_iter().filter(|_| deletes.is_some_and(|set| set == "true"));
        Ok((next, expired.map(|old| old.metadata_file).collect()))
    }

    /// Points each table to its new metadata file, or returns false if any table has changed since it was read.
    ///
    /// A proposal's requirements are not checked, because this check is stricter than all of them.
    fn compare_and_swap(&self, commits: &[Commit], versions: &[TableVersion]) -> rusqlite::Result<bool> {
        let compare_and_swap = format!(
            "UPDATE iceberg_tables SET metadata_location = ?3, previous_metadata_location = ?4
             WHERE {TABLE_CONDITION} AND metadata_location = ?4"
        );
        let mut connection = self.connection.lock();
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (Commit { name, base, .. }, next) in commits.iter().zip(versions) {
            let values = (name.namespace.join("."), &name.table, &next.metadata_file, &base.metadata_file);
            if transaction.execute(&compare_and_swap, values)? == 0 {
                return Ok(false);
            }
        }
        transaction.commit()?;
        Ok(true)
    }

    fn version(&self, path: String, json: &[u8], known: Option<TableMetadata>) -> Result<TableVersion> {
        let damaged = |error| Error::new(Kind::DataLoss, format!("cannot read {path}: {error}"));
        let metadata = known.map_or_else(|| serde_json::from_slice(json), Ok).map_err(damaged)?;
        let refs: BTreeMap<_, _> = serde_json::from_slice::<Refs>(json).map_err(damaged)?.refs.unwrap_or_default();
        let files = self.warehouse.files(metadata.location(), None)?;
        Ok(TableVersion {
            metadata: Arc::new(metadata),
            refs,
            metadata_file: Some(path),
            metadata_bytes: json.len(),
            files,
        })
    }
}

impl Catalog for Sqlite {
    fn load(&self, name: &TableName) -> Result<Option<TableVersion>> {
        let Some(path) = self.metadata_file(name)? else { return Ok(None) };
        let directory = path.rsplit_once("/metadata/").or(path.rsplit_once('/')).map_or("", |(directory, _)| directory);
        let mut json = self.warehouse.files(directory, None)?.read(&path)?;
        if json.starts_with(&[0x1f, 0x8b]) {
            let mut plain = Vec::new();
            flate2::read::GzDecoder::new(&json[..]).take(MAX_METADATA_BYTES).read_to_end(&mut plain).context(&path)?;
            json = plain.into();
        }
        self.version(path, &json, None).map(Some)
    }

    fn metadata_file(&self, name: &TableName) -> Result<Option<String>> {
        let query = format!("SELECT metadata_location FROM iceberg_tables WHERE {TABLE_CONDITION}");
        let found = self.connection.lock().query_row(&query, (name.namespace.join("."), &name.table), |row| row.get(0));
        found.optional().map_err(sqlite_error)
    }

    fn create(&self, name: &TableName, NewTable { schema, spec, properties }: &NewTable) -> Result<()> {
        let namespace = name.namespace.join(".");
        let location = format!("{}/{namespace}/{}", self.root, new_directory_name(name));
        let files = self.warehouse.files(&location, None)?;
        let order = SortOrder::unsorted_order();
        let table = TableMetadataBuilder::new(
            schema.clone(),
            spec.clone(),
            order,
            location,
            FormatVersion::V2,
            properties.clone(),
        );
        let metadata = table.map_err(iceberg_error)?.build().map_err(iceberg_error)?.metadata;
        files.create_root()?;
        let path = self.write(&files, &metadata, 0)?.metadata_file;
        let connection = self.connection.lock();
        connection
            .execute(
                "INSERT OR IGNORE INTO iceberg_namespace_properties VALUES ('coldlog', ?1, 'exists', 'true')",
                [&namespace],
            )
            .map_err(sqlite_error)?;
        let added = connection
            .execute(
                "INSERT OR IGNORE INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location)
             VALUES ('coldlog', ?1, ?2, ?3)",
                (&namespace, &name.table, &path),
            )
            .map_err(sqlite_error)?;
        drop(connection);
        files.discard(path.filter(|_| added == 0));
        Ok(())
    }

    fn commit(&self, commits: &[Commit]) -> Result<Vec<TableVersion>> {
        let prepared = commits.iter().map(|commit| self.prepare(commit)).collect::<Result<Vec<_>>>()?;
        let (versions, expired): (Vec<_>, Vec<_>) = prepared.into_iter().unzip();
        if !self.compare_and_swap(commits, &versions).map_err(sqlite_error)? {
            versions.into_iter().for_each(|next| next.files.discard(next.metadata_file));
            bail!(Conflict, "another writer committed first");
        }
        // The version hint may name an expired metadata file, so it is updated before the expired files are deleted.
        version_hint::write_after_commit(self, commits, &versions);
        commits.iter().zip(expired).for_each(|(commit, old)| commit.base.files.discard(old));
        Ok(versions)
    }

    fn supports_multi_table_commits(&self) -> Result<bool> {
        Ok(true)
    }

    fn put_view(&self, _: &TableName, _: &View) -> Result<()> {
        Ok(())
    }

    fn check(&self) -> Result<String> {
        let mut connection = self.connection.lock();
        // Test with a write, which also has to create a journal beside the file. Dropping the transaction undoes the
        // write.
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(sqlite_error)?;
        let insert = "INSERT OR IGNORE INTO iceberg_namespace_properties VALUES ('coldlog', '', 'exists', 'true')";
        transaction.execute(insert, ()).map_err(sqlite_error)?;
        Ok("the catalog can be read and written".into())
    }

    fn some_tables(&self, limit: usize) -> Result<Vec<TableName>> {
        let connection = self.connection.lock();
        let query = "SELECT table_namespace, table_name FROM iceberg_tables WHERE catalog_name = 'coldlog'";
        let name = |row: &rusqlite::Row| {
            let namespace = row.get::<_, String>(0)?.split('.').map(Into::into).collect();
            Ok(TableName { namespace, table: row.get(1)? })
        };
        let mut query = connection.prepare(query).map_err(sqlite_error)?;
        query.query_map((), name).and_then(|names| names.take(limit).collect()).map_err(sqlite_error)
    }
}
