//! Where tables are found, and where a commit takes effect.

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

/// With its suffix, a folder's name stays within 255 bytes.
const MAX_FOLDER_BYTES: usize = 200;

pub trait Catalog: Send + Sync {
    fn load(&self, name: &TableName) -> Result<Option<TableVersion>>;

    /// The path of the table's current metadata, at less cost than `load`.
    fn metadata_file(&self, name: &TableName) -> Result<Option<String>>;

    /// It is no error if the table exists. The catalog may give the columns other ids.
    fn create(&self, name: &TableName, table: &NewTable) -> Result<()>;

    /// One try, for all of the tables or none. After a transient error the outcome is unknown, and after any other
    /// nothing has changed. Gives each table as it was then or later.
    fn commit(&self, commits: &[Commit]) -> Result<Vec<TableVersion>>;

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
    pub base: &'a TableVersion,
    pub proposal: &'a CommitProposal,
}

pub struct View {
    pub schema: Schema,
    /// Each dialect's name, with the query in it.
    pub queries: Vec<(&'static str, String)>,
}

/// A table at one moment.
#[derive(Clone)]
pub struct TableVersion {
    pub metadata: Arc<TableMetadata>,
    /// The iceberg crate keeps its own copy private.
    pub refs: BTreeMap<String, SnapshotReference>,
    pub metadata_file: Option<String>,
    pub metadata_bytes: usize,
    pub files: Arc<TableFiles>,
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
    /// Nessie's other branches and commits use files in the table's folder that this metadata does not show.
    pub fn is_in_nessie(&self) -> bool {
        self.metadata.properties().contains_key("nessie.commit.id")
    }
}

/// The name is unique, so that a table that is dropped and made again does not take the old one's files for orphans.
fn new_folder(name: &TableName) -> String {
    format!("{}-{:08x}", &name.table[..name.table.floor_char_boundary(MAX_FOLDER_BYTES)], runtime::random() as u32)
}
