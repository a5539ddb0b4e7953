//! One commit cycle of one database: scan ahead, write the change logs up to a consistent cut, and apply them if due.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use coldlog_core::control::ControlState;
use coldlog_format::kafka::Topic;

use super::{
    changelog::{ingest, ingest::IngestError},
    checkpoint::{LogCheckpoint, SourceSnapshot},
    checks::{Inspection, Review, ReviewOutcome, RowCounts},
    lsn::Lsn,
    names,
    names::Database,
    partition_checkpoint::PartitionCheckpoint,
    scan::{
        cut::{Cut, CutPlanner},
        partition_scan::{EventOrigin, PartitionScan, RunKind},
        scanner::{BlockedOffsets, PartitionScanOptions, Scanner},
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
    source::{ListingCache, PartitionExtent, PartitionSurvey, cursor, divergence},
    status::{AtStage, Failure, Stage},
};

const MAX_SCAN_TIME: Duration = Duration::from_secs(10);
/// The limit on buffered runs (see `EventRun`) across all of a database's partitions. Each run takes about 200 bytes.
const MAX_RUNS_PER_DATABASE: usize = 200_000;
const MIN_RUNS_PER_PARTITION: usize = 200;
/// How long Debezium must have sent no events before it counts as idle.
const QUIET_AFTER_MS: i64 = 5000;
/// How long to wait before loading a Debezium snapshot. Rows that were sent before its last row may still be in flight
/// to other partitions.
const SNAPSHOT_SETTLE_TIME: Duration = Duration::from_secs(1);

/// The state that one commit cycle leaves for the next. It is only a cache, and is dropped after any failure.
pub struct DatabaseSession {
    tables: DatabaseTables,
    partitions: Vec<PartitionScan>,
    listings: ListingCache,
    /// The Debezium snapshot for which the mirror has already waited `SNAPSHOT_SETTLE_TIME`.
    settled_snapshot: Option<SnapshotId>,
    /// The IDs of the flush jobs that have been completed.
    completed_flushes: BTreeSet<String>,
    /// The latest timestamp of any scanned record.
    sent_ms: i64,
    /// The timestamp of Debezium's latest heartbeat.
    heartbeat_ms: Option<i64>,
    /// True if the tables may have changed since the partitions' checkpoints were read from them.
    pub is_stale: bool,
    /// True once a source check has found that no change log needs a snapshot to become correct.
    is_verified: bool,
    row_counts: RowCounts,
}

/// The identity of one of Debezium's snapshots.
#[derive(Clone, Copy, PartialEq)]
struct SnapshotId {
    lsn: Lsn,
    txid: Option<i64>,
}

/// The inputs and state of one commit cycle.
pub struct DatabaseCycle<'a> {
    pub input: RecordInput<'a>,
    pub lakehouse: &'a Arc<Lakehouse>,
    pub planner: &'a Planner,
    /// The time between commits.
    pub interval: Duration,
    pub plan: &'a TablePlan,
    pub database: &'a Database,
    /// The result of the source check, or `None` with `--unchecked-source`.
    pub inspection: Option<&'a Inspection>,
    pub session: &'a mut DatabaseSession,
    pub blocked: &'a mut BlockedOffsets,
    pub last_maintenance: &'a mut Instant,
    /// The failures to report that do not abort the cycle.
    pub failures: Vec<Failure>,
}

impl DatabaseSession {
    pub fn new(tables: DatabaseTables) -> Self {
        Self {
            tables,
            partitions: Vec::new(),
            listings: ListingCache::default(),
            settled_snapshot: None,
            completed_flushes: BTreeSet::new(),
            sent_ms: 0,
            heartbeat_ms: None,
            is_stale: false,
            is_verified: false,
            row_counts: RowCounts::default(),
        }
    }

    /// Limits the memory for reading a large row of any table.
    pub fn limit_row_memory(&mut self, bytes: usize) {
        for pair in &mut self.tables.pairs {
            pair.log.row_memory = bytes;
            pair.state.row_memory = bytes;
        }
    }

