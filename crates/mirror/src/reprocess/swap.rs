//! Adds new rows to a table and removes the older rows of the same records, in one commit.
//!
//! Mirrors may append and merge files meanwhile. Each file is searched once, so a later attempt reads only the new
//! files.

use std::collections::{BTreeSet, HashMap, HashSet};

use arrow_array::RecordBatch;
use coldlog_common::error::{Result, bail};
use iceberg::spec::{DataFile, ManifestContentType, ManifestFile};
use roaring::RoaringTreemap;

use super::{bad_records, record_index::RecordIndex};
use crate::{
    blocking_pool::block_on,
    dead_letter::{CAUSE, STAGE},
    iceberg::{
        identity,
        identity::{IDENTITY_COLUMNS, Identities, Identity},
        layout,
        progress::Progress,
        replace,
        replace::{FileRewrite, StoredDrops},
        table::{SnapshotChange, StoredFile, Table, WrittenFiles},
    },
    settings::TableRule,
};

const MAX_ATTEMPTS: usize = 20;

/// The kind of table whose rows are replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum SwapTarget {
    /// The main table. With `drops_fields`, the remaining rows lose the fields that the rule drops.
    Rows {
        drops_fields: bool,
    },
    DeadLetters,
}

/// Replaces the rows of the indexed records in one table.
pub struct Swap<'a> {
    index: &'a RecordIndex,
    rule: &'a TableRule,
    target: SwapTarget,
    /// Whether to add a snapshot even if no row changes.
    pub always_commits: bool,
    /// The search results, by the path of the data file.
    searches: HashMap<String, FileMatches>,
    /// The live data files, by the path of their manifest.
    manifests: HashMap<String, Vec<DataFile>>,
    unresolved_drops: BTreeSet<String>,
}

/// The result of a committed swap.
pub struct SwapOutcome {
    pub unresolved_drops: BTreeSet<String>,
    pub kept_rows: u64,
    pub previous_snapshot: Option<i64>,
}

/// The rows to replace in one data file.
#[derive(Default)]
struct FileMatches {
    /// The positions of the rows to remove.
    removed_rows: RoaringTreemap,
    /// The ids of their records.
    records: RoaringTreemap,
    /// The file's other rows, once they are rewritten.
    kept: Option<WrittenFiles>,
}

impl<'a> Swap<'a> {
    pub fn new(index: &'a RecordIndex, rule: &'a TableRule, target: SwapTarget) -> Self {
        Self {
            index,
            rule,
            target,
            always_commits: false,
            searches: HashMap::new(),
            manifests: HashMap::new(),
            unresolved_drops: BTreeSet::new(),
        }
    }

    /// Commits the swap, and retries after conflicts. `advance` updates the table's progress before each attempt, and
    /// an error from it ends the swap.
    pub fn commit(
        mut self,
        table: &mut Table,
        mut new_rows: Vec<WrittenFiles>,
        advance: impl Fn(&mut Progress) -> Result<()>,
    ) -> Result<SwapOutcome> {
        check_present(table, &new_rows)?;
        let mut has_sent_a_commit = false;
        let mut attempt = || {
            table.reload()?;
            advance(&mut Progress::of(table)?)?;
            new_rows = replace::with_current_columns(table, self.rule, std::mem::take(&mut new_rows))?;
            let (change, removed) = self.plan(table, &new_rows)?;
            if change.manifests.is_empty() && !self.always_commits {
                return Ok(Some(self.outcome(None)));
            }
            let replaced_at = Progress::of(table)?.replaced_at;
            let mut previous_snapshot = None;
            has_sent_a_commit = true;
            // Any failure here recurs at the start of the next attempt, which reports it.
            let is_published = table.publish(change, None, |table, progress| {
                previous_snapshot = table.metadata().current_snapshot_id();
                let has_old_rows = |(path, search): (&String, &FileMatches)| {
                    !search.removed_rows.is_empty() && !removed.contains(path)
                };
                progress.replaced_at == replaced_at
                    && advance(progress).is_ok()
                    && self.search_table(table).is_ok()
                    && !self.searches.iter().any(has_old_rows)
            })?;
            Ok(is_published.then(|| self.outcome(previous_snapshot)))
        };
        let outcome = (0..MAX_ATTEMPTS).find_map(|_| attempt().transpose());
        // A commit that got no answer may still take effect.
        if has_sent_a_commit {
            let kept = self.searches.into_values().filter_map(|search| search.kept);
            new_rows.into_iter().chain(kept).for_each(|written| written.uncommitted.keep());
        }
        outcome.unwrap_or_else(|| {
            bail!(Conflict, "other writers kept changing the table; pause its mirrors, and try again")
        })
    }

    fn outcome(&self, previous_snapshot: Option<i64>) -> SwapOutcome {
        let all: u64 = self.manifests.values().flatten().map(DataFile::record_count).sum();
        let removed: u64 = self.searches.values().map(|search| search.removed_rows.len()).sum();
        SwapOutcome { unresolved_drops: self.unresolved_drops.clone(), kept_rows: all - removed, previous_snapshot }
    }

