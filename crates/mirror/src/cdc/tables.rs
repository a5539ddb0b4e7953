//! The Iceberg tables of one database, and the multi-table commits that advance them together.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coldlog_common::{
    error::{Error, Result, bail},
    runtime,
};
use tokio_util::sync::CancellationToken;

use super::{
    apply::key_index::KeyStore,
    changelog::{ingest, ingest::IngestError, writer::ChangeLogWriter},
    checkpoint::DatabaseCheckpoint,
    checks::Inspection,
    meta_log,
    names::Database,
    partition_checkpoint::PartitionCheckpoint,
    scan::{
        cut::Cut,
        partition_scan::{EventOrigin, PartitionScan, RunKind},
    },
    table_pair::TablePair,
};
use crate::{
    commit_cycle::RecordInput,
    iceberg::{
        catalog::TableName,
        lakehouse::Lakehouse,
        progress::Progress,
        table::{CommitOutcome, SnapshotChange, Table, TableCommit, publish_together},
    },
    maintenance,
    maintenance::{SmallFiles, purge},
    status::RecordCounts,
};

const DEFAULT_APPLY_INTERVAL: Duration = Duration::from_secs(60);

/// A database's tables as last read or committed. A commit fails if they have changed since.
pub struct DatabaseTables {
    pub pairs: Vec<TablePair>,
    pub meta: Option<(Table, SmallFiles)>,
    pub keys: KeyStore,
}

/// The uncommitted change to one change log or current-state table, if there is one.
type PendingCommit = Option<(SnapshotChange, Progress)>;

impl DatabaseTables {
    pub fn open(lakehouse: &Arc<Lakehouse>, name: &TableName, database: &Database) -> Result<Self> {
        if database.meta.is_some() && !lakehouse.catalog.supports_multi_table_commits()? {
            bail!(
                Config,
                "the catalog cannot commit several tables at once; pass --per-table to commit each table separately"
            );
        }
        let keys = KeyStore::open(&lakehouse.data_dir, name)?;
        // Open the meta log first, so that any later commit by another mirror causes a commit conflict.
        let meta = database.meta.as_ref().map(|name| meta_log::open(lakehouse, name, &database.prefix)).transpose()?;
        let pairs = database.tables.iter().map(|table| TablePair::open(lakehouse, table)).collect::<Result<_>>()?;
        Ok(Self { pairs, meta: meta.map(|meta| (meta, SmallFiles::default())), keys })
    }

    /// Returns the progress that holds an origin's offsets. The meta log holds those of the transaction and message
    /// topics.
    pub fn progress_of(&self, origin: &EventOrigin) -> Result<Progress> {
        match (origin, &self.meta) {
            (EventOrigin::Table(at), _) => Progress::of(&self.pairs[*at].log),
            (_, Some((meta, _))) => Progress::of(meta),
            _ => Ok(Progress::default()),
        }
    }

    /// Returns the checkpoint in the meta log, or the default if there is no meta log.
    pub fn database_checkpoint(&self) -> Result<DatabaseCheckpoint> {
        let Some((meta, _)) = &self.meta else { return Ok(DatabaseCheckpoint::default()) };
        Ok(Progress::extension_of(meta)?.unwrap_or_default())
    }

    /// Commits a cut's events to the change logs. Also returns each partition's new checkpoint, which is valid unless
    /// the commit lost a conflict.
    pub fn commit_cut(
        &mut self,
        input: RecordInput,
        database: &Database,
        partitions: &[PartitionScan],
        cut: &Cut,
        inspection: Option<&Inspection>,
    ) -> Result<(CommitOutcome, Vec<PartitionCheckpoint>, RecordCounts), IngestError> {
        let mut checkpoints: Vec<PartitionCheckpoint> =
            partitions.iter().map(|partition| partition.start.clone()).collect();
        let mut counts = RecordCounts::default();
        let mut commits: Vec<PendingCommit> = Vec::new();
        let mut table_cuts = ingest::by_table(partitions, cut);
        for (at, (pair, table)) in self.pairs.iter_mut().zip(&database.tables).enumerate() {
            let Some(table_cut) = table_cuts.remove(&at) else {
                commits.push(None);
                continue;
            };
            let mut progress = Progress::of(&pair.log)?;
            let source =
                inspection.and_then(|inspection| Some((&*inspection.postgres, inspection.table(&table.topic)?)));
            let ingested = ingest::run(
                input,
                partitions,
                cut,
                table_cut,
                &table.rule,
                source,
                ChangeLogWriter::new(pair, &self.keys)?,
            )?;
            for (partition, mut checkpoint) in ingested.positions {
                checkpoint.position.epochs = partitions[partition].extent.read_epochs.before(checkpoint.position.next);
                progress.set(&partitions[partition].extent.id, checkpoint.to_stored());
                checkpoints[partition] = checkpoint;
            }
            progress.set_extension(&ingested.logged);
            progress.has_exact_times = ingested.logged.has_exact_times;
            counts.add(&ingested.counts);
            commits.push(Some((ingested.change, progress)));
        }
        let mut progress = self.progress_of(&EventOrigin::Transactions)?;
        let database_snapshot =
            cut.reload.as_ref().map(|reload| reload.snapshot).filter(|snapshot| !snapshot.is_ahead_of_stream);
        for (at, partition) in
            partitions.iter().enumerate().filter(|(_, partition)| !matches!(partition.origin, EventOrigin::Table(_)))
        {
            let mut dedup = partition.start.dedup.clone();
            for run in partition.runs.range(..cut.taken[at]).filter(|run| !matches!(run.kind, RunKind::Skippable)) {
                dedup.admit(&run.event)?;
            }
            database_snapshot.iter().for_each(|snapshot| dedup.reset_if_lsn_went_back(snapshot));
            checkpoints[at] = PartitionCheckpoint::new(partition.offset_of(cut.taken[at]), dedup);
            checkpoints[at].position.epochs = partition.extent.read_epochs.before(checkpoints[at].position.next);
            progress.set(&partition.extent.id, checkpoints[at].to_stored());
        }
        let mut database_checkpoint = self.database_checkpoint()?;
        database_checkpoint.advance(cut, database_snapshot);
        Ok((
            publish(&mut self.pairs, &mut self.meta, commits, progress, database_checkpoint, false)?,
            checkpoints,
            counts,
        ))
    }

