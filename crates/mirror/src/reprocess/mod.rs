//! Reprocesses records that are already mirrored: `coldlog retry` and `coldlog rebuild`.
//!
//! The new rows are written first. One commit then adds them and removes every older row of the same records, and a
//! second commit does the same in the errors table. So running it again, as after a crash, never repeats a row. The
//! table's progress does not change, and its mirrors can go on meanwhile.

mod bad_records;
mod reader;
mod record_index;
mod swap;

use std::{collections::BTreeSet, sync::Arc};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use serde::Serialize;

use self::{
    reader::{Reader, Reread},
    swap::{Swap, Target},
};
use super::{
    Mirror,
    board::CauseCount,
    layout,
    plan::{self, Plan},
    progress::Progress,
    rejects, replace,
    source::Listings,
    table::Table,
    wait,
};

const TRIES: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// The records in the errors table.
    BadRecords,
    AllRecords,
}

#[derive(Serialize)]
pub struct Reprocessed {
    pub table: String,
    pub rows: u64,
    pub rescued_rows: u64,
    pub filtered_rows: u64,
    pub bad_records: u64,
    pub bad_record_causes: Vec<CauseCount>,
    /// Rows of the errors table whose records could not be read again.
    pub missing_records: u64,
    /// The table's rows that no new row has replaced.
    pub kept_rows: u64,
    /// The paths in `drop` that may mean a field which a kept row still has.
    pub unresolved_drops: BTreeSet<String>,
    /// The snapshot that the table had before, if it has a new one.
    pub previous_snapshot: Option<i64>,
}

impl Mirror {
    /// Returns the tables that are done, and why the others are not.
    pub async fn reprocess(self: Arc<Self>, scope: Scope) -> Result<(Vec<Reprocessed>, Vec<Error>)> {
        let mut done = Vec::new();
        let mut errors = Vec::new();
        for (name, plan) in self.plans_now().await? {
            let mirror = self.clone();
            match self.threads.run(move || run(&mirror, &plan, scope)).await {
                Ok(table) => done.push(table),
                Err(error) => errors.push(error.context(name)),
            }
        }
        Ok((done, errors))
    }
}

fn open(mirror: &Mirror, plan: &Plan) -> Result<Table> {
    if let Some(why) = &plan.clash {
        bail!(Config, "{why}");
    }
    if plan.database.is_some() {
        bail!(Config, "Debezium's tables cannot be retried or rebuilt; have Debezium take a new snapshot instead");
    }
    let Some(table) = Table::load(&mirror.lake, &plan.name)? else {
        bail!(NotFound, "the catalog has no such table; check --catalog, or make the table with `coldlog mirror`")
    };
    if let Some(path) = layout::missing_drop(&table, &plan.rule) {
        bail!(
            Config,
            "it is mirrored without {path}, and these settings would put that field in its rows; give the mirror's \
             --config. To stop dropping the field, first run `coldlog mirror` with the new settings."
        );
    }
    let open = || {
        let mut table = plan.layout().open(&mirror.lake)?;
        replace::mend_rollback(&mut table, &plan.rule)?;
        rejects::settle(&table, &Progress::of(&table)?)?;
        Ok(table)
    };
    // A running mirror may be making the same changes.
    let mut outcomes = (1..TRIES).map(|_| open());
    outcomes
        .find(|outcome: &Result<_>| !matches!(outcome, Err(error) if error.kind == Kind::Conflict))
        .unwrap_or_else(open)
}

fn run(mirror: &Mirror, plan: &Plan, scope: Scope) -> Result<Reprocessed> {
    let table = open(mirror, plan)?;
    let progress = Progress::of(&table)?;
    let mut errors = rejects::open(&mirror.lake, &plan.name)?;
    replace::refuse_delete_files(&errors).context(&errors.name)?;
    if scope == Scope::AllRecords {
        replace::refuse_delete_files(&table)?;
    }

    // A topic that has moved to other settings keeps its rows as they are.
    let mut topics = progress.topics();
    topics.retain(|topic| plan::rule_of(&mirror.options, &mirror.settings.tables, topic) == plan.rule);
    let mut survey = wait(mirror.source.survey(&topics, mirror.options.share, &mut Listings::default()));
    survey.errors.pop().map_or(Ok(()), Err)?;
    let bad_offsets = (scope == Scope::BadRecords).then(|| bad_records::offsets(&errors)).transpose()?;
    let mut reader = Reader::new(mirror, table, &plan.rule)?;
    for extent in &survey.extents {
        let Some(position) = progress.get(&extent.id) else { continue };
        let wanted = bad_offsets.as_ref().map(|all| all.get(&(extent.id.topic.clone(), extent.id.number)));
        if wanted != Some(None) {
            reader.read_source(extent, &position, wanted.flatten()).context(&extent.id)?;
        }
    }
    let missing_records = reader.read_errors_table(&errors, &topics, &progress)?;
    let Reread { mut table, index, rows, bad_records, summary } = reader.finish()?;

    let check_progress = |now: &mut Progress| {
        if !now.includes(&progress) {
            bail!(Conflict, "it was rolled back meanwhile, and is left as it is; run the command again");
        }
        Ok(())
    };
    let drops_fields = scope == Scope::AllRecords && !plan.rule.drops.is_empty();
    let mut swap = Swap::new(&index, &plan.rule, Target::Rows { drops_fields });
    // Filtered records leave the errors table, and only a rollback of a snapshot of this table can undo that.
    swap.always_commits = summary.counts.filtered > 0;
    let swapped = swap.commit(&mut table, rows, check_progress)?;

    // The errors table says which commit it goes with, so that it follows a rollback past this one.
    let committed = Progress::of(&table)?;
    let uuid = table.metadata().uuid().to_string();
    let note_commit = |own: &mut Progress| {
        own.taken = Some((uuid.clone(), own.taken_from(&uuid).max(committed.commit)));
        Ok(())
    };
    rejects::settle(&table, &committed)
        .and_then(|_| {
            Swap::new(&index, &Default::default(), Target::Errors).commit(&mut errors, bad_records, note_commit)
        })
        .context(format_args!("it has its new rows, but {} still has the old ones", plan.name.errors()))
        .map_err(|error| error.with_advice("run the command again, which repeats no row"))?;

    Ok(Reprocessed {
        table: plan.name.to_string(),
        rows: summary.counts.rows,
        rescued_rows: summary.counts.rescued,
        filtered_rows: summary.counts.filtered,
        bad_records: summary.counts.bad_records,
        bad_record_causes: summary.causes.commonest(),
        missing_records,
        kept_rows: swapped.kept_rows,
        unresolved_drops: swapped.unresolved_drops,
        previous_snapshot: swapped.previous_snapshot,
    })
}
