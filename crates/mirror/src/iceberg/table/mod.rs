//! Loads, reads and changes one Iceberg table.
//!
//! The iceberg crate's own commit rebases onto any concurrent change, which can add the same records twice. Here each
//! attempt is built from the table's latest version, and the table is reloaded after every failure.

mod bounds;
mod commit;
mod deletes;
mod large_row;
mod manifests;
mod reader;
mod rewrite;
mod sizes;
mod snapshot;
mod splitter;
mod writer;

use std::sync::Arc;

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use iceberg::{
    TableRequirement,
    spec::{FormatVersion, MAIN_BRANCH, TableMetadata},
};

pub use self::{
    commit::{CommitOutcome, TableCommit, publish_together},
    deletes::{DeleteWriter, TableContents},
    manifests::Manifest,
    reader::{StoredFile, arrow_schema_of},
    rewrite::MANIFEST_BYTES,
    sizes::{batch_bytes, value_bytes},
    snapshot::SnapshotChange,
    writer::{DataWriter, WrittenFiles, is_own_file},
};
use super::{
    catalog::{NewTable, TableName, TableVersion, files::TableFiles},
    lakehouse::Lakehouse,
};

/// An Iceberg table, at the version that was last loaded or committed.
#[derive(Clone)]
pub struct Table {
    pub name: TableName,
    pub version: TableVersion,
    pub lakehouse: Arc<Lakehouse>,
    /// The memory that reading a large row of a data file may take. A loaded table has no limit.
    pub row_memory: usize,
    /// The number of commits to this table that got no answer.
    unanswered: usize,
    /// True if a commit has failed and the table has not been reloaded since, so that `version` may be outdated.
    is_stale: bool,
}

impl Table {
    /// Loads a table, or returns `None` if it does not exist.
    pub fn load(lakehouse: &Arc<Lakehouse>, name: &TableName) -> Result<Option<Self>> {
        let Some(version) = lakehouse.catalog.load(name).context(name)? else { return Ok(None) };
        let format = version.metadata.format_version();
        if format != FormatVersion::V2 {
            bail!(Refused, "{name} uses Iceberg format {format}, but the mirror supports only v2");
        }
        lakehouse.status.note_metadata(name, version.metadata_bytes);
        Ok(Some(Self {
            name: name.clone(),
            version,
            lakehouse: lakehouse.clone(),
            row_memory: usize::MAX,
            unanswered: 0,
            is_stale: false,
        }))
    }

    /// Loads a table, after creating it from `new` if it does not exist.
    pub fn load_or_create(
        lakehouse: &Arc<Lakehouse>,
        name: &TableName,
        new: impl FnOnce() -> Result<NewTable>,
    ) -> Result<Self> {
        if let Some(table) = Self::load(lakehouse, name)? {
            return Ok(table);
        }
        let created = lakehouse.catalog.create(name, &new()?).context(format_args!("cannot create {name}"));
        match Self::load(lakehouse, name)? {
            Some(table) => Ok(table),
            None => created.and(Err(Error::new(
                Kind::Unavailable,
                format!("{name} was created, but the catalog does not have it"),
            ))),
        }
    }

    pub fn with_row_memory(self, row_memory: usize) -> Self {
        Self { row_memory, ..self }
    }

    pub fn metadata(&self) -> &TableMetadata {
        &self.version.metadata
    }

    pub fn files(&self) -> &Arc<TableFiles> {
        &self.version.files
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.metadata().properties().get(name).map(String::as_str)
    }

    /// Returns a property as a number, or `None` if it is absent or not a number.
    pub fn numeric_property(&self, name: &str) -> Option<u64> {
        self.property(name)?.parse().ok()
    }

    /// Returns an Arrow schema of the named top-level columns, leaving out those that the table lacks.
    pub fn arrow_schema_of<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<arrow_schema::SchemaRef> {
        let fields = self.metadata().current_schema().as_struct();
        arrow_schema_of(names.filter_map(|name| fields.field_by_name(name)).cloned())
    }

    /// Loads the latest version. Fails with `Conflict` if the table was dropped or replaced.
    pub fn reload(&mut self) -> Result<()> {
        match Self::load(&self.lakehouse, &self.name)? {
            Some(table) if table.metadata().uuid() == self.metadata().uuid() => {
                self.version = table.version;
                self.is_stale = false;
            }
            _ => bail!(Conflict, "{} was dropped or replaced meanwhile", self.name),
        }
        Ok(())
    }

    /// Returns the requirements that the table's UUID and the head of its main branch are unchanged.
    pub fn unchanged_requirements(&self) -> Vec<TableRequirement> {
        let uuid = self.metadata().uuid();
        let snapshot_id = self.metadata().current_snapshot_id();
        vec![
            TableRequirement::UuidMatch { uuid },
            TableRequirement::RefSnapshotIdMatch { r#ref: MAIN_BRANCH.into(), snapshot_id },
        ]
    }
}
