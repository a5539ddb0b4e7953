//! Adds a snapshot to the main branch, once or not at all, with the mirror's progress in the same commit.

use std::collections::{HashMap, HashSet};

use coldlog_common::{error::Result, runtime};
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{
        DataContentType, DataFile, MAIN_BRANCH, ManifestContentType, ManifestFile, Operation, Schema, SchemaRef,
        Snapshot, SnapshotReference, SnapshotRetention, Summary, TableMetadata,
    },
};

use super::{Litter, Table, Written};
use crate::{catalog::Proposal, library_errors::iceberg_error, progress::Progress};

const MANIFEST_FILES: usize = 2000;

pub struct Change {
    pub snapshot_id: i64,
    pub manifests: Vec<ManifestFile>,
    /// The paths of the manifests that those take the place of.
    pub replaced: HashSet<String>,
    /// Whether it may take rows out of the table. Otherwise, what it replaces holds the same rows.
    pub is_overwrite: bool,
    /// The table's schema from this snapshot on, and the updates that make it so.
    pub schema: SchemaRef,
    reshaping: Vec<TableUpdate>,
    pub litter: Litter,
    pub removed: Counts,
    added: Counts,
    /// The last sequence number when it was begun.
    since: i64,
}

/// In the order of `COUNTED`.
#[derive(Default)]
pub struct Counts([u64; 6]);

const COUNTED: [[&str; 3]; 6] = [
    ["total-files-size", "added-files-size", "removed-files-size"],
    ["total-data-files", "added-data-files", "deleted-data-files"],
    ["total-records", "added-records", "deleted-records"],
    ["total-delete-files", "added-delete-files", "removed-delete-files"],
    ["total-position-deletes", "added-position-deletes", "removed-position-deletes"],
    ["total-equality-deletes", "added-equality-deletes", "removed-equality-deletes"],
];

impl Counts {
    pub fn count(&mut self, file: &DataFile) {
        let (files, records) = match file.content_type() {
            DataContentType::Data => (1, 2),
            DataContentType::PositionDeletes => (3, 4),
            DataContentType::EqualityDeletes => (3, 5),
        };
        self.0[0] += file.file_size_in_bytes();
        self.0[files] += 1;
        self.0[records] += file.record_count();
    }
}

impl Change {
    pub fn new(table: &Table) -> Self {
        Self {
            snapshot_id: (runtime::random() >> 1) as i64,
            manifests: Vec::new(),
            replaced: HashSet::new(),
            is_overwrite: false,
            schema: table.metadata().current_schema().clone(),
            reshaping: Vec::new(),
            litter: Litter::new(table.files()),
            removed: Counts::default(),
            added: Counts::default(),
            since: table.metadata().last_sequence_number(),
        }
    }

    /// Before any files are added. Only `publish_together` takes such a change, since it is never rebased.
    pub fn reshape(&mut self, table: &Table, schema: Schema) -> Result<()> {
        if schema.as_struct() != self.schema.as_struct() {
            let built = TableMetadata::clone(table.metadata())
                .into_builder(None)
                .add_current_schema(schema)
                .map_err(iceberg_error)?
                .build()
                .map_err(iceberg_error)?;
            (self.schema, self.reshaping) = (built.metadata.current_schema().clone(), built.changes);
        }
        Ok(())
    }

    /// After `reshape`. Sets a table property in the same commit.
    pub fn set_property(&mut self, name: &str, value: String) {
        self.reshaping.push(TableUpdate::SetProperties { updates: [(name.into(), value)].into() });
    }

    pub fn add(&mut self, table: &Table, written: Written) -> Result<()> {
        if !written.files.is_empty() {
            written.files.iter().for_each(|file| self.added.count(file));
            self.manifests.push(written.list(table, Some(self.snapshot_id), &mut self.litter)?);
        }
        Ok(())
    }

    /// Adds many sets of files in few manifests.
    pub fn add_all(&mut self, table: &Table, all: impl Iterator<Item = Written>) -> Result<()> {
        let mut open = None::<Written>;
        for mut next in all {
            let joins = |open: &Written| {
                open.files.len() < MANIFEST_FILES && (&open.schema, &open.spec) == (&next.schema, &next.spec)
            };
            if let Some(open) = open.as_mut().filter(|open| joins(open)) {
                open.files.append(&mut next.files);
                open.litter.absorb(next.litter);
            } else if let Some(full) = open.replace(next) {
                self.add(table, full)?;
            }
        }
        open.map_or(Ok(()), |last| self.add(table, last))
    }

    /// Whether the files that it rewrote are still there, with no row of theirs deleted since.
    fn fits(&self, current: &[ManifestFile]) -> bool {
        let has_new_deletes = |listed: &ManifestFile| {
            listed.content == ManifestContentType::Deletes && listed.sequence_number > self.since
        };
        let still_there = current.iter().filter(|listed| self.replaced.contains(&listed.manifest_path)).count();
        self.replaced.is_empty() || still_there == self.replaced.len() && !current.iter().any(has_new_deletes)
    }

