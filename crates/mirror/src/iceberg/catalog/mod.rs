//! Iceberg catalogs, which find tables by name and commit changes to them atomically.

mod client;
mod credential_cache;
pub mod files;
mod login;
mod name;
mod parallel;
mod remedy;
mod rest;
mod sigv4;
mod sqlite;
mod storage;
pub mod version_hint;
mod views;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use coldlog_common::{error::Result, runtime};
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{PartitionSpec, Schema, SnapshotReference, TableMetadata},
};
use serde::Deserialize;

use self::{client::IdempotencyKey, files::TableFiles};
pub use self::{name::TableName, rest::Rest, sqlite::Sqlite};

/// The most bytes of a table's name that its directory's name includes. With the suffix, that stays within 255 bytes.
const MAX_DIRECTORY_NAME_BYTES: usize = 200;

/// The operations that the mirror needs from a catalog.
pub trait Catalog: Send + Sync {
    /// Loads a table, or returns `None` if it does not exist.
    fn load(&self, name: &TableName) -> Result<Option<TableVersion>>;

    /// Returns the path of the table's current metadata file. This is cheaper than `load`.
    fn metadata_file(&self, name: &TableName) -> Result<Option<String>>;

    /// Creates a table, unless it exists. The catalog may assign other ids to the columns.
    fn create(&self, name: &TableName, table: &NewTable) -> Result<()>;

    /// Makes one attempt to commit to all of the tables atomically, and returns their versions as of that commit or
    /// later. After a transient error the outcome is unknown. After any other error nothing has changed.
    fn commit(&self, commits: &[Commit]) -> Result<Vec<TableVersion>>;

    /// Returns true if several tables can be committed atomically. Fails with `Config` if the catalog has such commits
    /// but the mirror cannot use them.
    fn supports_multi_table_commits(&self) -> Result<bool>;

    /// Creates or updates a view. Does nothing if the catalog does not support views.
    fn put_view(&self, name: &TableName, view: &View) -> Result<()>;

    /// Tests the catalog without changing it, and describes what it supports.
    fn check(&self) -> Result<String>;

    /// Lists up to `limit` tables, not necessarily from every namespace.
    fn some_tables(&self, limit: usize) -> Result<Vec<TableName>>;
}

/// One table's part of a commit: a proposal, and the version that it is based on.
pub struct Commit<'a> {
    pub name: &'a TableName,
    pub base: &'a TableVersion,
    pub proposal: &'a CommitProposal,
}

/// The definition of a SQL view.
pub struct View {
    pub schema: Schema,
    /// The name of each SQL dialect, with the query in that dialect.
    pub queries: Vec<(&'static str, String)>,
}

/// A table's metadata at one point in time.
#[derive(Clone)]
pub struct TableVersion {
    pub metadata: Arc<TableMetadata>,
    /// The table's branches and tags, which the iceberg crate does not expose.
    pub refs: BTreeMap<String, SnapshotReference>,
    pub metadata_file: Option<String>,
    pub metadata_bytes: usize,
    pub files: Arc<TableFiles>,
}

#[derive(Deserialize)]
struct Refs {
    refs: Option<BTreeMap<String, SnapshotReference>>,
}

/// The definition of a table to create.
pub struct NewTable {
    pub schema: Schema,
    pub spec: PartitionSpec,
    pub properties: HashMap<String, String>,
}

/// Metadata updates, and the requirements that must hold for the catalog to apply them.
pub struct CommitProposal {
    pub requirements: Vec<TableRequirement>,
    pub updates: Vec<TableUpdate>,
    key: IdempotencyKey,
}

impl CommitProposal {
    pub fn new(requirements: Vec<TableRequirement>, updates: Vec<TableUpdate>) -> Self {
        Self { requirements, updates, key: IdempotencyKey::generate() }
    }
}

impl TableVersion {
    /// Returns true for a table in a Nessie catalog. Nessie's other branches and commits can use files that this
    /// metadata does not show.
    pub fn is_in_nessie(&self) -> bool {
        self.metadata.properties().contains_key("nessie.commit.id")
    }
}

/// Returns a unique directory name, so that a recreated table does not mistake the dropped table's files for orphans.
fn new_directory_name(name: &TableName) -> String {
    format!(
        "{}-{:08x}",
        &name.table[..name.table.floor_char_boundary(MAX_DIRECTORY_NAME_BYTES)],
        runtime::random() as u32
    )
}
