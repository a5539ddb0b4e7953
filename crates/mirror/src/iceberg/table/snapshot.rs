//! Builds a snapshot for the main branch, with the mirror's progress in the same commit.

use std::collections::{HashMap, HashSet};

use coldlog_common::{error::Result, runtime};
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{
        DataContentType, DataFile, MAIN_BRANCH, ManifestContentType, ManifestFile, Operation, Schema, SchemaRef,
        Snapshot, SnapshotReference, SnapshotRetention, Summary, TableMetadata,
    },
};

use super::{Table, WrittenFiles};
use crate::{
    iceberg::{
        catalog::{CommitProposal, files::UncommittedFiles},
        edits::Edits,
        progress::Progress,
    },
    library_errors::iceberg_error,
};

const MAX_FILES_PER_MANIFEST: usize = 2000;

/// The files that a new snapshot adds and removes, and any schema change that goes with it.
pub struct SnapshotChange {
    pub snapshot_id: i64,
    pub manifests: Vec<ManifestFile>,
    /// The paths of the manifests that the new `manifests` replace.
    pub replaced: HashSet<String>,
    /// Whether the change may remove rows. Otherwise, the new files hold the same rows as those that they replace.
    pub is_overwrite: bool,
    /// The edits to store, if they differ from those that the table has.
    pub edits: Option<Edits>,
    /// The table's schema from this snapshot on.
    pub schema: SchemaRef,
    /// The updates to the schema and properties that are committed with the snapshot.
    metadata_updates: Vec<TableUpdate>,
    pub uncommitted: UncommittedFiles,
    pub removed: FileTotals,
    added: FileTotals,
    /// The table's last sequence number when this change was created.
    base_sequence_number: i64,
}

/// The totals of the files that a snapshot adds, or of those that it removes.
#[derive(Default)]
pub struct FileTotals {
    bytes: u64,
    data_files: u64,
    records: u64,
    delete_files: u64,
    position_deletes: u64,
    equality_deletes: u64,
}

/// One figure of a snapshot's summary, with the names of its three properties.
struct SummaryFigure {
    value: fn(&FileTotals) -> u64,
    total: &'static str,
    added: &'static str,
    removed: &'static str,
}

const SUMMARY_FIGURES: [SummaryFigure; 6] = [
    SummaryFigure {
        value: |totals| totals.bytes,
        total: "total-files-size",
        added: "added-files-size",
        removed: "removed-files-size",
    },
    SummaryFigure {
        value: |totals| totals.data_files,
        total: "total-data-files",
        added: "added-data-files",
        removed: "deleted-data-files",
    },
    SummaryFigure {
        value: |totals| totals.records,
        total: "total-records",
        added: "added-records",
        removed: "deleted-records",
    },
    SummaryFigure {
        value: |totals| totals.delete_files,
        total: "total-delete-files",
        added: "added-delete-files",
        removed: "removed-delete-files",
    },
    SummaryFigure {
        value: |totals| totals.position_deletes,
        total: "total-position-deletes",
        added: "added-position-deletes",
        removed: "removed-position-deletes",
    },
    SummaryFigure {
        value: |totals| totals.equality_deletes,
        total: "total-equality-deletes",
        added: "added-equality-deletes",
        removed: "removed-equality-deletes",
    },
];

impl FileTotals {
    pub fn count(&mut self, file: &DataFile) {
        let (files, records) = match file.content_type() {
            DataContentType::Data => (&mut self.data_files, &mut self.records),
            DataContentType::PositionDeletes => (&mut self.delete_files, &mut self.position_deletes),
            DataContentType::EqualityDeletes => (&mut self.delete_files, &mut self.equality_deletes),
        };
        *files += 1;
        *records += file.record_count();
        self.bytes += file.file_size_in_bytes();
    }
}

impl SnapshotChange {
    pub fn new(table: &Table) -> Self {
        Self {
            snapshot_id: (runtime::random() >> 1) as i64,
            manifests: Vec::new(),
            replaced: HashSet::new(),
            is_overwrite: false,
            edits: None,
            schema: table.metadata().current_schema().clone(),
            metadata_updates: Vec::new(),
            uncommitted: UncommittedFiles::new(table.files()),
            removed: FileTotals::default(),
            added: FileTotals::default(),
            base_sequence_number: table.metadata().last_sequence_number(),
        }
    }

    /// Changes the schema in the same commit. Call this before adding files, and commit with `publish_together`, since
    /// such a change cannot be rebased.
    pub fn set_schema(&mut self, table: &Table, schema: Schema) -> Result<()> {
        if schema.as_struct() != self.schema.as_struct() {
            let built = TableMetadata::clone(table.metadata())
                .into_builder(None)
                .add_current_schema(schema)
                .map_err(iceberg_error)?
                .build()
                .map_err(iceberg_error)?;
            self.schema = built.metadata.current_schema().clone();
            self.metadata_updates = built.changes;
        }
        Ok(())
    }

    /// Sets a table property in the same commit. Call this after `set_schema`.
    pub fn set_property(&mut self, name: &str, value: String) {
        self.metadata_updates.push(TableUpdate::SetProperties { updates: [(name.into(), value)].into() });
    }

    /// Adds the files in one new manifest.
    pub fn add(&mut self, table: &Table, written: WrittenFiles) -> Result<()> {
        if !written.files.is_empty() {
            written.files.iter().for_each(|file| self.added.count(file));
            self.manifests.push(written.write_manifest(table, Some(self.snapshot_id), &mut self.uncommitted)?);
        }
        Ok(())
    }