    /// Applies the change logs to all current-state tables in one commit, if an apply is due or `is_forced`.
    ///
    /// It waits until the change logs are consistent with each other, unless `is_drained` says that Debezium is idle
    /// and all of its events are logged. The result is `Committed` even if nothing was applied.
    pub fn apply(
        &mut self,
        input: RecordInput,
        name: &TableName,
        is_forced: bool,
        is_drained: bool,
    ) -> Result<CommitOutcome> {
        let began = Instant::now();
        let mut is_due = is_forced;
        let mut last_ms = 0;
        let mut changes = 0;
        let mut behind = Vec::new();
        for pair in &self.pairs {
            // A schema change is applied immediately, because the live view would otherwise lack the source's columns.
            let has_new_schema = pair.new_state_schema()?.is_some();
            is_due = is_due || has_new_schema;
            last_ms = last_ms.max(pair.applied()?.at_ms);
            let unapplied = pair.unapplied()?;
            changes += unapplied;
            behind.push(has_new_schema || unapplied > 0);
        }
        let apply_interval = input.options.apply_interval.unwrap_or(DEFAULT_APPLY_INTERVAL);
        is_due |= u128::from(runtime::now_ms().abs_diff(last_ms)) >= apply_interval.as_millis();
        let progress = self.progress_of(&EventOrigin::Transactions)?;
        let mut database_checkpoint = self.database_checkpoint()?;
        if !is_due || !behind.contains(&true) || database_checkpoint.inconsistent_until_us.is_some() && !is_drained {
            return Ok(CommitOutcome::Committed);
        }
        database_checkpoint.applied_lsn = database_checkpoint.lsn;
        database_checkpoint.inconsistent_until_us = None;
        let Self { pairs, meta, keys } = self;
        keys.begin()?;
        let commits = pairs
            .iter_mut()
            .zip(behind)
            .map(|(pair, is_behind)| is_behind.then(|| pair.apply(keys, input.stopping)).transpose());
        let commits = commits.collect::<Result<_>>()?;
        let published = publish(pairs, meta, commits, progress, database_checkpoint, true)?;
        if published != CommitOutcome::LostConflict {
            keys.commit()?;
            tracing::info!(table = %name, changes, seconds = began.elapsed().as_secs_f64(), "applied");
        }
        Ok(published)
    }

    /// Reloads and maintains every table. Returns true if no other mirror has advanced any of them.
    pub fn maintain(&mut self, stopping: &CancellationToken, errors: &mut Vec<Error>) -> Result<bool> {
        let mut is_unchanged = true;
        let mut maintain = |table: &mut Table, small_files: &mut SmallFiles, has_deletes: bool| {
            let before = Progress::of(table)?;
            table.reload()?;
            if !stopping.is_cancelled() {
                errors.extend(has_deletes.then(|| purge::pass(table, stopping).err()).flatten());
                errors.extend(maintenance::compact_and_expire(table, small_files, stopping).err());
            }
            is_unchanged &= Progress::of(table)?.equals_ignoring_commit(&before);
            Result::<()>::Ok(())
        };
        for pair in &mut self.pairs {
            let TablePair { log, state, small_files: [log_small_files, state_small_files], .. } = pair;
            maintain(log, log_small_files, false).and_then(|()| maintain(state, state_small_files, true))?;
            pair.reset_pending_if_expired()?;
        }
        self.meta.iter_mut().try_for_each(|(meta, small_files)| maintain(meta, small_files, false))?;
        Ok(is_unchanged)
    }
}

/// Commits the changes together with a row in the meta log.
///
/// The meta log is the last table in the commit, because some catalogs validate all tables and then commit them one by
/// one.
fn publish(
    pairs: &mut [TablePair],
    meta: &mut Option<(Table, SmallFiles)>,
    commits: Vec<PendingCommit>,
    mut progress: Progress,
    mut database_checkpoint: DatabaseCheckpoint,
    is_apply: bool,
) -> Result<CommitOutcome> {
    let mut steps = Vec::new();
    let mut snapshots = Vec::new();
    for (TablePair { log, state, .. }, commit) in pairs.iter_mut().zip(commits) {
        let (table, other) = if is_apply { (state, log) } else { (log, state) };
        let id = commit.as_ref().map(|(change, _)| change.snapshot_id).or(table.metadata().current_snapshot_id());
        snapshots.extend([(table.name.clone(), id), (other.name.clone(), other.metadata().current_snapshot_id())]);
        steps.extend(commit.map(|(change, progress)| TableCommit { table, change, progress }));
    }
    if let Some((table, _)) = meta {
        database_checkpoint.number += 1;
        progress.set_extension(&database_checkpoint);
        snapshots.sort();
        let snapshots = snapshots.iter().filter_map(|(name, id)| Some((name, (*id)?)));
        let change = meta_log::entry(table, &database_checkpoint, if is_apply { "apply" } else { "log" }, snapshots)?;
        steps.push(TableCommit { table, change, progress });
    }
    publish_together(steps)
}