    fn summary(&self, parent: Option<&Snapshot>, mut properties: HashMap<String, String>) -> Summary {
        for (at, [total, added, removed]) in COUNTED.into_iter().enumerate() {
            let [more, fewer] = [&self.added, &self.removed].map(|counts| counts.0[at]);
            let before =
                parent.map_or(Some(0), |parent| parent.summary().additional_properties.get(total)?.parse::<u64>().ok());
            let after = before.and_then(|before| before.checked_add(more)?.checked_sub(fewer));
            let counts =
                [(total, after), (added, Some(more).filter(|n| *n > 0)), (removed, Some(fewer).filter(|n| *n > 0))];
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
    /// `advance` is given the table's progress before each try, and says whether the change is still wanted.
    /// `attached` are files elsewhere that the new progress names. False means that the change was given up.
    pub fn publish(
        &mut self,
        change: Change,
        attached: Option<Litter>,
        mut advance: impl FnMut(&Self, &mut Progress) -> bool,
    ) -> Result<bool> {
        let id = change.snapshot_id;
        let unanswered = self.unanswered;
        let mut parents = Vec::new();
        let mut lists = Vec::<Litter>::new();
        let mut is_given_up = false;
        let outcome = self.commit(|table| {
            if table.metadata().snapshot_by_id(id).is_some() {
                return Ok(None);
            }
            let mut progress = Progress::of(table)?;
            let current = table.current_manifests()?;
            is_given_up = !change.fits(&current) || !advance(table, &mut progress);
            if is_given_up {
                return Ok(None);
            }
            let mut litter = Litter::new(table.files());
            let proposal = table.proposal(&change, current, progress, &mut litter)?;
            parents.push(table.metadata().current_snapshot_id());
            lists.push(litter);
            Ok(Some(proposal))
        });
        let lost =
            |parent: &Option<i64>| self.unanswered == unanswered && !self.is_stale && self.rules_out(id, *parent);
        lists.into_iter().zip(&parents).filter(|(_, parent)| !lost(parent)).for_each(|(list, _)| list.keep());
        if !parents.iter().all(lost) {
            [change.litter].into_iter().chain(attached).for_each(Litter::keep);
        }
        outcome.map(|()| !is_given_up)
    }

    /// A try is dead only if it was refused, and its place is seen to be empty or another's. Its own absence proves
    /// nothing, since it may have expired, or be on its way yet.
    pub(super) fn rules_out(&self, id: i64, parent: Option<i64>) -> bool {
        // Nessie leaves out every snapshot's parent, so only its number shows that a snapshot was the first.
        let is_in_place = |other: &Snapshot| {
            other.parent_snapshot_id() == parent && (parent.is_some() || other.sequence_number() == 1)
        };
        let is_rival = |other: &Snapshot| is_in_place(other) && other.snapshot_id() != id;
        self.metadata().current_snapshot_id() == parent || self.ancestry().any(is_rival)
    }

    pub(super) fn proposal(
        &self,
        change: &Change,
        current: Vec<ManifestFile>,
        mut progress: Progress,
        litter: &mut Litter,
    ) -> Result<Proposal> {
        let metadata = self.metadata();
        let snapshot_id = change.snapshot_id;
        progress.commit = metadata.next_sequence_number();
        let progress = progress.properties();
        let is_reshaping = !change.reshaping.is_empty();
        let kept = current.into_iter().filter(|listed| !change.replaced.contains(&listed.manifest_path));
        let list = self.write_list(litter, snapshot_id, change.manifests.iter().cloned().chain(kept))?;
        let snapshot = Snapshot::builder()
            .with_snapshot_id(snapshot_id)
            .with_parent_snapshot_id(metadata.current_snapshot_id())
            .with_sequence_number(metadata.next_sequence_number())
            .with_timestamp_ms(runtime::now_ms().max(metadata.last_updated_ms()))
            .with_manifest_list(list)
            .with_schema_id(if is_reshaping { change.schema.schema_id() } else { metadata.current_schema_id() })
            .with_summary(change.summary(metadata.current_snapshot().map(|parent| &**parent), progress.clone()))
            .build();
        let reference = self.main_branch_at(snapshot_id);
        let updates = vec![
            TableUpdate::AddSnapshot { snapshot },
            TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.into(), reference },
            TableUpdate::SetProperties { updates: progress },
        ];
        let mut requirements = self.fence();
        if is_reshaping {
            requirements.extend([
                TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
                TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: metadata.last_column_id() },
            ]);
        }
        Ok(Proposal::new(requirements, [change.reshaping.clone(), updates].concat()))
    }

    pub fn main_branch_at(&self, snapshot_id: i64) -> SnapshotReference {
        let retention = self.version.refs.get(MAIN_BRANCH).map(|main| main.retention.clone());
        SnapshotReference { snapshot_id, retention: retention.unwrap_or(SnapshotRetention::branch(None, None, None)) }
    }

    /// From the current snapshot back, as far as they are kept.
    pub fn ancestry(&self) -> impl Iterator<Item = &Snapshot> {
        self.ancestry_of(self.metadata().current_snapshot_id())
    }

    pub fn ancestry_of(&self, id: Option<i64>) -> impl Iterator<Item = &Snapshot> {
        let find = |id: Option<i64>| self.metadata().snapshot_by_id(id?).map(|snapshot| &**snapshot);
        std::iter::successors(find(id), move |child| find(child.parent_snapshot_id()))
            .take(self.metadata().snapshots().len())
    }
}
