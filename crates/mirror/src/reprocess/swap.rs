//! Adds new rows to a table and removes the older rows of the same records, in one commit.
//!
//! Mirrors may append and merge files meanwhile. Each file is searched once, so a later attempt reads only the new
//! files.

use std::collections::{BTreeSet, HashMap, HashSet};

use coldlog_common::error::{Result, bail};
use iceberg::spec::{DataFile, ManifestContentType, ManifestFile};
use roaring::RoaringTreemap;

use super::{ReprocessScope, record_index::RecordIndex};
use crate::{
    blocking_pool::block_on,
    dead_letter,
    dead_letter::{CAUSE, STAGE, bad_records},
    fingerprint::{Fingerprint, has_lost_fields},
    iceberg::{
        edits::Edits,
        identity,
        identity::{IDENTITY_COLUMNS, Identities},
        layout,
        progress::Progress,
        replace,
        replace::{FileRewrite, StoredDrops},
        table::{SnapshotChange, StoredFile, Table, WrittenFiles, arrow_schema_of},
    },
    rows::transform::VALUE,
    settings::TableRule,
};

const MAX_ATTEMPTS: usize = 20;

/// The kind of table whose rows are replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum SwapTarget {
    Rows,
    DeadLetters,
}

/// Replaces the rows of the indexed records in one table.
pub struct Swap<'a> {
    index: &'a RecordIndex,
    rule: &'a TableRule,
    target: SwapTarget,
    scope: ReprocessScope,
    /// Whether the remaining rows lose the fields that the table drops. A dead-letter row loses all of its bytes.
    pub drops_fields: bool,
    /// Whether other engines' updates and deletes may be undone.
    pub discards_edits: bool,
    /// Whether to add a snapshot even if no row changes.
    pub always_commits: bool,
    /// The value to store as `Edits::last_reprocessing`. None keeps the stored value.
    pub reprocessing_id: Option<u64>,
    /// The `Edits::last_reprocessing` of the dead-letter table when it was read.
    pub finished_id: Option<u64>,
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
    /// The ids of the records that match a row in everything except its contents.
    differing_records: RoaringTreemap,
    /// The file's other rows, once they are rewritten.
    kept: Option<WrittenFiles>,
    /// Whether a row stays although its record is now bad.
    has_rows_of_bad_records: bool,
}