    /// Adds many sets of files in few manifests.
    pub fn add_all(&mut self, table: &Table, all: impl Iterator<Item = WrittenFiles>) -> Result<()> {
        let mut open = None::<WrittenFiles>;
        for mut next in all {
            let can_merge = |open: &WrittenFiles| {
                open.files.len() < MAX_FILES_PER_MANIFEST && (&open.schema, &open.spec) == (&next.schema, &next.spec)
            };
            if let Some(open) = open.as_mut().filter(|open| can_merge(open)) {
                open.files.append(&mut next.files);
                open.uncommitted.absorb(next.uncommitted);
            } else if let Some(full) = open.replace(next) {
                self.add(table, full)?;
            }
        }
        open.map_or(Ok(()), |last| self.add(table, last))
    }

    /// Returns true if the change can be committed on top of the `current` manifests. A plain append always can.
    /// Otherwise, the manifests that it replaces must still be current, and no delete files may have been added since.
    pub(super) fn can_rebase_onto(&self, current: &[ManifestFile]) -> bool {
        let has_new_deletes = |manifest_file: &ManifestFile| {
            manifest_file.content == ManifestContentType::Deletes
                && manifest_file.sequence_number > self.base_sequence_number
        };
        let still_there =
            current.iter().filter(|manifest_file| self.replaced.contains(&manifest_file.manifest_path)).count();
        self.replaced.is_empty() || still_there == self.replaced.len() && !current.iter().any(has_new_deletes)
    }

    fn summary(&self, parent: Option<&Snapshot>, mut properties: HashMap<String, String>) -> Summary {
        for SummaryFigure { value, total, added, removed } in SUMMARY_FIGURES {
            let added_count = value(&self.added);
            let removed_count = value(&self.removed);
            let before =
                parent.map_or(Some(0), |parent| parent.summary().additional_properties.get(total)?.parse::<u64>().ok());
            let after = before.and_then(|before| before.checked_add(added_count)?.checked_sub(removed_count));
            let counts = [
                (total, after),
                (added, Some(added_count).filter(|n| *n > 0)),
                (removed, Some(removed_count).filter(|n| *n > 0)),
            ];
            properties.extend(counts.into_iter().filter_map(|(name, count)| Some((name.into(), count?.to_string()))));
        }
        let operation = match () {
            () if self.is_overwrite => Operation::Overwrite,
            () if self.replaced.is_empty() => Operation::Append,
            () => Operation::Replace,
        };
        Summary { operation, additional_properties: properties }
    }
}

impl Table {
    /// Writes the manifest list, and returns the proposal that adds the snapshot with its progress.
    pub(super) fn proposal(
        &self,
        change: &SnapshotChange,
        current: Vec<ManifestFile>,
        mut progress: Progress,
        uncommitted: &mut UncommittedFiles,
    ) -> Result<CommitProposal> {
        let metadata = self.metadata();
        let snapshot_id = change.snapshot_id;
        progress.commit = metadata.next_sequence_number();
        let edits = change.edits.unwrap_or_else(|| Edits::of(self)).property(progress.commit);
        let mut progress = progress.properties();
        progress.extend([edits]);
        let has_metadata_updates = !change.metadata_updates.is_empty();
        let kept = current.into_iter().filter(|manifest_file| !change.replaced.contains(&manifest_file.manifest_path));
        let list = self.write_manifest_list(uncommitted, snapshot_id, change.manifests.iter().cloned().chain(kept))?;
        let snapshot = Snapshot::builder()
            .with_snapshot_id(snapshot_id)
            .with_parent_snapshot_id(metadata.current_snapshot_id())
            .with_sequence_number(metadata.next_sequence_number())
            .with_timestamp_ms(runtime::now_ms().max(metadata.last_updated_ms()))
            .with_manifest_list(list)
            .with_schema_id(if has_metadata_updates { change.schema.schema_id() } else { metadata.current_schema_id() })
            .with_summary(change.summary(metadata.current_snapshot().map(|parent| &**parent), progress.clone()))
            .build();
        let reference = self.main_branch_at(snapshot_id);
        let updates = vec![
            TableUpdate::AddSnapshot { snapshot },
            TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference },
            TableUpdate::SetProperties { updates: progress },
        ];
        let mut requirements = self.unchanged_requirements();
        if has_metadata_updates {
            requirements.extend([
                TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
                TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: metadata.last_column_id() },
            ]);
        }
        Ok(CommitProposal::new(requirements, [change.metadata_updates.clone(), updates].concat()))
    }

    /// Returns a reference that moves the main branch to a snapshot and keeps its retention settings.
    pub fn main_branch_at(&self, snapshot_id: i64) -> SnapshotReference {
        let retention = self.version.refs.get(MAIN_BRANCH).map(|main| main.retention.clone());
        SnapshotReference { snapshot_id, retention: retention.unwrap_or(SnapshotRetention::branch(None, None, None)) }
    }

    /// Returns the current snapshot and its unexpired ancestors, newest first.
    pub fn ancestry(&self) -> impl Iterator<Item = &Snapshot> {
        self.ancestry_of(self.metadata().current_snapshot_id())
    }

    /// Returns a snapshot and its unexpired ancestors, newest first.
    pub fn ancestry_of(&self, id: Option<i64>) -> impl Iterator<Item = &Snapshot> {
        let find = |id: Option<i64>| self.metadata().snapshot_by_id(id?).map(|snapshot| &**snapshot);
        std::iter::successors(find(id), move |child| find(child.parent_snapshot_id()))
            .take(self.metadata().snapshots().len())
    }
}
