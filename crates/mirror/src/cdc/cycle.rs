//! One round of one database: scan ahead, log up to a cut, apply if that is due.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use coldlog_common::{
    error::{Context, Result},
    runtime,
};
use coldlog_core::control::State;
use coldlog_format::kafka::Topic;

use super::{
    changelog::{ingest, ingest::IngestError},
    checkpoint::{LogCheckpoint, SourceSnapshot},
    checks::{Inspection, Review, RowCounts, Verdict},
    lsn::Lsn,
    names,
    names::Database,
    partition_checkpoint::PartitionCheckpoint,
    scan::{
        cut::{Cut, CutPlanner},
        partition_scan::{EventOrigin, PartitionScan, RunKind},
        scanner::{BlockedOffsets, ScanSettings, Scanner},
    },
    table_pair::TablePair,
    tables::DatabaseTables,
};
use crate::{
    blocking_pool::block_on,
    commit_cycle::{CycleOutcome, RecordInput},
    iceberg::{lakehouse::Lakehouse, progress::Progress, table::CommitOutcome},
    maintenance::MAINTENANCE_PERIOD_IN_INTERVALS,
    plan::{TablePlan, planner::Planner},
    restored,
    source::{ListingCache, PartitionSurvey, cursor, divergence},
    status::{AtStage, Failure, Stage},
};

const LONGEST_SCAN: Duration = Duration::from_secs(10);
/// In all of a database's lanes, at about 200 bytes each.
const MOST_RUNS: usize = 200_000;
const LEAST_RUNS: usize = 200;
const QUIET_AFTER_MS: i64 = 5000;
/// For rows that were sent before a snapshot's last, and are still on their way to other partitions.
const SETTLE: Duration = Duration::from_secs(1);

/// What one round leaves for the next. It only saves work, and is dropped after any failure.
pub struct DatabaseSession {
    tables: DatabaseTables,
    partitions: Vec<PartitionScan>,
    listings: ListingCache,
    /// The snapshot that has been given time to settle.
    settled: Option<SnapshotId>,
    flushed: BTreeSet<String>,
    kept: Instant,
    /// The time of the last record of any topic, and of the last heartbeat.
    sent_ms: i64,
    beat_ms: Option<i64>,
    /// Whether the tables may have moved since the lanes were read from them.
    pub is_stale: bool,
    /// Whether a check has found that no change log is waiting for a snapshot to make it right.
    is_sound: bool,
    row_counts: RowCounts,
}

/// The identity of one of Debezium's snapshots.
#[derive(Clone, Copy, PartialEq)]
struct SnapshotId {
    lsn: Lsn,
    txid: Option<i64>,
}

pub struct DatabaseCycle<'a> {
    pub input: RecordInput<'a>,
    pub lakehouse: &'a Arc<Lakehouse>,
    pub planner: &'a Planner,
    /// The time between commits.
    pub interval: Duration,
    pub plan: &'a TablePlan,
    pub database: &'a Database,
    /// None with `--unchecked-source`.
    pub inspection: Option<&'a Inspection>,
    pub session: &'a mut DatabaseSession,
    pub blocked: &'a mut BlockedOffsets,
    pub failures: Vec<Failure>,
}

impl DatabaseSession {
    pub fn new(tables: DatabaseTables) -> Self {
        let (partitions, listings, flushed) = Default::default();
        Self {
            tables,
            partitions,
            listings,
            settled: None,
            flushed,
            kept: Instant::now(),
            sent_ms: 0,
            beat_ms: None,
            is_stale: false,
            is_sound: false,
            row_counts: RowCounts::default(),
        }
    }
}

/// Forgets what was scanned if an unclean election has replaced it, and stops if that was logged already.
fn follow_election(input: RecordInput, partition: &mut PartitionScan, blocked: &mut BlockedOffsets) -> Result<()> {
    let read_until = partition.extent.read_epochs.end();
    let remedy = |_| {
        "Then take a blocking snapshot of the tables, since the election may also have lost changes that were not \
         mirrored yet."
            .into()
    };
    divergence::rewind_or_stop(
        input.source,
        input.options.accepts_divergence,
        &mut partition.extent,
        &mut partition.start.position,
        remedy,
    )?;
    if partition.extent.read_epochs.end() < read_until {
        blocked.remove(&partition.extent.id);
        *partition = partition.unscanned();
    }
    Ok(())
}