impl<'a> Swap<'a> {
    pub fn new(index: &'a RecordIndex, rule: &'a TableRule, target: SwapTarget, scope: ReprocessScope) -> Self {
        Self {
            index,
            rule,
            target,
            scope,
            drops_fields: false,
            discards_edits: false,
            always_commits: false,
            reprocessing_id: None,
            finished_id: None,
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
            let edits = Edits::of(table);
            let (change, removed) = self.plan(table, edits, &new_rows)?;
            if change.manifests.is_empty() && change.edits == Some(edits) && !self.always_commits {
                return Ok(Some(self.outcome(None)));
            }
            let replaced_at = Progress::of(table)?.replaced_at;
            let mut previous_snapshot = None;
            has_sent_a_commit = true;
            // The closure treats an error as a conflict. The next attempt repeats the same calls and reports the error.
            let is_published = table.publish(change, None, |table, progress| {
                previous_snapshot = table.metadata().current_snapshot_id();
                let has_old_rows = |(path, search): (&String, &FileMatches)| {
                    !search.removed_rows.is_empty() && !removed.contains(path)
                };
                progress.replaced_at == replaced_at
                    && Edits::of(table) == edits
                    && advance(progress).is_ok()
                    && self.search_table(table).is_ok()
                    && !self.searches.iter().any(has_old_rows)
            })?;
            Ok(is_published.then(|| self.outcome(previous_snapshot)))
        };
        let outcome = (0..MAX_ATTEMPTS).find_map(|_| attempt().transpose());
        // Do not delete the new files, because a commit that got no response may still take effect.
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

    /// Returns the edits that the table has after the swap. Fails if the swap may undo one without permission.
    fn edits_after(&self, before: Edits) -> Result<Edits> {
        let is_rebuild = self.scope == ReprocessScope::AllRecords;
        // A retry can undo an edit only if one of its records has or had a row.
        let replaces_rows = self.searches.values().any(|search| !search.records.is_empty());
        let is_unfinished =
            self.target == SwapTarget::Rows && before.last_reprocessing.is_some_and(|id| Some(id) != self.finished_id);
        if !self.discards_edits && (is_rebuild || replaces_rows || before.has_rows_of_bad_records || is_unfinished) {
            before.require_none()?;
        }
        let mut after = if is_rebuild { Edits::default() } else { before };
        after.last_reprocessing = self.reprocessing_id.or(before.last_reprocessing);
        after.recovered_offsets = before.recovered_offsets;
        if let Some(offsets) = self.index.recovered_offsets.filter(|_| self.target == SwapTarget::Rows) {
            after.add_recovered(offsets);
        }
        after.has_rows_of_bad_records |= self.searches.values().any(|search| search.has_rows_of_bad_records);
        Ok(after)
    }

    /// Fails if a record's only candidate rows differ from it in contents. Keeping such a row may duplicate the record,
    /// and removing it may lose another record.
    fn refuse_ambiguous_rows(&self) -> Result<()> {
        let mut ambiguous = RoaringTreemap::new();
        self.searches.values().for_each(|search| ambiguous |= &search.differing_records);
        self.searches.values().for_each(|search| ambiguous -= &search.records);
        if !ambiguous.is_empty() {
            bail!(
                Refused,
                "rows at offsets {} have the timestamp and key of a record, but other contents. They may have been \
                 edited or written with other settings, or they may be the only copies of earlier records at those \
                 offsets. With another engine, save the rows at those offsets and delete them. Then run `coldlog \
                 rebuild --discard-edits`, and insert the saved rows of any records that the table then lacks.",
                self.index.describe(&ambiguous)?
            );
        }
        Ok(())
    }

    /// Returns the change, and the paths of the files that it removes.
    fn plan(
        &mut self,
        table: &Table,
        edits: Edits,
        new_rows: &[WrittenFiles],
    ) -> Result<(SnapshotChange, HashSet<String>)> {
        if replace::has_outdated_files(table)? {
            bail!(Conflict, "the table was rolled back meanwhile, so nothing was changed; run the command again");
        }
        let manifests = self.search_table(table)?;
        let has_delete_files = replace::has_delete_files(table)?;
        let schema = table.metadata().current_schema();
        let mut change = SnapshotChange::new(table);
        change.edits = Some(self.edits_after(edits)?);
        self.refuse_ambiguous_rows()?;
        let mut removed = HashSet::new();
        let mut kept = Vec::new();
        for file in self.manifests.values().flatten() {
            let Some(search) = self.searches.get_mut(file.file_path()) else { continue };
            if search.removed_rows.is_empty() && !self.drops_fields {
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
                    match self.target {
                        _ if !self.drops_fields => {}
                        SwapTarget::Rows => {
                            rewrite.drops = Some(StoredDrops::new(self.rule, layout::unwraps_envelopes(table)))
                        }
                        SwapTarget::DeadLetters => rewrite.change_row = Some(dead_letter::erase_bytes),
                    }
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
        if !self.index.has_any(identity::offset_bounds(table, file)) {
            return Ok(search);
        }
        let is_main = self.target == SwapTarget::Rows;
        let schema = table.metadata().current_schema();
        let has_lost_fields = has_lost_fields(table);
        let columns = if is_main && self.index.has_fingerprints {
            arrow_schema_of(schema.as_struct().fields().iter().cloned())?
        } else {
            let dead_letter_columns = [STAGE, CAUSE, VALUE].into_iter().filter(|_| !is_main);
            table.arrow_schema_of(IDENTITY_COLUMNS.into_iter().chain(dead_letter_columns))?
        };
        StoredFile::of(file).read(table, &columns, |before, rows| {
            for (at, row) in if is_main { Identities::all(&rows)? } else { bad_records::identities(&rows)? } {
                let mut records = self.index.find(&row)?;
                if is_main {
                    // A row with other contents may be the only copy of an earlier record at this offset.
                    let differs = |other: &Fingerprint| {
                        Fingerprint::of_row(self.rule, schema, &rows, at)
                            .is_some_and(|own| own.differs_from(other, has_lost_fields))
                    };
                    let mut differing: Vec<_> =
                        records.extract_if(.., |record| record.fingerprint.as_ref().is_some_and(differs)).collect();
                    // A row that stays may also be the record's own, written with other settings or edited since. A
                    // dead-letter row does not rule that out, because it may be left over from a dropped table.
                    let row_stays = records.iter().all(|record| record.is_bad);
                    differing.retain(|record| row_stays && !self.index.copies.contains(record.id));
                    search.differing_records.extend(differing.iter().filter(|it| !it.is_bad).map(|it| it.id));
                    // A record that is now bad keeps its existing row.
                    search.has_rows_of_bad_records |= records.iter().chain(&differing).any(|record| record.is_bad);
                    records.retain(|record| !record.is_bad);
                }
                if records.is_empty() {
                    continue;
                }
                if is_main {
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