    /// Returns the change, and the paths of the files that it removes.
    fn plan(&mut self, table: &Table, new_rows: &[WrittenFiles]) -> Result<(SnapshotChange, HashSet<String>)> {
        if replace::has_outdated_files(table)? {
            bail!(Conflict, "the table was rolled back meanwhile, so nothing was changed; run the command again");
        }
        let manifests = self.search_table(table)?;
        let drops_fields = self.target == SwapTarget::Rows { drops_fields: true };
        let has_delete_files = replace::has_delete_files(table)?;
        let schema = table.metadata().current_schema();
        let mut change = SnapshotChange::new(table);
        let mut removed = HashSet::new();
        let mut kept = Vec::new();
        for file in self.manifests.values().flatten() {
            let Some(search) = self.searches.get_mut(file.file_path()) else { continue };
            if search.removed_rows.is_empty() && !drops_fields {
                continue;
            }
            removed.insert(file.file_path().to_owned());
            if search.removed_rows.len() < file.record_count() {
                if has_delete_files {
                    replace::refuse_delete_files(table)?;
                }
                if search.kept.is_none() {
                    let mut rewrite = FileRewrite::new(self.rule, schema, schema);
                    rewrite.removed_rows = Some(&search.removed_rows);
                    rewrite.drops = drops_fields.then(|| StoredDrops::new(self.rule, layout::unwraps_envelopes(table)));
                    search.kept = Some(rewrite.run(table, &StoredFile::of(file))?);
                    self.unresolved_drops.extend(rewrite.drops.into_iter().flat_map(|drops| drops.unresolved));
                }
                kept.extend(search.kept.as_ref().map(|written| written.without_ownership(table)));
            }
        }
        let loses_files = |manifest_file: &&ManifestFile| {
            self.manifests
                .get(&manifest_file.manifest_path)
                .into_iter()
                .flatten()
                .any(|it| removed.contains(it.file_path()))
        };
        let affected: Vec<&ManifestFile> = manifests.iter().filter(loses_files).collect();
        change.replace(table, &affected, &|path| removed.contains(path))?;
        change.is_overwrite = !removed.is_empty();
        change.add_all(table, new_rows.iter().map(|written| written.without_ownership(table)).chain(kept))?;
        Ok((change, removed))
    }

    /// Searches the files that are new since the last call, and forgets those that are gone. Returns the manifests.
    fn search_table(&mut self, table: &Table) -> Result<Vec<ManifestFile>> {
        let mut manifests = table.current_manifests()?;
        manifests.retain(|manifest_file| manifest_file.content == ManifestContentType::Data);
        let mut known = std::mem::take(&mut self.manifests);
        for manifest_file in &manifests {
            let files = match known.remove(&manifest_file.manifest_path) {
                Some(files) => files,
                None => table.live_files(manifest_file)?,
            };
            self.manifests.insert(manifest_file.manifest_path.clone(), files);
        }
        let live: HashSet<&str> = self.manifests.values().flatten().map(DataFile::file_path).collect();
        self.searches.retain(|path, _| live.contains(&**path));
        let mut matched = RoaringTreemap::new();
        self.searches.values().for_each(|search| matched |= &search.records);
        for file in self.manifests.values().flatten() {
            if !self.searches.contains_key(file.file_path()) {
                let search = self.search_file(table, file, &mut matched)?;
                self.searches.insert(file.file_path().into(), search);
            }
        }
        Ok(manifests)
    }

    /// Finds the rows to replace in one file. `matched` holds the records whose older row has already been found.
    fn search_file(&self, table: &Table, file: &DataFile, matched: &mut RoaringTreemap) -> Result<FileMatches> {
        let mut search = FileMatches::default();
        if !self.index.has_any(identity::offset_bounds(table, file))? {
            return Ok(search);
        }
        let dead_letter_columns = [STAGE, CAUSE].into_iter().filter(|_| self.target == SwapTarget::DeadLetters);
        let schema = table.arrow_schema_of(IDENTITY_COLUMNS.into_iter().chain(dead_letter_columns))?;
        StoredFile::of(file).read(table, &schema, |before, rows| {
            for (at, row) in self.identities(&rows)? {
                let mut records = self.index.find(&row)?;
                // A record that is now bad keeps its existing row.
                records.retain(|record| !record.is_bad || self.target == SwapTarget::DeadLetters);
                if records.is_empty() {
                    continue;
                }
                if self.target != SwapTarget::DeadLetters {
                    let Some(record) = records.iter().find(|record| matched.insert(record.id)) else {
                        bail!(
                            Refused,
                            "the table has several rows for offset {} of {}-{} with one timestamp and key, and one of \
                             them may be the only copy of another record; delete the extra rows with another engine, \
                             or mirror into a new table",
                            row.offset,
                            row.topic,
                            row.partition
                        );
                    };
                    search.records.insert(record.id);
                }
                search.removed_rows.insert(before + at as u64);
            }
            Ok(())
        })?;
        Ok(search)
    }

    fn identities<'r>(&self, rows: &'r RecordBatch) -> Result<Vec<(usize, Identity<'r>)>> {
        if self.target == SwapTarget::DeadLetters {
            return Ok(bad_records::in_batch(rows)?.map(|(at, record)| (at, record.identity)).collect());
        }
        let identities = Identities::of(rows)?;
        Ok((0..rows.num_rows()).filter_map(|at| Some((at, identities.get(at)?))).collect())
    }
}

/// Checks that the new files still exist. A rebuild can outlast the grace period after which uncommitted files are
/// deleted as orphans.
fn check_present(table: &Table, new_rows: &[WrittenFiles]) -> Result<()> {
    let files = table.files();
    for path in new_rows.iter().flat_map(|written| &written.files).map(DataFile::file_path) {
        if block_on(files.store()?.status_if_exists(files.key(path)?))?.is_none() {
            bail!(Conflict, "the new file {path} was deleted; run the command again, and delete no orphans meanwhile");
        }
    }
    Ok(())
}