impl DatabaseCycle<'_> {
    pub fn run(mut self, survey: &PartitionSurvey, changes: &State) -> Result<CycleOutcome, Failure> {
        let input = self.input;
        let plan = self.plan;
        let is_asked = |topic: &Option<String>| {
            topic.as_ref().is_none_or(|topic| plan.topics.iter().any(|own| own.as_str() == topic))
        };
        let jobs: BTreeSet<String> =
            changes.open_mirror_flushes().into_iter().filter(|(_, topic)| is_asked(topic)).map(|(id, _)| id).collect();
        let is_flushing = input.options.once || !jobs.is_subset(&self.session.flushed);
        let is_paused = plan.topics.iter().any(|topic| changes.mirrors.of(topic.as_str(), runtime::now_ms()).is_some());
        let is_surveyed = self.survey(survey).at(Stage::Read)?;
        let is_complete = is_paused || !is_surveyed || self.log(is_flushing)?;
        let is_drained = is_surveyed && self.cut_planner(&[], is_flushing).is_drained();
        let session = &mut *self.session;
        let is_sound = session.is_sound || self.inspection.is_none();
        if !session.is_stale && is_sound && !is_paused && !input.stopping.is_cancelled() {
            let published =
                session.tables.apply(input, &plan.name, is_flushing && is_complete, is_drained).at(Stage::Write)?;
            session.is_stale = published != CommitOutcome::Committed;
            session.tables.pairs.iter_mut().try_for_each(|pair| pair.register_view()).at(Stage::Commit)?;
            if is_complete && is_surveyed {
                session.flushed = jobs;
            }
        }
        let mut progress = Progress::default();
        session.partitions.iter().for_each(|partition| progress.set(&partition.extent.id, partition.start.to_stored()));
        let is_complete = is_complete && !session.is_stale;
        if !session.is_stale
            && (input.options.once && is_complete
                || session.kept.elapsed() >= self.interval * MAINTENANCE_PERIOD_IN_INTERVALS)
        {
            self.keep().at(Stage::Maintenance)?;
        }
        self.session.tables.keys.rest().at(Stage::Write)?;
        Ok(CycleOutcome { progress: Some(progress), is_complete, failures: self.failures })
    }

    /// Gives whether every partition is known. No cut can be trusted otherwise.
    fn survey(&mut self, of_tables: &PartitionSurvey) -> Result<bool> {
        let database = self.database;
        let source = self.input.source;
        let session = &mut *self.session;
        let own = [(names::TRANSACTIONS, EventOrigin::Transactions), (names::MESSAGES, EventOrigin::Messages)];
        let own: Vec<(Topic, EventOrigin)> = own
            .into_iter()
            .filter_map(|(name, origin)| Some((database.topic(name)?, origin)))
            .filter(|_| database.meta.is_some())
            .collect();
        let topics: Vec<Topic> = own.iter().map(|(topic, _)| topic.clone()).collect();
        let of_own = block_on(source.survey(&topics, self.input.options.share, &mut session.listings));
        let mut known = std::mem::take(&mut session.partitions);
        let tables = database
            .tables
            .iter()
            .enumerate()
            .map(|(at, table)| (of_tables, table.topic.clone(), EventOrigin::Table(at)));
        for (survey, topic, origin) in tables.chain(own.into_iter().map(|(topic, origin)| (&of_own, topic, origin))) {
            let progress = session.tables.progress_of(&origin)?;
            for mut extent in survey.followed(&progress).filter(|extent| extent.id.topic == topic).cloned() {
                let mut partition = match known.iter().position(|partition| partition.extent.id == extent.id) {
                    Some(at) => known.swap_remove(at),
                    None => {
                        let position = progress.get(&extent.id).unwrap_or_default();
                        let mut resumed = extent.resuming_at(&position);
                        if block_on(source.divergence(&resumed)).context(&extent.id)?.is_none() {
                            block_on(source.learn_last_epoch(&mut resumed, &position)).context(&extent.id)?;
                        }
                        PartitionScan::new(
                            resumed,
                            origin.clone(),
                            PartitionCheckpoint::from_stored(position, &self.plan.name)?,
                        )
                    }
                };
                extent.read_epochs = std::mem::take(&mut partition.extent.read_epochs);
                (partition.is_at_end, partition.extent) = (false, extent);
                if partition.runs.is_empty() {
                    let followed = survey.followed(&progress);
                    let allows_plaintext = self.plan.rule.allows_plaintext;
                    let own = restored::end_of_duplicates(
                        source,
                        self.input.stopping,
                        followed,
                        &partition.extent,
                        partition.next,
                        allows_plaintext,
                    );
                    let own = own.context(&partition.extent.id)?;
                    if own > partition.next {
                        partition.start.position.pass(own);
                        partition = partition.unscanned();
                    }
                }
                follow_election(self.input, &mut partition, self.blocked).context(&partition.extent.id)?;
                session.partitions.push(partition);
            }
        }
        self.failures.extend(of_own.errors.iter().map(|error| Failure { stage: Stage::Read, error: error.clone() }));
        if let Some(topic) = database.heartbeats().filter(|_| source.has_brokers()) {
            let of_beats = block_on(source.survey(&[topic], self.input.options.share, &mut session.listings));
            let last = |extent| cursor::last_time(source, extent);
            session.beat_ms = session.beat_ms.max(of_beats.extents.iter().filter_map(last).max());
        }
        let heard_ms = session.beat_ms.map(|beat_ms| beat_ms.max(session.sent_ms));
        self.lakehouse.status.update(&self.plan.name, |table_status| table_status.heard_ms = heard_ms);
        Ok(of_tables.errors.is_empty() && of_own.errors.is_empty())
    }

    /// Gives whether there is no more to log.
    fn log(&mut self, is_flushing: bool) -> Result<bool, Failure> {
        let pairs = &self.session.tables.pairs;
        let logs: Vec<LogCheckpoint> =
            pairs.iter().map(|pair| pair.logged()).collect::<Result<_>>().at(Stage::Commit)?;
        let is_stuck = |partition: &PartitionScan| {
            partition.runs.front().is_some_and(|run| matches!(run.kind, RunKind::Blocked(_)))
        };
        let mut is_scanned = self.scan(&logs, is_stuck).at(Stage::Read)?;
        let mut verdict = self.review(&logs, |review, pairs, _| review.run(pairs)).at(Stage::Read)?;
        // The snapshot that it waits for may be further ahead than there is room to keep changes.
        if !verdict.errors.is_empty() && is_scanned {
            is_scanned = self.scan(&logs, |_| true).at(Stage::Read)?;
            verdict = self.review(&logs, |review, pairs, _| review.run(pairs)).at(Stage::Read)?;
        }
        self.session.is_sound = verdict.errors.is_empty() && verdict.wrong_until_us.is_none();
        if !verdict.errors.is_empty() || self.session.is_stale {
            return Ok(self.stop(verdict, is_scanned));
        }
        let mut cut = self.cut_planner(&logs, is_flushing).cut();
        let room = self.room();
        if cut.is_empty() && is_scanned && self.session.partitions.iter().any(|partition| partition.is_full(room)) {
            is_scanned = self.scan(&logs, |_| true).at(Stage::Read)?;
            cut = self.cut_planner(&logs, is_flushing).cut();
        }
        if cut.is_empty() {
            self.explain(&cut, &logs);
            return Ok(is_scanned);
        }
        if let Some(SourceSnapshot { lsn, txid, .. }) =
            cut.reload.as_ref().map(|reload| reload.snapshot).filter(|_| self.input.source.has_brokers())
        {
            let id = SnapshotId { lsn, txid };
            if self.session.settled.replace(id) != Some(id) {
                std::thread::sleep(SETTLE);
                return Ok(false);
            }
            if !self.input.options.once && self.lacks_topics().at(Stage::Read)? {
                return Ok(true);
            }
        }
        let start = self.review(&logs, |review, pairs, counts| review.check_start(&cut, pairs, counts));
        let start = start.at(Stage::Read)?;
        if !start.errors.is_empty() || self.session.is_stale {
            // A later snapshot that comes into sight now is taken in the next round.
            let was_scanned = self.session.partitions.iter().all(|partition| partition.is_at_end);
            self.scan(&logs, |_| true).at(Stage::Read)?;
            return Ok(self.stop(start, was_scanned));
        }
        let wrong_until_us = verdict.wrong_until_us.max(start.wrong_until_us);
        let loaded_us = cut.reload.as_ref().map(|reload| reload.snapshot.time_us);
        let reached_us = cut.through.map(|end| end.time_us + 999).max(loaded_us);
        cut.uneven_until_us = cut.uneven_until_us.max(wrong_until_us.filter(|until_us| Some(*until_us) > reached_us));
        self.session.is_sound = wrong_until_us.is_none();
        let session = &mut *self.session;
        let logged = session.tables.log(self.input, self.database, &session.partitions, &cut, self.inspection);
        let (published, positions, counts) = match logged {
            Ok(done) => done,
            Err(IngestError::Failed(error)) => return Err(error).at(Stage::Write),
            Err(halt) => {
                // One that was known already would be met again at once.
                if let IngestError::Blocked(id, offset, error) = halt
                    && let Some(error) = self.blocked.entry(id).or_default().insert(offset, error)
                {
                    return Err(error).at(Stage::Decode);
                }
                session.is_stale = true;
                return Ok(false);
            }
        };
        session.is_stale = published != CommitOutcome::Committed;
        if published == CommitOutcome::LostConflict {
            return Ok(false);
        }
        self.lakehouse.status.note_counts(&self.plan.name, &counts);
        let is_all = is_scanned
            && session.is_sound
            && cut.reload.is_none()
            && session.partitions.iter().all(|partition| partition.is_at_end && !partition.is_full(room));
        for ((partition, taken), checkpoint) in session.partitions.iter_mut().zip(&cut.taken).zip(positions) {
            self.blocked
                .entry(partition.extent.id.clone())
                .and_modify(|blocked| *blocked = blocked.split_off(&checkpoint.position.next));
            if cut.reload.is_some() {
                *partition = PartitionScan::new(partition.extent.clone(), partition.origin.clone(), checkpoint);
            } else if *taken > 0 {
                partition.advance(*taken, checkpoint);
            }
        }
        let has_snapshot = session.partitions.iter().any(|partition| partition.runs.iter().any(|run| run.blocks()));
        if is_all && !has_snapshot {
            self.explain(&cut, &logs);
        }
        Ok(is_all && !has_snapshot)
    }

    /// Runs a check that may store what it finds with the change logs.
    fn review(
        &mut self,
        logs: &[LogCheckpoint],
        check: impl FnOnce(&Review, &mut [TablePair], &mut RowCounts) -> Result<Verdict>,
    ) -> Result<Verdict> {
        let Some(inspection) = self.inspection else { return Ok(Verdict::default()) };
        let snapshots = self.cut_planner(logs, false).snapshots();
        let whole = snapshots.iter().filter(|snapshot| snapshot.is_of_database()).map(|snapshot| snapshot.loaded);
        let DatabaseSession { tables, partitions, row_counts, is_stale, .. } = &mut *self.session;
        let review = Review { inspection, database: self.database, partitions, logs, whole_snapshots: whole.collect() };
        let snapshot_ids = |pairs: &[TablePair]| -> Vec<_> {
            pairs.iter().map(|pair| pair.log.metadata().current_snapshot_id()).collect()
        };
        let before = snapshot_ids(&tables.pairs);
        let verdict = check(&review, &mut tables.pairs, row_counts)?;
        *is_stale |= snapshot_ids(&tables.pairs) != before;
        Ok(verdict)
    }

    /// Reports why nothing is committed, once all that might lead on is in sight. Gives whether that is so.
    fn stop(&mut self, verdict: Verdict, is_scanned: bool) -> bool {
        let is_certain = is_scanned && !self.session.is_stale;
        let errors = verdict.errors.into_iter().filter(|_| is_certain);
        self.failures.extend(errors.map(|error| Failure { stage: Stage::Read, error }));
        is_certain
    }

    fn room(&self) -> usize {
        (MOST_RUNS / self.session.partitions.len().max(1)).max(LEAST_RUNS)
    }

    fn settings(&self, logs: &[LogCheckpoint], is_far: impl Fn(&PartitionScan) -> bool) -> Result<Vec<ScanSettings>> {
        let partitions = &self.session.partitions;
        let batch = self.session.tables.database_checkpoint()?;
        let setting = |partition: &PartitionScan| {
            let table = if let EventOrigin::Table(at) = partition.origin { Some(&logs[at]) } else { None };
            ScanSettings {
                loaded: table.map_or(batch.snapshot, |log| log.snapshot),
                room: self.room(),
                is_far: table.is_some() && is_far(partition),
            }
        };
        Ok(partitions.iter().map(setting).collect())
    }

    /// Gives whether each lane got as far as it could.
    fn scan(&mut self, logs: &[LogCheckpoint], is_far: impl Fn(&PartitionScan) -> bool) -> Result<bool> {
        let settings = self.settings(logs, is_far)?;
        let began = Instant::now();
        let input = self.input;
        let is_over = || began.elapsed() > LONGEST_SCAN || input.stopping.is_cancelled();
        let mut scanner = Scanner::new(input, self.planner, self.database, self.blocked);
        let partitions = &mut self.session.partitions;
        let mut wanting: Vec<usize> = (0..partitions.len()).filter(|at| !partitions[*at].is_at_end).collect();
        // The one that is furthest behind in time, since no cut can pass it.
        while let Some(next) =
            (0..wanting.len()).min_by_key(|at| partitions[wanting[*at]].last.sent_ms).filter(|_| !is_over())
        {
            let partition = &mut partitions[wanting[next]];
            let setting = &settings[wanting[next]];
            if !scanner.take_turn(partition, setting, &is_over).context(&partition.extent.id)? {
                wanting.swap_remove(next);
            }
            self.session.sent_ms = self.session.sent_ms.max(partition.last.sent_ms);
        }
        Ok(wanting.is_empty())
    }

    fn cut_planner<'s>(&'s self, logs: &'s [LogCheckpoint], is_flushing: bool) -> CutPlanner<'s> {
        let DatabaseSession { partitions, sent_ms, beat_ms, .. } = &*self.session;
        // Where there are heartbeats, the silence of a Debezium that has died does not count.
        let now_ms = beat_ms.map_or(runtime::now_ms(), |beat_ms| beat_ms.max(*sent_ms));
        CutPlanner {
            partitions,
            logs,
            follows_transactions: self.database.meta.is_some(),
            has_every_table: self.database.topic("any.table").is_some_and(|topic| self.planner.captures(&topic)),
            is_live: self.input.source.has_brokers(),
            skips_gaps: self.input.options.skip_gaps,
            is_quiet: partitions.iter().all(|partition| partition.is_at_end)
                && (is_flushing || now_ms - sent_ms >= QUIET_AFTER_MS),
            room: self.room(),
            now_ms,
        }
    }

    /// Whether the database has a topic that is newer than the plan.
    fn lacks_topics(&self) -> Result<bool> {
        let mut topics = BTreeSet::new();
        block_on(self.planner.find_topics(self.input.source, &mut topics)).pop().map_or(Ok(()), Err)?;
        let is_own = |topic: &Topic| names::parts(topic).is_some_and(|[prefix, ..]| prefix == self.database.prefix);
        Ok(self.database.meta.is_some()
            && topics
                .iter()
                .any(|topic| is_own(topic) && self.planner.captures(topic) && !self.plan.topics.contains(topic)))
    }

    fn explain(&mut self, cut: &Cut, logs: &[LogCheckpoint]) {
        let cut_planner = self.cut_planner(logs, false);
        let errors = cut_planner.faults(cut, self.database);
        if let Some((kind, _)) =
            cut_planner.awaited(cut, self.database).filter(|_| errors.is_empty() && self.input.options.once)
        {
            tracing::warn!("{}: {kind}", self.plan.name);
        }
        self.failures.extend(errors.into_iter().map(|error| Failure { stage: Stage::Decode, error }));
    }

    fn keep(&mut self) -> Result<()> {
        let mut errors = Vec::new();
        self.session.is_stale = !self.session.tables.keep(self.input.stopping, &mut errors)?;
        self.session.kept = Instant::now();
        for error in errors.into_iter().map(|error| error.context(format_args!("upkeep of {}", self.plan.name))) {
            tracing::warn!("{error}");
            self.lakehouse.status.note_failure(&self.plan.name, &Failure { stage: Stage::Maintenance, error });
        }
        // A gap may have been mended, a schema registered, or the table dropped.
        let partitions = &self.session.partitions;
        for partition in partitions
            .iter()
            .filter(|partition| matches!(partition.origin, EventOrigin::Table(at) if ingest::last_drop(partitions, at).is_some()))
        {
            self.blocked.remove(&partition.extent.id);
        }
        let logs: Vec<LogCheckpoint> =
            self.session.tables.pairs.iter().map(|pair| pair.logged()).collect::<Result<_>>()?;
        let settings = self.settings(&logs, |_| false)?;
        let mut scanner = Scanner::new(self.input, self.planner, self.database, self.blocked);
        for (partition, setting) in self.session.partitions.iter_mut().zip(&settings) {
            let place = |partition: &PartitionScan| partition.fault().map(|(at, _)| partition.offset_of(at));
            if place(partition).is_some() {
                let mut again = partition.unscanned();
                scanner.take_turn(&mut again, setting, &|| self.input.stopping.is_cancelled())?;
                if place(&again) != place(partition) {
                    *partition = again;
                }
            }
        }
        Ok(())
    }
}
