//! An Iceberg table, and how it is changed.
//!
//! The iceberg crate's own commit rebases on whatever it finds, which can add the same records twice. Here each try
//! is made from the table as it stands, and after any failure the table is read again before anything else is done.

mod bounds;
mod deletes;
mod files;
mod manifests;
mod reader;
mod rewrite;
mod snapshot;
mod splitter;
mod together;
mod writer;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use coldlog_common::error::{Context, Error, Kind, Result, bail};
pub use deletes::{Contents, DeleteWriter};
pub use files::{Files, Litter, Properties, Vendor, Warehouse};
use iceberg::{
    TableRequirement,
    spec::{FormatVersion, MAIN_BRANCH, TableMetadata},
};
pub use manifests::Manifest;
pub use reader::{Stored, arrow_schema_of};
pub use rewrite::MANIFEST_BYTES;
pub use snapshot::Change;
pub use together::{Published, Step, publish_together};
pub use writer::{Writer, Written, is_own_file};

use super::catalog::{Commit, Lake, NewTable, Proposal, TableName, Version};

const RETRIES: usize = 20;
/// A catalog that does not answer gets fewer than one that is contended.
const MOST_UNANSWERED: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Table {
    pub name: TableName,
    pub version: Version,
    pub lake: Arc<Lake>,
    /// How many of its commits got no answer.
    unanswered: usize,
    /// Whether a commit has been sent since `version` was read.
    is_stale: bool,
}

impl Table {
    pub fn load(lake: &Arc<Lake>, name: &TableName) -> Result<Option<Self>> {
        let Some(version) = lake.catalog.load(name).context(name)? else { return Ok(None) };
        let format = version.metadata.format_version();
        if format != FormatVersion::V2 {
            bail!(Refused, "{name} has Iceberg's format {format}, and the mirror works with v2 only");
        }
        lake.board.note_metadata(name, version.metadata_bytes);
        Ok(Some(Self { name: name.clone(), version, lake: lake.clone(), unanswered: 0, is_stale: false }))
    }

    pub fn load_or_create(lake: &Arc<Lake>, name: &TableName, new: impl FnOnce() -> Result<NewTable>) -> Result<Self> {
        if let Some(table) = Self::load(lake, name)? {
            return Ok(table);
        }
        let created = lake.catalog.create(name, &new()?).context(format_args!("cannot create {name}"));
        match Self::load(lake, name)? {
            Some(table) => Ok(table),
            None => created.and(Err(Error::new(Kind::Unavailable, format!("{name} was created, and is gone again")))),
        }
    }

    pub fn metadata(&self) -> &TableMetadata {
        &self.version.metadata
    }

    pub fn files(&self) -> &Arc<Files> {
        &self.version.files
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.metadata().properties().get(name).map(String::as_str)
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.property(name)?.parse().ok()
    }

    /// For reading those of these top-level columns that it has.
    pub fn arrow_schema_of<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<arrow_schema::SchemaRef> {
        let fields = self.metadata().current_schema().as_struct();
        arrow_schema_of(names.filter_map(|name| fields.field_by_name(name)).cloned())
    }

    pub fn reload(&mut self) -> Result<()> {
        match Self::load(&self.lake, &self.name)? {
            Some(table) if table.metadata().uuid() == self.metadata().uuid() => {
                (self.version, self.is_stale) = (table.version, false)
            }
            _ => bail!(Conflict, "{} was dropped or replaced meanwhile", self.name),
        }
        Ok(())
    }

    /// Holds while no snapshot is added to the main branch, or taken off it.
    pub fn fence(&self) -> Vec<TableRequirement> {
        let uuid = self.metadata().uuid();
        let snapshot_id = self.metadata().current_snapshot_id();
        vec![
            TableRequirement::UuidMatch { uuid },
            TableRequirement::RefSnapshotIdMatch { r#ref: MAIN_BRANCH.into(), snapshot_id },
        ]
    }

    fn commit_of<'a>(&'a self, proposal: &'a Proposal) -> Commit<'a> {
        Commit { name: &self.name, base: &self.version, proposal }
    }

    fn adopt(&mut self, version: Version) {
        self.lake.board.note_metadata(&self.name, version.metadata_bytes);
        self.version = version;
    }

    /// `propose` sees the table as it stands, where an earlier proposal may have taken effect after all, and gives
    /// none if there is nothing more to do.
    pub fn commit(&mut self, mut propose: impl FnMut(&Self) -> Result<Option<Proposal>>) -> Result<()> {
        let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE);
        let mut pauses = pauses.with_max_times(RETRIES).with_jitter().build();
        let mut again = None;
        let most_unanswered = self.unanswered + MOST_UNANSWERED;
        loop {
            let Some(proposal) = again.take().map_or_else(|| propose(self), |same| Ok(Some(same)))? else {
                return Ok(());
            };
            let began = Instant::now();
            let outcome = self.lake.catalog.commit(&[self.commit_of(&proposal)]);
            self.lake.board.note_commit(&self.name, began.elapsed(), outcome.as_ref().err());
            let error = match outcome {
                Ok(versions) => {
                    versions.into_iter().for_each(|version| self.adopt(version));
                    return Ok(());
                }
                Err(error) => error.context(format_args!("cannot commit to {}", self.name)),
            };
            (self.unanswered, self.is_stale) = (self.unanswered + usize::from(error.is_transient()), true);
            std::thread::sleep(pauses.next().ok_or_else(|| error.clone())?);
            let before = (self.version.metadata_file.clone(), self.metadata().last_updated_ms());
            self.reload()?;
            // Some catalogs answer a stale commit with 400, so any refusal counts as a conflict if the table has moved.
            if before == (self.version.metadata_file.clone(), self.metadata().last_updated_ms()) {
                match error.kind {
                    Kind::Conflict => {}
                    _ if error.is_transient() && self.unanswered < most_unanswered => again = Some(proposal),
                    _ => return Err(error),
                }
            }
        }
    }
}
