//! Reprocesses records that are already mirrored: `coldlog retry` and `coldlog rebuild`.
//!
//! The new rows are written first. One commit then adds them and removes every older row of the same records, and a
//! second commit does the same in the dead-letter table. Running the command again, as after a crash, therefore never
//! duplicates a row. The table's progress does not change, and its mirrors can keep running.

mod reader;
mod record_index;
mod swap;

use std::{collections::BTreeSet, sync::Arc};

use coldlog_common::{
    error::{Context, Kind, Result, bail},
    runtime,
};
use serde::Serialize;

use self::{
    reader::{RecordReader, ReprocessedFiles},
    swap::{Swap, SwapTarget},
};
use crate::{
    blocking_pool::block_on,
    commit_cycle::RecordInput,
    dead_letter,
    dead_letter::bad_records,
    iceberg::{
        edits::Edits,
        lakehouse::Lakehouse,
        layout,
        progress::{MainTableCommit, Progress},
        replace,
        table::Table,
    },
    plan::{TablePlan, planner::Planner},
    source::ListingCache,
    status::CauseCount,
};

const MAX_ATTEMPTS: usize = 5;

/// The records to reprocess.
#[derive(Clone, Copy, PartialEq)]
pub enum ReprocessScope {
    /// The records in the dead-letter table, for `coldlog retry`.
    BadRecords,
    /// Every mirrored record, for `coldlog rebuild`.
    AllRecords,
}

/// The result of reprocessing one table.
#[derive(Serialize)]
pub struct ReprocessReport {
    /// The table's name.
    pub table: String,
    /// The number of new rows.
    pub rows: u64,
    /// The number of new rows that have rescued values.
    pub rescued_rows: u64,
    /// The number of records that the table's filter left out.
    pub filtered_rows: u64,
    /// The number of reprocessed records that are bad.
    pub bad_records: u64,
    /// The most common causes of those bad records.
    pub bad_record_causes: Vec<CauseCount>,
    /// The number of dead-letter rows whose records could not be read again.
    pub missing_records: u64,
    /// The number of existing rows that no new row replaced.
    pub kept_rows: u64,
    /// The paths in `drop` whose fields may still be present in the kept rows.
    pub unresolved_drops: BTreeSet<String>,
    /// The table's previous snapshot, if a new one was committed.
    pub previous_snapshot: Option<i64>,
}

fn open(lakehouse: &Arc<Lakehouse>, plan: &TablePlan, row_memory: usize) -> Result<Table> {
    if let Some(why) = &plan.config_error {
        bail!(Config, "{why}");
    }
    if plan.database.is_some() {
        bail!(Config, "Debezium's tables cannot be retried or rebuilt; have Debezium take a new snapshot instead");
    }
    let Some(table) = Table::load(lakehouse, &plan.name)? else {
        bail!(NotFound, "the catalog has no such table; check --catalog, or create the table with `coldlog mirror`")
    };
    if let Some(path) = layout::missing_drop(&table, &plan.rule) {
        bail!(
            Config,
            "the table is mirrored without {path}, but these settings would add that field to its rows; pass the \
             mirror's --config. To stop dropping the field, first run `coldlog mirror` with the new settings."
        );
    }
    let open = || {
        let mut table = plan.layout().open(lakehouse)?.with_row_memory(row_memory);
        replace::repair_after_rollback(&mut table, &plan.rule)?;
        dead_letter::append_staged(&table, &Progress::of(&table)?)?;
        Ok(table)
    };
    // Retry after a conflict, because a running mirror may be making the same changes.
    let mut outcomes = (1..MAX_ATTEMPTS).map(|_| open());
    outcomes
        .find(|outcome: &Result<_>| !matches!(outcome, Err(error) if error.kind == Kind::Conflict))
        .unwrap_or_else(open)
}

