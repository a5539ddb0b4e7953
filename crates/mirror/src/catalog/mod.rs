//! Where tables are found, and where a commit takes effect.

mod client;
pub mod hint;
mod login;
mod name;
mod parallel;
mod remedy;
mod rest;
pub mod settings;
mod sigv4;
mod sqlite;
pub mod storage;
mod views;

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::PathBuf,
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Kind, Result},
    runtime,
};
use coldlog_store::Buffers;
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{PartitionSpec, Schema, SnapshotReference, TableMetadata},
};
pub use name::TableName;
use serde::Deserialize;

use self::{client::IdempotencyKey, rest::Rest, sqlite::Sqlite};
use super::{
    Board,
    settings::{CatalogUrl, Place},
    table::{Files, Warehouse},
};
use crate::{library_errors::index_error, settings::Config};

/// With its suffix, a folder's name stays within 255 bytes.
const MAX_FOLDER_BYTES: usize = 200;

pub trait Catalog: Send + Sync {
    fn load(&self, name: &TableName) -> Result<Option<Version>>;

    /// The path of the table's current metadata, at less cost than `load`.
    fn metadata_file(&self, name: &TableName) -> Result<Option<String>>;

    /// It is no error if the table exists. The catalog may give the columns other ids.
    fn create(&self, name: &TableName, table: &NewTable) -> Result<()>;

    /// One try, for all of the tables or none. After a transient error the outcome is unknown, and after any other
    /// nothing has changed. Gives each table as it was then or later.
    fn commit(&self, commits: &[Commit]) -> Result<Vec<Version>>;

    /// An error of the kind `Config` explains why a catalog that has such commits cannot be used for them.
    fn commits_several(&self) -> Result<bool>;

    /// Makes it, or brings it up to date. A catalog with no views does nothing.
    fn put_view(&self, name: &TableName, view: &View) -> Result<()>;

    /// Tries the catalog without changing it, and describes what it can do.
    fn check(&self) -> Result<String>;

    /// Lists up to `limit` tables, not necessarily from every namespace.
    fn some_tables(&self, limit: usize) -> Result<Vec<TableName>>;
}

pub struct Commit<'a> {
    pub name: &'a TableName,
    pub base: &'a Version,
    pub proposal: &'a Proposal,
}

pub struct View {
    pub schema: Schema,
    /// Each dialect's name, with the query in it.
    pub queries: Vec<(&'static str, String)>,
}

/// A table at one moment.
#[derive(Clone)]
pub struct Version {
    pub metadata: Arc<TableMetadata>,
    /// The iceberg crate keeps its own copy private.
    pub refs: BTreeMap<String, SnapshotReference>,
    pub metadata_file: Option<String>,
    pub metadata_bytes: usize,
    pub files: Arc<Files>,
}

#[derive(Deserialize)]
struct Refs {
    refs: Option<BTreeMap<String, SnapshotReference>>,
}

pub struct NewTable {
    pub schema: Schema,
    pub spec: PartitionSpec,
    pub properties: HashMap<String, String>,
}

pub struct Proposal {
    pub requirements: Vec<TableRequirement>,
    pub updates: Vec<TableUpdate>,
    key: IdempotencyKey,
}

impl Proposal {
    pub fn new(requirements: Vec<TableRequirement>, updates: Vec<TableUpdate>) -> Self {
        Self { requirements, updates, key: IdempotencyKey::generate() }
    }
}

impl Version {
    /// Nessie's other branches and commits use files in the table's folder that this metadata does not show.
    pub fn is_in_nessie(&self) -> bool {
        self.metadata.properties().contains_key("nessie.commit.id")
    }
}

/// The name is unique, so that a table that is dropped and made again does not take the old one's files for orphans.
fn new_folder(name: &TableName) -> String {
    format!("{}-{:08x}", &name.table[..name.table.floor_char_boundary(MAX_FOLDER_BYTES)], runtime::random() as u32)
}

/// A catalog, and what its tables' writers share.
pub struct Lake {
    pub catalog: Box<dyn Catalog>,
    pub board: Arc<Board>,
    pub buffers: Arc<Buffers>,
    pub data_dir: PathBuf,
}

impl Lake {
    /// Sends no request. With `create`, a SQLite file is made if there is none.
    pub fn open(config: &Config, place: &Place, board: Arc<Board>, create: bool) -> Result<Arc<Self>> {
        let url = place.catalog_url(&config.mirror);
        let warehouse = Warehouse::new(config);
        let named = place.warehouse.as_deref().or(config.mirror.catalog.warehouse.as_deref());
        let catalog: Result<Box<dyn Catalog>> = match &url {
            CatalogUrl::Sqlite(path) => {
                Sqlite::open(path, named, warehouse, create).map(|catalog| Box::new(catalog) as _)
            }
            CatalogUrl::Rest(url) => {
                Rest::new(url, named, &config.mirror, warehouse).map(|catalog| Box::new(catalog) as _)
            }
        };
        let catalog = catalog.context(&url).map_err(|error| error.with_kind(Kind::Config))?;
        Ok(Arc::new(Self { catalog, board, buffers: Arc::default(), data_dir: place.data_dir.clone() }))
    }

    /// A file with no name, so that a crash leaves nothing behind.
    pub fn scratch_file(&self) -> Result<File> {
        self.open_scratch(|path| Ok(File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?))
    }

    /// A SQLite database in a file with no name. `layout` creates its tables, in a transaction that is never committed.
    pub fn scratch_database(&self, layout: &str) -> Result<rusqlite::Connection> {
        self.open_scratch(|path| {
            let connection = rusqlite::Connection::open(path).map_err(index_error)?;
            connection
                .execute_batch(
                    "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE; BEGIN",
                )
                .map_err(index_error)?;
            connection.execute_batch(layout).map_err(index_error)?;
            Ok(connection)
        })
    }

    fn open_scratch<T>(&self, open: impl FnOnce(&std::path::Path) -> Result<T>) -> Result<T> {
        let path = self.data_dir.join(format!("scratch-{:016x}", runtime::random()));
        let create = || -> Result<T> {
            fs::DirBuilder::new().recursive(true).mode(0o750).create(&self.data_dir)?;
            let opened = open(&path);
            let removed = fs::remove_file(&path);
            opened.and_then(|opened| Ok(removed.map(|()| opened)?))
        };
        create()
            .context(format_args!("data dir {}", self.data_dir.display()))
            .map_err(|error| error.with_kind(Kind::Refused))
    }
}
