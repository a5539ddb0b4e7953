//! A database's tables, and the commits that move them together.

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

/// As they were last read or committed. Every commit is fenced on that.
pub struct DatabaseTables {
    pub pairs: Vec<TablePair>,
    pub meta: Option<(Table, SmallFiles)>,
    pub keys: KeyStore,
}

/// For one member's log, or for its state.
type Part = Option<(SnapshotChange, Progress)>;

impl DatabaseTables {
    pub fn open(lakehouse: &Arc<Lakehouse>, name: &TableName, database: &Database) -> Result<Self> {
        if database.meta.is_some() && !lakehouse.catalog.commits_several()? {
            bail!(
                Config,
                "the catalog cannot commit several tables at once; give --per-table, and each advances by itself"
            );
        }
        let keys = KeyStore::open(&lakehouse.data_dir, name)?;
        // First, so that a rival's commit after it cannot go unnoticed.
        let meta = database.meta.as_ref().map(|name| meta_log::open(lakehouse, name, &database.prefix)).transpose()?;
        let pairs = database.tables.iter().map(|table| TablePair::open(lakehouse, table)).collect::<Result<_>>()?;
        Ok(Self { pairs, meta: meta.map(|meta| (meta, SmallFiles::default())), keys })
    }

    /// The meta log's has the positions in Debezium's own topics.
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

    /// Commits what the cut takes to the change logs. Gives each lane's new position, unless a rival came first.
    pub fn log(
        &mut self,
        input: RecordInput,
        database: &Database,
        partitions: &[PartitionScan],
        cut: &Cut,
        inspection: Option<&Inspection>,
    ) -> Result<(CommitOutcome, Vec<PartitionCheckpoint>, RecordCounts), IngestError> {
        let (mut checkpoints, mut counts): (Vec<PartitionCheckpoint>, _) =
            (partitions.iter().map(|partition| partition.start.clone()).collect(), RecordCounts::default());
        let mut parts: Vec<Part> = Vec::new();
        for (at, (pair, table)) in self.pairs.iter_mut().zip(&database.tables).enumerate() {
            let has_runs = partitions
                .iter()
                .zip(&cut.taken)
                .any(|(partition, taken)| partition.origin == EventOrigin::Table(at) && *taken > 0);
            let is_loaded = cut.reload.as_ref().is_some_and(|reload| reload.tables.contains_key(&at));
            if !has_runs && !is_loaded && ingest::drops(partitions, cut, at).is_empty() {
                parts.push(None);
                continue;
            }
            let mut progress = Progress::of(&pair.log)?;
            let source =
                inspection.and_then(|inspection| Some((&*inspection.postgres, inspection.table(&table.topic)?)));
            let ingested =
                ingest::run(input, partitions, cut, at, &table.rule, source, ChangeLogWriter::new(pair, &self.keys)?)?;
            for (partition, mut checkpoint) in ingested.positions {
                checkpoint.position.epochs = partitions[partition].extent.read_epochs.before(checkpoint.position.next);
                progress.set(&partitions[partition].extent.id, checkpoint.to_stored());
                checkpoints[partition] = checkpoint;
            }
            progress.set_extension(&ingested.logged);
            counts.add(&ingested.counts);
            parts.push(Some((ingested.change, progress)));
        }
        let mut progress = self.progress_of(&EventOrigin::Transactions)?;
        let whole = cut.reload.as_ref().map(|reload| reload.snapshot).filter(|snapshot| !snapshot.is_ahead);
        for (at, partition) in
            partitions.iter().enumerate().filter(|(_, partition)| !matches!(partition.origin, EventOrigin::Table(_)))
        {
            let mut dedup = partition.start.dedup.clone();
            for run in partition.runs.range(..cut.taken[at]).filter(|run| !matches!(run.kind, RunKind::Free)) {
                dedup.admit(&run.event)?;
            }
            whole.iter().for_each(|snapshot| dedup.begin_again(snapshot));
            checkpoints[at] = PartitionCheckpoint::new(partition.offset_of(cut.taken[at]), dedup);
            checkpoints[at].position.epochs = partition.extent.read_epochs.before(checkpoints[at].position.next);
            progress.set(&partition.extent.id, checkpoints[at].to_stored());
        }
        let mut batch = self.database_checkpoint()?;
        batch.pass(cut, whole);
        Ok((publish(&mut self.pairs, &mut self.meta, parts, progress, batch, false)?, checkpoints, counts))
    }