/// Reprocesses the records of one table. Fails if that may undo another engine's edits, unless `discards_edits` is set.
pub fn run(
    input: RecordInput,
    lakehouse: &Arc<Lakehouse>,
    planner: &Planner,
    plan: &TablePlan,
    scope: ReprocessScope,
    discards_edits: bool,
) -> Result<ReprocessReport> {
    let table = open(lakehouse, plan, input.record_memory())?;
    let progress = Progress::of(&table)?;
    let earlier_id = Edits::of(&table).last_reprocessing;
    let mut dead_letter_table = dead_letter::open(lakehouse, &plan.name)?.with_row_memory(input.record_memory());
    if scope == ReprocessScope::AllRecords && !discards_edits {
        Edits::of(&table).require_none()?;
        Edits::of(&dead_letter_table).require_none().context(&dead_letter_table.name)?;
    }
    replace::refuse_delete_files(&dead_letter_table).context(&dead_letter_table.name)?;
    if scope == ReprocessScope::AllRecords {
        replace::refuse_delete_files(&table)?;
    }

    // If a topic now matches a different rule, its rows in this table are left as they are.
    let mut topics = progress.topics();
    topics.retain(|topic| planner.rule_of(topic) == plan.rule);
    let mut survey = block_on(input.source.survey(&topics, input.options.share, &mut ListingCache::default()));
    survey.errors.pop().map_or(Ok(()), Err)?;
    let bad_offsets =
        (scope == ReprocessScope::BadRecords).then(|| bad_records::offsets(&dead_letter_table)).transpose()?;
    // An unclean leader election and a recreated topic both give an offset to a second record.
    let mut mirrored_offsets = bad_records::replaced_offsets(&dead_letter_table)?;
    for topic in &topics {
        for (number, ranges) in progress.mirrored_by_partition(topic) {
            mirrored_offsets.entry((topic.clone(), number)).or_default().extend(ranges);
        }
    }
    let mut reader = RecordReader::new(input, table.clone(), &plan.rule, mirrored_offsets)?;
    for extent in &survey.extents {
        let Some(position) = progress.get(&extent.id) else { continue };
        let wanted = bad_offsets.as_ref().map(|all| all.get(&(extent.id.topic.clone(), extent.id.number)));
        if wanted != Some(None) {
            reader.read_source(extent, &position, wanted.flatten()).context(&extent.id)?;
        }
    }
    let missing_records = reader.read_dead_letters(&dead_letter_table, &topics, &progress)?;
    reader.index_unread_records(&table)?;
    let ReprocessedFiles { mut table, index, rows, bad_records, summary } = reader.finish()?;

    let check_progress = |now: &mut Progress| {
        if !now.includes(&progress) {
            bail!(Conflict, "the table was rolled back meanwhile, so nothing was changed; run the command again");
        }
        Ok(())
    };
    let dead_letter_rule = Default::default();
    let drops_fields = scope == ReprocessScope::AllRecords && !plan.rule.drops.is_empty();
    let new_swap = |rule, target| {
        let mut swap = Swap::new(&index, rule, target, scope);
        swap.drops_fields = drops_fields;
        swap.discards_edits = discards_edits;
        swap
    };
    let mut swap = new_swap(&plan.rule, SwapTarget::Rows);
    // Only rolling back a snapshot of the main table can bring back dead-letter rows that were filtered or erased.
    swap.always_commits = summary.counts.filtered > 0 || drops_fields;
    let has_dead_letters = dead_letter_table.metadata().current_snapshot_id().is_some();
    swap.reprocessing_id = (has_dead_letters && summary.counts.rows > 0).then(runtime::random);
    swap.finished_id = Edits::of(&dead_letter_table).last_reprocessing;
    let reprocessing_id = swap.reprocessing_id.or(earlier_id);
    let swapped = swap.commit(&mut table, rows, check_progress)?;

    // The dead-letter table records the main table's commit, so that it follows a rollback past that commit.
    let committed = Progress::of(&table)?;
    let uuid = table.metadata().uuid().to_string();
    let note_commit = |own: &mut Progress| {
        let sequence_number = own.last_appended_from(&uuid).max(committed.commit);
        own.last_appended = Some(MainTableCommit { table_uuid: uuid.clone(), sequence_number });
        Ok(())
    };
    dead_letter::append_staged(&table, &committed)
        .and_then(|_| {
            let mut swap = new_swap(&dead_letter_rule, SwapTarget::DeadLetters);
            swap.reprocessing_id = reprocessing_id;
            swap.commit(&mut dead_letter_table, bad_records, note_commit)
        })
        .context(format_args!(
            "the table has its new rows, but {} still has the old ones",
            plan.name.dead_letter_table()
        ))
        .map_err(|error| error.with_advice("run the command again; it will not duplicate any row"))?;

    Ok(ReprocessReport {
        table: plan.name.to_string(),
        rows: summary.counts.rows,
        rescued_rows: summary.counts.rescued,
        filtered_rows: summary.counts.filtered,
        bad_records: summary.counts.bad_records,
        bad_record_causes: summary.causes.most_frequent(),
        missing_records,
        kept_rows: swapped.kept_rows,
        unresolved_drops: swapped.unresolved_drops,
        previous_snapshot: swapped.previous_snapshot,
    })
}
