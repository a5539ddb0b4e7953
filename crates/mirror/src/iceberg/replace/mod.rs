//! Replaces columns with columns of another type, and converts every row, in one commit.
//!
//! Every data file is rewritten. Readers see the old table until the commit, and a crash leaves only orphan files. A
//! mirror that has meanwhile written rows to a replaced column abandons its commit cycle (see `Sink::commit`).

mod file_rewrite;
mod history;
mod stored_drops;
pub mod stored_row;

use std::collections::{HashMap, HashSet};

use coldlog_common::error::{Context, Result, bail};
use iceberg::spec::{ManifestContentType, Schema, SchemaRef};

use self::history::Replacement;
pub use self::{file_rewrite::FileRewrite, history::has_outdated_files, stored_drops::StoredDrops};
use super::{
    progress::Progress,
    table::{CommitOutcome, SnapshotChange, StoredFile, Table, TableCommit, WrittenFiles, publish_together},
};
use crate::{
    rows::retype::{NewTypes, Retyped},
    settings::TableRule,
};

/// The limit on attempts to commit. Each attempt rewrites only the files that other writers have added since the
/// previous one.
const MAX_ATTEMPTS: usize = 20;

/// Returns the ids of the columns that the table's partitioning, sort order or identifier depends on.
pub fn structural_columns(table: &Table) -> HashSet<i32> {
    let metadata = table.metadata();
    let partitioned = metadata.partition_specs_iter().flat_map(|spec| spec.fields()).map(|field| field.source_id);
    let sorted = metadata.sort_orders_iter().flat_map(|order| &order.fields).map(|field| field.source_id);
    partitioned.chain(sorted).chain(metadata.current_schema().identifier_field_ids()).collect()
}

/// Returns true if the table has delete files. Rewriting its data files would bring the deleted rows back.
pub fn has_delete_files(table: &Table) -> Result<bool> {
    let manifests = table.current_manifests()?;
    let mut delete_manifests =
        manifests.iter().filter(|manifest_file| manifest_file.content == ManifestContentType::Deletes);
    Ok(delete_manifests.any(|manifest_file| manifest_file.has_added_files() || manifest_file.has_existing_files()))
}

/// Fails if the table has delete files.
pub fn refuse_delete_files(table: &Table) -> Result<()> {
    if has_delete_files(table)? {
        bail!(Refused, "another engine has written delete files; compact the table with that engine first");
    }
    Ok(())
}

/// Rewrites uncommitted files whose columns have been replaced since they were written.
pub fn with_current_columns(table: &Table, rule: &TableRule, all: Vec<WrittenFiles>) -> Result<Vec<WrittenFiles>> {
    let replacements = history::replacements(table)?;
    let mut current = Vec::new();
    for written in all {
        let is_later = |it: &&Replacement| it.ids.iter().any(|[old, _]| written.schema.field_by_id(*old).is_some());
        let Some(first_later) = replacements.iter().find(is_later) else {
            current.push(written);
            continue;
        };
        let old = history::schema_of_file(table, first_later.sequence - 1)?;
        for file in &written.files {
            current.push(
                FileRewrite::new(rule, &old, table.metadata().current_schema()).run(table, &StoredFile::of(file))?,
            );
        }
    }
    Ok(current)
}

/// Changes the types of columns by rewriting the table. Fails with `Conflict` if another writer changes the schema
/// first.
pub fn replace_columns(table: &mut Table, rule: &TableRule, types: &NewTypes) -> Result<()> {
    repair_after_rollback(table, rule)?;
    let old = table.metadata().current_schema().clone();
    let retyped = types.apply(&old, table.metadata().last_column_id())?;
    let names: Vec<&str> = retyped.ids.iter().filter_map(|[id, _]| old.name_by_field_id(*id)).collect();
    let purpose = format!("change the type of {}", names.join(", "));
    let is_replaced = |id: &i32| old.field_by_id(*id).is_some() && retyped.schema.field_by_id(*id).is_none();
    if structural_columns(table).iter().any(is_replaced) {
        bail!(
            Config,
            "cannot {purpose}, since the table is or was partitioned or sorted by it; remove the declaration, or \
             mirror into a new table"
        );
    }
    refuse_delete_files(table).context(format_args!("cannot {purpose}"))?;
    rewrite_table(table, rule, &retyped, &purpose)
}

/// Rewrites the table if a rollback has restored files that have only the old columns.
pub fn repair_after_rollback(table: &mut Table, rule: &TableRule) -> Result<()> {
    if !has_outdated_files(table)? {
        return Ok(());
    }
    if let Some(lossy) = history::lossy_snapshot(table)? {
        bail!(
            Refused,
            "a rollback has undone a change of type, and another engine has since rewritten files without the old \
             column, in snapshot {}; roll back to snapshot {}, and repeat that change once the mirror has run",
            lossy.snapshot_id(),
            lossy.parent_snapshot_id().unwrap_or_default()
        );
    }
    if has_delete_files(table)? {
        bail!(
            Refused,
            "a rollback has undone a change of type, and the mirror cannot repeat that while the table has delete files; \
             roll back to a snapshot that has none, and delete those rows again once the mirror has run"
        );
    }
    tracing::warn!(
        "{}: since it was rolled back, queries have read null in the columns whose type changed",
        table.name
    );
    let unchanged = Retyped { schema: Schema::clone(table.metadata().current_schema()), ids: Vec::new() };
    rewrite_table(table, rule, &unchanged, "repeat the changes of type that a rollback has undone")
}