    /// Brings every current state to its log's end, if one of them is due and the logs are even.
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
            // Until then, the live view would not have the source's columns.
            let is_reshaped = pair.new_state_schema()?.is_some();
            (is_due, last_ms) = (is_due || is_reshaped, last_ms.max(pair.applied()?.at_ms));
            let unapplied = pair.unapplied()?;
            changes += unapplied;
            behind.push(is_reshaped || unapplied > 0);
        }
        let apply_interval = input.options.apply_interval.unwrap_or(DEFAULT_APPLY_INTERVAL);
        is_due |= u128::from(runtime::now_ms().abs_diff(last_ms)) >= apply_interval.as_millis();
        let progress = self.progress_of(&EventOrigin::Transactions)?;
        let mut batch = self.database_checkpoint()?;
        if !is_due || !behind.contains(&true) || batch.uneven_until_us.is_some() && !is_drained {
            return Ok(CommitOutcome::Committed);
        }
        (batch.applied_lsn, batch.uneven_until_us) = (batch.lsn, None);
        let Self { pairs, meta, keys } = self;
        keys.begin()?;
        let parts = pairs
            .iter_mut()
            .zip(behind)
            .map(|(pair, is_behind)| is_behind.then(|| pair.apply(keys, input.stopping)).transpose());
        let parts = parts.collect::<Result<_>>()?;
        let published = publish(pairs, meta, parts, progress, batch, true)?;
        if published != CommitOutcome::LostConflict {
            keys.commit()?;
            tracing::info!(table = %name, changes, seconds = began.elapsed().as_secs_f64(), "applied");
        }
        Ok(published)
    }

    /// Gives whether no other mirror has moved them.
    pub fn keep(&mut self, stopping: &CancellationToken, errors: &mut Vec<Error>) -> Result<bool> {
        let mut is_unmoved = true;
        let mut keep = |table: &mut Table, small_files: &mut SmallFiles, has_deletes: bool| {
            let before = Progress::of(table)?;
            table.reload()?;
            if !stopping.is_cancelled() {
                errors.extend(has_deletes.then(|| purge::pass(table, stopping).err()).flatten());
                errors.extend(maintenance::compact_and_expire(table, small_files, stopping).err());
            }
            is_unmoved &= Progress::of(table)?.is_as_far_as(&before);
            Result::<()>::Ok(())
        };
        for pair in &mut self.pairs {
            let TablePair { log, state, small_files: [of_log, of_state], .. } = pair;
            keep(log, of_log, false).and_then(|()| keep(state, of_state, true))?;
            pair.forget_expired()?;
        }
        self.meta.iter_mut().try_for_each(|(meta, small_files)| keep(meta, small_files, false))?;
        Ok(is_unmoved)
    }
}

/// The meta log comes last, for a catalog that checks all the tables and then commits them in turn.
fn publish(
    pairs: &mut [TablePair],
    meta: &mut Option<(Table, SmallFiles)>,
    parts: Vec<Part>,
    mut progress: Progress,
    mut batch: DatabaseCheckpoint,
    is_apply: bool,
) -> Result<CommitOutcome> {
    let mut steps = Vec::new();
    let mut snapshots = Vec::new();
    for (TablePair { log, state, .. }, part) in pairs.iter_mut().zip(parts) {
        let (table, other) = if is_apply { (state, log) } else { (log, state) };
        let id = part.as_ref().map(|(change, _)| change.snapshot_id).or(table.metadata().current_snapshot_id());
        snapshots.extend([(table.name.clone(), id), (other.name.clone(), other.metadata().current_snapshot_id())]);
        steps.extend(part.map(|(change, progress)| TableCommit { table, change, progress }));
    }
    if let Some((table, _)) = meta {
        batch.number += 1;
        progress.set_extension(&batch);
        snapshots.sort();
        let snapshots = snapshots.iter().filter_map(|(name, id)| Some((name, (*id)?)));
        let change = meta_log::entry(table, &batch, if is_apply { "apply" } else { "log" }, snapshots)?;
        steps.push(TableCommit { table, change, progress });
    }
    publish_together(steps)
}