    /// Fails if a current-state table is behind its change log.
    fn require_applied(&self) -> Result<()> {
        for pair in &self.tables.pairs {
            if pair.unapplied()? > 0 {
                bail!(
                    Deferred,
                    "{} is behind its change log, because the mirror waits for the events that bring all tables to the \
                     same transaction; run it again once Debezium has sent them",
                    pair.state.name
                );
            }
        }
        Ok(())
    }
}

/// Discards scanned events that an unclean leader election has replaced. Fails if they are already in a change log,
/// unless the operator has accepted divergence.
fn handle_unclean_election(
    input: RecordInput,
    partition: &mut PartitionScan,
    blocked: &mut BlockedOffsets,
) -> Result<()> {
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
    /// Runs the cycle, and table maintenance if that is due.
    pub fn run(mut self, survey: &PartitionSurvey, control: &ControlState) -> Result<CycleOutcome, Failure> {
        let input = self.input;
        let plan = self.plan;
        let applies_to_database = |topic: &Option<String>| {
            topic.as_ref().is_none_or(|topic| plan.topics.iter().any(|planned| planned.as_str() == topic))
        };
        let jobs: BTreeSet<String> = control
            .open_mirror_flushes()
            .into_iter()
            .filter(|(_, topic)| applies_to_database(topic))
            .map(|(id, _)| id)
            .collect();
        let is_flushing = input.options.once || !jobs.is_subset(&self.session.completed_flushes);
        let is_paused = plan
            .topics
            .iter()
            .any(|topic| control.mirror_pauses.for_topic(topic.as_str(), runtime::now_ms()).is_some());
        let is_surveyed = self.survey(survey).at(Stage::Read)?;
        let is_complete = is_paused || !is_surveyed || self.write_change_logs(is_flushing)?;
        let is_drained = is_surveyed && self.cut_planner(&[], is_flushing).is_drained();
        let session = &mut *self.session;
        let is_verified = session.is_verified || self.inspection.is_none();
        if !session.is_stale && is_verified && !is_paused && !input.stopping.is_cancelled() {
            let published =
                session.tables.apply(input, &plan.name, is_flushing && is_complete, is_drained).at(Stage::Write)?;
            session.is_stale = published != CommitOutcome::Committed;
            session.tables.pairs.iter_mut().try_for_each(|pair| pair.register_view()).at(Stage::Commit)?;
            if is_complete && is_surveyed {
                session.completed_flushes = jobs;
            }
        }
        let mut progress = Progress::default();
        session.partitions.iter().for_each(|partition| progress.set(&partition.extent.id, partition.start.to_stored()));
        let is_complete = is_complete && !session.is_stale;
        if input.options.once && is_complete && !is_paused && self.failures.is_empty() {
            self.failures.extend(session.require_applied().at(Stage::Write).err());
        }
        // The next cycle continues from this one's scan. If it failed at a large event, that scan would be lost.
        let mut must_run_alone = input.is_alone && !is_complete;
        if !session.is_stale
            && (input.options.once && is_complete
                || self.last_maintenance.elapsed() >= self.interval * MAINTENANCE_PERIOD_IN_INTERVALS)
        {
            must_run_alone |= !self.maintain().at(Stage::Maintenance)?;
        }
        self.session.tables.keys.release_memory().at(Stage::Write)?;
        let is_complete = is_complete && !must_run_alone;
        Ok(CycleOutcome { progress: Some(progress), is_complete, must_run_alone, failures: self.failures })
    }

    /// Refreshes the list of partitions and their offset ranges. Returns true if every partition is known, which a
    /// consistent cut requires.
    fn survey(&mut self, table_survey: &PartitionSurvey) -> Result<bool> {
        let database = self.database;
        let source = self.input.source;
        let session = &mut *self.session;
        let metadata_topics =
            [(names::TRANSACTIONS, EventOrigin::Transactions), (names::MESSAGES, EventOrigin::Messages)];
        let metadata_topics: Vec<(Topic, EventOrigin)> = metadata_topics
            .into_iter()
            .filter_map(|(name, origin)| Some((database.topic(name)?, origin)))
            .filter(|_| database.meta.is_some())
            .collect();
        let topics: Vec<Topic> = metadata_topics.iter().map(|(topic, _)| topic.clone()).collect();
        let metadata_survey = block_on(source.survey(&topics, self.input.options.share, &mut session.listings));
        let mut known: HashMap<_, _> =
            session.partitions.drain(..).map(|partition| (partition.extent.id.clone(), partition)).collect();
        let by_topic: HashMap<&Topic, &[PartitionExtent]> =
            [table_survey, &metadata_survey].into_iter().flat_map(PartitionSurvey::by_topic).collect();
        let tables =
            database.tables.iter().enumerate().map(|(at, table)| (table.topic.clone(), EventOrigin::Table(at)));
        for (topic, origin) in tables.chain(metadata_topics) {
            let progress = session.tables.progress_of(&origin)?;
            let survey = PartitionSurvey {
                extents: by_topic.get(&topic).copied().unwrap_or_default().to_vec(),
                ..PartitionSurvey::default()
            };
            let by_name = survey.followed_by_name(&progress);
            for mut extent in survey.followed(&progress).cloned() {
                let mut partition = match known.remove(&extent.id) {
                    Some(partition) => partition,
                    None => {
                        let position = progress.get(&extent.id).unwrap_or_default();
                        let mut resumed = extent.resuming_at(&position);
                        if block_on(source.divergence(&resumed)).context(&extent.id)?.is_none() {
                            block_on(source.learn_last_epoch(&mut resumed, &position, self.input.read_limits()))
                                .context(&extent.id)?;
                        }
                        PartitionScan::new(
                            resumed,
                            origin.clone(),
                            PartitionCheckpoint::from_stored(position, &self.plan.name)?,
                        )
                    }
                };
                extent.read_epochs = std::mem::take(&mut partition.extent.read_epochs);
                partition.is_at_end = false;
                partition.extent = extent;
                if partition.runs.is_empty() {
                    let followed = by_name[&(&topic, partition.extent.id.number)].iter().copied();
                    let allows_plaintext = self.plan.rule.allows_plaintext;
                    let duplicates_end = restored::end_of_duplicates(
                        self.input,
                        followed,
                        &partition.extent,
                        partition.next,
                        allows_plaintext,
                    );
                    let duplicates_end = duplicates_end.context(&partition.extent.id)?;
                    if duplicates_end > partition.next {
                        partition.start.position.advance_to(duplicates_end);
                        partition = partition.unscanned();
                    }
                }
                handle_unclean_election(self.input, &mut partition, self.blocked).context(&partition.extent.id)?;
                session.partitions.push(partition);
            }
        }
        self.failures
            .extend(metadata_survey.errors.iter().map(|error| Failure { stage: Stage::Read, error: error.clone() }));
        if let Some(topic) = database.heartbeats().filter(|_| source.has_brokers()) {
            let heartbeat_survey = block_on(source.survey(&[topic], self.input.options.share, &mut session.listings));
            let last = |extent| cursor::last_timestamp(source, extent);
            session.heartbeat_ms = session.heartbeat_ms.max(heartbeat_survey.extents.iter().filter_map(last).max());
        }
        let last_heard_ms = session.heartbeat_ms.map(|heartbeat_ms| heartbeat_ms.max(session.sent_ms));
        self.lakehouse.status.update(&self.plan.name, |table_status| table_status.last_source_event_ms = last_heard_ms);
        Ok(table_survey.errors.is_empty() && metadata_survey.errors.is_empty())
    }

    /// Scans ahead, chooses a cut and commits it to the change logs. Returns true if nothing more can be logged now.
    fn write_change_logs(&mut self, is_flushing: bool) -> Result<bool, Failure> {
        let pairs = &self.session.tables.pairs;
        let logs: Vec<LogCheckpoint> =
            pairs.iter().map(|pair| pair.logged()).collect::<Result<_>>().at(Stage::Commit)?;
        let is_stuck = |partition: &PartitionScan| {
            partition.runs.front().is_some_and(|run| matches!(run.kind, RunKind::Blocked(_)))
        };
        let mut is_scanned = self.scan(&logs, is_stuck).at(Stage::Read)?;
        let mut outcome = self.review(&logs, |review, pairs, _| review.run(pairs)).at(Stage::Read)?;
        // The Debezium snapshot that resolves the errors may lie beyond the limit on buffered runs, so scan past that
        // limit.
        if !outcome.errors.is_empty() && is_scanned {
            is_scanned = self.scan(&logs, |_| true).at(Stage::Read)?;
            outcome = self.review(&logs, |review, pairs, _| review.run(pairs)).at(Stage::Read)?;
        }
        self.session.is_verified = outcome.errors.is_empty() && outcome.incorrect_until_us.is_none();
        if !outcome.errors.is_empty() || self.session.is_stale {
            return Ok(self.report_review_errors(outcome, is_scanned));
        }
        let mut cut = self.cut_planner(&logs, is_flushing).cut();
        let max_runs = self.max_runs();
        if cut.is_empty() && is_scanned && self.session.partitions.iter().any(|partition| partition.is_full(max_runs)) {
            is_scanned = self.scan(&logs, |_| true).at(Stage::Read)?;
            cut = self.cut_planner(&logs, is_flushing).cut();
        }
        if cut.is_empty() {
            self.report_stall(&cut, &logs);
            return Ok(is_scanned);
        }
        if let Some(SourceSnapshot { lsn, txid, .. }) =
            cut.reload.as_ref().map(|reload| reload.snapshot).filter(|_| self.input.source.has_brokers())
        {
            let id = SnapshotId { lsn, txid };
            if self.session.settled_snapshot.replace(id) != Some(id) {
                std::thread::sleep(SNAPSHOT_SETTLE_TIME);
                return Ok(false);
            }
            if !self.input.options.once && self.has_unplanned_topics().at(Stage::Read)? {
                return Ok(true);
            }
        }
        let start = self.review(&logs, |review, pairs, counts| review.check_start(&cut, pairs, counts));
        let start = start.at(Stage::Read)?;
        if !start.errors.is_empty() || self.session.is_stale {
            // If this scan finds a later snapshot, the next commit cycle loads it.
            let was_scanned = self.session.partitions.iter().all(|partition| partition.is_at_end);
            self.scan(&logs, |_| true).at(Stage::Read)?;
            return Ok(self.report_review_errors(start, was_scanned));
        }
        let incorrect_until_us = outcome.incorrect_until_us.max(start.incorrect_until_us);
        let loaded_us = cut.reload.as_ref().map(|reload| reload.snapshot.time_us);
        let reached_us = cut.last_end.map(|end| end.time_us + 999).max(loaded_us);
        cut.inconsistent_until_us =
            cut.inconsistent_until_us.max(incorrect_until_us.filter(|until_us| Some(*until_us) > reached_us));
        self.session.is_verified = incorrect_until_us.is_none();
        let session = &mut *self.session;
        let logged = session.tables.commit_cut(self.input, self.database, &session.partitions, &cut, self.inspection);
        let (published, positions, counts) = match logged {
            Ok(done) => done,
            Err(IngestError::Failed(error)) => return Err(error).at(Stage::Write),
            Err(interruption) => {
                // A new blocked offset is handled by scanning again. If it was blocked already, another attempt would
                // fail in the same way, so return the error.
                if let IngestError::Blocked(id, offset, error) = interruption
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
        let is_caught_up = is_scanned
            && session.is_verified
            && cut.reload.is_none()
            && session.partitions.iter().all(|partition| partition.is_at_end && !partition.is_full(max_runs));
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
        if is_caught_up && !has_snapshot {
            self.report_stall(&cut, &logs);
        }
        Ok(is_caught_up && !has_snapshot)
    }

    /// Runs a check against the source. Marks the session stale if a change log's current Iceberg snapshot has changed
    /// meanwhile.
    fn review(
        &mut self,
        logs: &[LogCheckpoint],
        check: impl FnOnce(&Review, &mut [TablePair], &mut RowCounts) -> Result<ReviewOutcome>,
    ) -> Result<ReviewOutcome> {
        let Some(inspection) = self.inspection else { return Ok(ReviewOutcome::default()) };
        let snapshots = self.cut_planner(logs, false).snapshots();
        let database_wide =
            snapshots.iter().filter(|snapshot| snapshot.covers_database()).map(|snapshot| snapshot.loaded);
        let DatabaseSession { tables, partitions, row_counts, is_stale, .. } = &mut *self.session;
        let review = Review {
            inspection,
            database: self.database,
            partitions,
            logs,
            database_snapshots: database_wide.collect(),
        };
        let snapshot_ids = |pairs: &[TablePair]| -> Vec<_> {
            pairs.iter().map(|pair| pair.log.metadata().current_snapshot_id()).collect()
        };
        let before = snapshot_ids(&tables.pairs);
        let outcome = check(&review, &mut tables.pairs, row_counts)?;
        *is_stale |= snapshot_ids(&tables.pairs) != before;
        Ok(outcome)
    }

    /// Reports the review's errors, unless scanning further might resolve them. Returns true if they are final.
    fn report_review_errors(&mut self, outcome: ReviewOutcome, is_scanned: bool) -> bool {
        let is_certain = is_scanned && !self.session.is_stale;
        let errors = outcome.errors.into_iter().filter(|_| is_certain);
        self.failures.extend(errors.map(|error| Failure { stage: Stage::Read, error }));
        is_certain
    }

    /// Returns the limit on buffered event runs for each partition.
    fn max_runs(&self) -> usize {
        (MAX_RUNS_PER_DATABASE / self.session.partitions.len().max(1)).max(MIN_RUNS_PER_PARTITION)
    }

    fn all_scan_options(
        &self,
        logs: &[LogCheckpoint],
        scans_past_limit: impl Fn(&PartitionScan) -> bool,
    ) -> Result<Vec<PartitionScanOptions>> {
        let partitions = &self.session.partitions;
        let checkpoint = self.session.tables.database_checkpoint()?;
        let scan_options = |partition: &PartitionScan| {
            let table = if let EventOrigin::Table(at) = partition.origin { Some(&logs[at]) } else { None };
            PartitionScanOptions {
                loaded: table.map_or(checkpoint.snapshot, |log| log.snapshot),
                max_runs: self.max_runs(),
                scans_past_limit: table.is_some() && scans_past_limit(partition),
            }
        };
        Ok(partitions.iter().map(scan_options).collect())
    }

    /// Scans the partitions for up to `MAX_SCAN_TIME`. Returns true if every partition reached its end, a blocked
    /// record or the limit on buffered runs.
    fn scan(&mut self, logs: &[LogCheckpoint], scans_past_limit: impl Fn(&PartitionScan) -> bool) -> Result<bool> {
        let all_scan_options = self.all_scan_options(logs, scans_past_limit)?;
        let began = Instant::now();
        let input = self.input;
        let should_stop = || began.elapsed() > MAX_SCAN_TIME || input.stopping.is_cancelled();
        let mut scanner = Scanner::new(input, self.planner, self.database, self.blocked);
        let partitions = &mut self.session.partitions;
        // Scan the partition that is furthest behind in time first, because no cut can pass it.
        let unfinished = partitions.iter().enumerate().filter(|(_, partition)| !partition.is_at_end);
        let mut unfinished: BinaryHeap<_> =
            unfinished.map(|(at, partition)| Reverse((partition.last.sent_ms, at))).collect();
        while !should_stop()
            && let Some(Reverse((_, at))) = unfinished.pop()
        {
            let partition = &mut partitions[at];
            if scanner.scan_chunk(partition, &all_scan_options[at], &should_stop).context(&partition.extent.id)? {
                unfinished.push(Reverse((partition.last.sent_ms, at)));
            }
            self.session.sent_ms = self.session.sent_ms.max(partition.last.sent_ms);
        }
        Ok(unfinished.is_empty())
    }

    fn cut_planner<'s>(&'s self, logs: &'s [LogCheckpoint], is_flushing: bool) -> CutPlanner<'s> {
        let DatabaseSession { partitions, sent_ms, heartbeat_ms, .. } = &*self.session;
        // Use heartbeats as the clock if there are any, so that a dead connector is not mistaken for an idle one.
        let now_ms = heartbeat_ms.map_or(runtime::now_ms(), |heartbeat_ms| heartbeat_ms.max(*sent_ms));
        CutPlanner {
            partitions,
            logs,
            follows_transactions: self.database.meta.is_some(),
            has_every_table: self.database.topic("any.table").is_some_and(|topic| self.planner.captures(&topic)),
            is_live: self.input.source.has_brokers(),
            skips_gaps: self.input.options.skip_gaps,
            is_quiet: partitions.iter().all(|partition| partition.is_at_end)
                && (is_flushing || now_ms - sent_ms >= QUIET_AFTER_MS),
            max_runs: self.max_runs(),
            now_ms,
        }
    }

    /// Returns true if the database has a topic that was created after the plan was made.
    fn has_unplanned_topics(&self) -> Result<bool> {
        let mut topics = BTreeSet::new();
        block_on(self.planner.find_topics(self.input.source, &mut topics)).pop().map_or(Ok(()), Err)?;
        let has_prefix =
            |topic: &Topic| names::split_topic(topic).is_some_and(|[prefix, ..]| prefix == self.database.prefix);
        Ok(self.database.meta.is_some()
            && topics
                .iter()
                .any(|topic| has_prefix(topic) && self.planner.captures(topic) && !self.plan.topics.contains(topic)))
    }

    /// Reports why the cut could not go further.
    fn report_stall(&mut self, cut: &Cut, logs: &[LogCheckpoint]) {
        let cut_planner = self.cut_planner(logs, false);
        let mut errors = cut_planner.stall_errors(cut, self.database);
        if let Some((message, _)) =
            cut_planner.wait_reason(cut, self.database).filter(|_| errors.is_empty() && self.input.options.once)
        {
            // A busy database always has an unfinished transaction, but a table that awaits a snapshot is out of date.
            if cut_planner.snapshots().is_empty() {
                tracing::warn!("{}: {message}", self.plan.name);
            } else {
                errors.push(Error::new(Kind::Deferred, message));
            }
        }
        self.failures.extend(errors.into_iter().map(|error| Failure { stage: Stage::Decode, error }));
    }

    /// Maintains the tables, and rescans blocked partitions in case they can now continue. Returns false if a large row
    /// needs a cycle that runs alone.
    fn maintain(&mut self) -> Result<bool> {
        let mut errors = Vec::new();
        self.session.is_stale = !self.session.tables.maintain(self.input.stopping, &mut errors)?;
        if errors.iter().any(|error| self.input.must_run_alone_for(error)) {
            return Ok(false);
        }
        *self.last_maintenance = Instant::now();
        for error in errors.into_iter().map(|error| error.context(format_args!("maintenance of {}", self.plan.name))) {
            tracing::warn!("{error}");
            self.lakehouse.status.note_failure(&self.plan.name, &Failure { stage: Stage::Maintenance, error });
        }
        // A partition may be able to continue now, because a gap was repaired, a schema was registered, or the source
        // table was dropped.
        let partitions = &self.session.partitions;
        let dropped = ingest::last_drops(partitions);
        for partition in partitions
            .iter()
            .filter(|partition| matches!(partition.origin, EventOrigin::Table(at) if dropped.contains_key(&at)))
        {
            self.blocked.remove(&partition.extent.id);
        }
        let logs: Vec<LogCheckpoint> =
            self.session.tables.pairs.iter().map(|pair| pair.logged()).collect::<Result<_>>()?;
        let all_scan_options = self.all_scan_options(&logs, |_| false)?;
        let mut scanner = Scanner::new(self.input, self.planner, self.database, self.blocked);
        for (partition, scan_options) in self.session.partitions.iter_mut().zip(&all_scan_options) {
            let error_offset =
                |partition: &PartitionScan| partition.first_error().map(|(at, _)| partition.offset_of(at));
            if error_offset(partition).is_some() {
                let mut rescanned = partition.unscanned();
                scanner.scan_chunk(&mut rescanned, scan_options, &|| self.input.stopping.is_cancelled())?;
                if error_offset(&rescanned) != error_offset(partition) {
                    *partition = rescanned;
                }
            }
        }
        Ok(true)
    }
}