fn rewrite_table(table: &mut Table, rule: &TableRule, retyped: &Retyped, purpose: &str) -> Result<()> {
    tracing::warn!("{}: rewriting its files to {purpose}", table.name);
    let mut rewrite = TableRewrite { rule, rescued_rows: 0, rewritten: HashMap::new(), has_sent_a_commit: false };
    let outcome = rewrite.run(table, retyped).context(format_args!("cannot {purpose}"));
    if rewrite.has_sent_a_commit {
        rewrite.rewritten.into_values().for_each(|written| written.uncommitted.keep());
    }
    if outcome.is_ok() && rewrite.rescued_rows > 0 {
        tracing::warn!("{}: {} of the rewritten rows have rescued values", table.name, rewrite.rescued_rows);
    }
    outcome
}

struct TableRewrite<'a> {
    rule: &'a TableRule,
    rescued_rows: u64,
    /// The new files, by the path of the old file whose rows they hold.
    rewritten: HashMap<String, WrittenFiles>,
    /// True once a commit has been sent. No rewritten file is deleted after that, because a commit that got no answer
    /// may still take effect.
    has_sent_a_commit: bool,
}

impl TableRewrite<'_> {
    fn run(&mut self, table: &mut Table, retyped: &Retyped) -> Result<()> {
        let layout = |table: &Table| {
            let metadata = table.metadata();
            (metadata.current_schema_id(), metadata.last_column_id(), metadata.default_partition_spec_id())
        };
        let first_layout = layout(table);
        for _ in 0..MAX_ATTEMPTS {
            let snapshot_id = table.metadata().current_snapshot_id();
            let mut change = SnapshotChange::new(table);
            change.set_schema(table, retyped.schema.clone())?;
            let paths = self.rewrite_new_files(table, &change.schema)?;
            table.reload()?;
            if layout(table) != first_layout {
                break;
            }
            if table.metadata().current_snapshot_id() != snapshot_id {
                continue;
            }
            change.replace(table, &table.current_manifests()?.iter().collect::<Vec<_>>(), &|_| true)?;
            let files = paths.iter().filter_map(|path| self.rewritten.get(path));
            change.add_all(table, files.map(|written| written.without_ownership(table)))?;
            if !retyped.ids.is_empty() {
                let mut all = history::replacements(table)?;
                let metadata = table.metadata();
                let sequence = metadata.next_sequence_number();
                let schema = metadata.current_schema_id();
                all.push(Replacement { sequence, schema, ids: retyped.ids.clone() });
                change.set_property(history::PROPERTY, serde_json::json!(all).to_string());
            }
            self.has_sent_a_commit = true;
            let mut progress = Progress::of(table)?;
            progress.replaced_at = Some(table.metadata().next_sequence_number());
            if publish_together(vec![TableCommit { table, change, progress }])? != CommitOutcome::LostConflict {
                return Ok(());
            }
            if layout(table) != first_layout {
                break;
            }
        }
        bail!(Conflict, "another writer has changed the table meanwhile")
    }

    /// Rewrites the files that are not rewritten yet, and returns the paths of all of the table's files.
    fn rewrite_new_files(&mut self, table: &Table, schema: &SchemaRef) -> Result<Vec<String>> {
        if has_delete_files(table)? {
            bail!(Conflict, "another engine has written delete files meanwhile");
        }
        if history::lossy_snapshot(table)?.is_some() {
            bail!(Conflict, "another engine has rewritten files meanwhile");
        }
        let mut paths = Vec::new();
        for manifest_file in table.current_manifests()? {
            for entry in table.manifest(&manifest_file)?.entries.iter().filter(|entry| entry.is_alive()) {
                let stored = StoredFile::of(entry.data_file());
                if !self.rewritten.contains_key(&stored.path) {
                    let old =
                        history::schema_of_file(table, entry.sequence_number.unwrap_or(manifest_file.sequence_number))?;
                    let mut rewrite = FileRewrite::new(self.rule, &old, schema);
                    let written = rewrite.run(table, &stored).map_err(|error| {
                        error.with_advice("to keep a column as it is, declare its present type in `schema`")
                    })?;
                    self.rescued_rows += rewrite.rescued_rows;
                    self.rewritten.insert(stored.path.clone(), written);
                }
                paths.push(stored.path);
            }
        }
        Ok(paths)
    }
}
