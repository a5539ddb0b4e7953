//! Runs one commit cycle of a table: loads its progress, reads records from there, and commits them with the new
//! progress.
//!
//! No state is carried between cycles, so a crash, a concurrent writer or a failed commit costs at most one cycle's
//! work.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coldlog_common::{
    error::{Error, Kind, Result},
    memory_budget::OverBudget,
    runtime,
};
use coldlog_core::{
    control::{Control, ControlState, Seek},
    policy::MirrorLimits,
    read::Batch,
};
use coldlog_format::kafka::{Offset, PartitionId, records::Record};
use coldlog_kafka_client::FetchSize;

use super::sink::{PositionChange, Sink, SinkSummary};
use crate::{
    blocking_pool::{BlockingPool, block_on},
    commit_cycle::{CycleOutcome, RecordInput},
    dead_letter,
    iceberg::{
        catalog::version_hint,
        lakehouse::Lakehouse,
        progress::{Position, Progress},
        replace,
    },
    plan::TablePlan,
    restored::{DuplicateDetector, DuplicateStatus},
    settings::Format,
    source::{
        OldestRecord, PartitionExtent, PartitionSurvey, ReadResult, divergence, fetch_size,
        records::{Chunk, Chunker},
        throttle,
    },
    status::{AtStage, Failure, SkipCause, Stage, StatusRegistry},
};

/// The time limit of a cycle, unless the commit interval is longer.
const MAX_DURATION: Duration = Duration::from_secs(30);
/// The time limit of a cycle while another table waits for its thread.
const MAX_DURATION_IF_CONTENDED: Duration = Duration::from_secs(2);
/// A cycle ends once it has more data files than this.
const MAX_FILES: usize = 1000;
/// The number of bytes that are read from one partition before the next has its turn. It is large because read-ahead
/// helps only during a long sequential read.
const TURN_BYTES: u64 = 256 << 20;
/// The number of partitions whose first fetches are sent together.
const OVERLAPPED_PARTITIONS: usize = 32;
/// The size of such a fetch. It is small, because each result stays in memory until its partition has its turn.
const FIRST_FETCH: FetchSize = FetchSize { max_bytes: 256 << 10, max_batch_bytes: 512 << 10 };

/// The signals that end a commit cycle before it has read everything.
#[derive(Clone, Copy)]
pub struct CycleLimits<'a> {
    /// The time between commits. A cycle may last at least this long, unless another table waits for its thread.
    pub interval: Duration,
    /// The pool that the cycle runs on.
    pub threads: &'a BlockingPool,
    /// The source of control commands. A new command ends the cycle.
    pub control: &'a Control,
}

struct TopicCycle<'a> {
    limits: CycleLimits<'a>,
    input: RecordInput<'a>,
    plan: &'a TablePlan,
    sink: Sink<'a>,
    began: Instant,
    /// The control commands that were known when the cycle started. A new command ends the cycle.
    commands: &'a ControlState,
    /// True if a partition has stopped at a batch or a record that is too large while other jobs run.
    must_run_alone: bool,
}

struct PartitionCursor<'a> {
    /// The detector of restored records, if the table has another topic of this name.
    duplicates: Option<DuplicateDetector<'a>>,
    extent: PartitionExtent,
    /// The position in the table's progress when the cycle started.
    before: Option<Position>,
    /// The position that the cycle has reached.
    position: Position,
    policy: MirrorLimits,
    is_done: bool,
    /// The result of the first fetch, if it was made ahead of the partition's turn.
    first_read: Option<Result<ReadResult>>,
}

enum Interruption {
    /// The cycle has reached a limit, and commits what it has read.
    CycleEnded,
    Failed(Failure),
}

impl From<Failure> for Interruption {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Runs one commit cycle of the plan's table.
pub fn run(
    input: RecordInput,
    lakehouse: &Arc<Lakehouse>,
    limits: CycleLimits,
    plan: &TablePlan,
    survey: &PartitionSurvey,
    commands: &ControlState,
) -> Result<CycleOutcome, Failure> {
    let mut table = plan.layout().open(lakehouse).at(Stage::Commit)?.with_row_memory(input.record_memory());
    replace::repair_after_rollback(&mut table, &plan.rule).at(Stage::Write)?;
    let mut progress = Progress::of(&table).at(Stage::Commit)?;
    let appended_through = dead_letter::append_staged(&table, &progress).at(Stage::Commit)?;
    let is_first = table.metadata().current_snapshot_id().is_none();
    // The dead-letter table is created now, so that a query on it returns no rows instead of failing.
    if plan.rule.format != Format::Raw && is_first {
        dead_letter::open(lakehouse, &plan.name).at(Stage::Commit)?;
    }
    let sink = Sink::new(input, table, &plan.rule).at(Stage::Write)?;
    let mut cycle = TopicCycle { limits, input, plan, sink, began: Instant::now(), commands, must_run_alone: false };
    let by_name = survey.followed_by_name(&progress);
    let mut cursors: Vec<PartitionCursor> = survey
        .followed(&progress)
        .map(|extent| cycle.cursor(&by_name[&(&extent.id.topic, extent.id.number)], extent, &progress))
        .collect();
    let mut failures = cycle.read_all(&mut cursors)?;
    cursors
        .iter_mut()
        .for_each(|cursor| cursor.position.epochs = cursor.extent.read_epochs.before(cursor.position.next));
    let moved = cursors.iter().filter(|cursor| cursor.before.as_ref() != Some(&cursor.position));
    let moves: Vec<PositionChange> = moved
        .map(|cursor| PositionChange { id: &cursor.extent.id, from: &cursor.before, to: &cursor.position })
        .collect();
    let mut table = cycle.sink.table().clone();
    let new_types = std::mem::take(&mut cycle.sink.new_types);
    let must_run_alone = cycle.must_run_alone;
    if !moves.is_empty() {
        let (committed, Some(summary)) = cycle.sink.commit(&moves, appended_through)? else {
            return Ok(CycleOutcome { progress: None, is_complete: false, must_run_alone, failures });
        };
        table = committed;
        if is_first {
            plan.spelling_warnings(&table, &summary.counts)
                .for_each(|warning| tracing::warn!("{}: {warning}", plan.name));
        }
        report(&lakehouse.status, plan, summary);
        progress = Progress::of(&table).at(Stage::Commit)?;
        failures.extend(dead_letter::append_staged(&table, &progress).at(Stage::Commit).err());
    } else if let Err(error) = version_hint::repair(&*lakehouse.catalog, &table.name, &table.version) {
        // Maintenance reports this as a failure.
        tracing::warn!("{}: {error}", plan.name);
    }
    if !new_types.is_empty() {
        match replace::replace_columns(&mut table, &plan.rule, &new_types) {
            // The next cycle detects whether the other writer has made the same change.
            Err(error) if error.kind == Kind::Conflict => {}
            replaced => replaced.at(Stage::Write)?,
        }
    }
    let is_complete = !must_run_alone && cursors.iter().all(|cursor| cursor.is_done);
    Ok(CycleOutcome { progress: Some(progress), is_complete, must_run_alone, failures })
}

/// Adds a committed cycle to the table's status, and warns once about each `drop` that has matched nothing.
fn report(status: &StatusRegistry, plan: &TablePlan, SinkSummary { counts, causes, matched_drops }: SinkSummary) {
    status.note_counts(&plan.name, &counts);
    status.update(&plan.name, |table_status| {
        table_status.causes.merge(causes);
        for (path, has_matched) in plan.rule.drops.iter().zip(matched_drops).filter(|_| counts.rows > 0) {
            if !has_matched && !table_status.drops.contains_key(path) {
                tracing::warn!("{}: drop has not matched {path} in any record yet; check its spelling", plan.name);
            }
            *table_status.drops.entry(path.clone()).or_default() |= has_matched;
        }
    });
}

/// Returns the last `resume --from` command and its id, unless it has already been applied to the position.
pub fn pending_seek<'a>(commands: &'a ControlState, id: &PartitionId, position: &Position) -> Option<(&'a str, Seek)> {
    commands.last_seek(id.topic.as_str()).filter(|(command_id, _)| **command_id > *position.resumed)
}

impl<'a> TopicCycle<'a> {
    fn cursor(
        &self,
        namesakes: &[&PartitionExtent],
        extent: &PartitionExtent,
        progress: &Progress,
    ) -> PartitionCursor<'a> {
        let before = progress.get(&extent.id);
        let topic = &extent.id.topic;
        let position = before
            .clone()
            .unwrap_or_else(|| Position::new(self.commands.last_seek(topic.as_str()).map_or("", |(id, _)| id)));
        let is_paused = self.commands.mirror_pauses.for_topic(topic.as_str(), runtime::now_ms()).is_some();
        PartitionCursor {
            duplicates: DuplicateDetector::of(
                self.input,
                self.sink.table(),
                &self.plan.rule,
                namesakes,
                progress,
                extent,
            ),
            extent: extent.resuming_at(&position),
            before,
            position,
            policy: self.input.source.mirror_policy(topic),
            is_done: is_paused,
            first_read: None,
        }
    }

    /// Reads the partitions in turn. A partition that cannot be read, decoded or transformed keeps its position, and
    /// its failure is returned. Any other failure fails the whole cycle.
    fn read_all(&mut self, cursors: &mut [PartitionCursor]) -> Result<Vec<Failure>, Failure> {
        let mut failures = Vec::new();
        let mut is_first_turn = true;
        // A random start keeps the same partition from always being last.
        cursors.rotate_left(runtime::random() as usize % cursors.len().max(1));
        while cursors.iter().any(|cursor| !cursor.is_done) {
            for group in cursors.chunks_mut(OVERLAPPED_PARTITIONS) {
                if is_first_turn {
                    for cursor in group.iter_mut().filter(|cursor| !cursor.is_done) {
                        if let Err(failure) = self.adjust_position(cursor) {
                            failures.extend(self.stop_partition(cursor, failure)?);
                        }
                    }
                    self.read_first(group);
                }
                for cursor in group.iter_mut().filter(|cursor| !cursor.is_done) {
                    let outcome = self.read_partition(cursor);
                    cursor.duplicates.iter_mut().for_each(DuplicateDetector::release);
                    match outcome {
                        Ok(()) => {}
                        Err(Interruption::CycleEnded) => return Ok(failures),
                        Err(Interruption::Failed(failure)) => failures.extend(self.stop_partition(cursor, failure)?),
                    }
                }
            }
            is_first_turn = false;
        }
        Ok(failures)
    }

    /// Stops a partition for the rest of the cycle, and returns the failure to report. Fails if the failure ends the
    /// whole cycle.
    fn stop_partition(&mut self, cursor: &mut PartitionCursor, failure: Failure) -> Result<Option<Failure>, Failure> {
        let Failure { stage: stage @ (Stage::Read | Stage::Decode | Stage::Transform), error } = failure else {
            return Err(failure);
        };
        cursor.is_done = true;
        if self.input.must_run_alone_for(&error) {
            self.must_run_alone = true;
            return Ok(None);
        }
        Ok(Some(Failure { stage, error: error.context(&cursor.extent.id) }))
    }

    /// Makes the first fetch of each partition, all at once, so that their round trips overlap.
    fn read_first(&self, cursors: &mut [PartitionCursor]) {
        let reads = cursors.iter_mut().filter(|cursor| !cursor.is_done).map(async |cursor| {
            let offset = cursor.position.next_range().start;
            let found =
                self.input.source.read(&mut cursor.extent, offset, FIRST_FETCH, self.plan.rule.allows_plaintext).await;
            cursor.first_read = Some(found).filter(|found| !found.as_ref().is_err_and(OverBudget::caused));
        });
        block_on(futures::future::join_all(reads));
    }

    /// Checks that no unclean election has replaced the table's records. Then applies `resume --from` and the backlog
    /// thresholds.
    fn adjust_position(
        &mut self,
        PartitionCursor { extent, position, policy, .. }: &mut PartitionCursor,
    ) -> Result<(), Failure> {
        let source = self.input.source;
        let end = extent.end();
        source.check_plaintext(&extent.id.topic, self.plan.rule.allows_plaintext).at(Stage::Read)?;
        let table = self.sink.table();
        let id = extent.id.clone();
        let remedy = |offset| divergence::rollback_advice(table, &id, offset);
        if let Some(replaced) =
            divergence::rewind_or_stop(source, self.input.options.accepts_divergence, extent, position, remedy)
                .at(Stage::Read)?
        {
            self.sink.note_replaced(&id, replaced)?;
        }
        extent.check_reaches(position.next).at(Stage::Read)?;
        block_on(source.learn_last_epoch(extent, position, self.input.read_limits())).at(Stage::Read)?;
        match pending_seek(self.commands, &extent.id, position) {
            Some((_, Seek::Latest)) if !extent.is_certain() => {
                return Err(Error::new(Kind::Unavailable, "its latest offset is not known")).at(Stage::Read);
            }
            Some((command_id, Seek::Latest)) => {
                self.sink.skip(&extent.id, position.next..end, SkipCause::Resume)?;
                position.stop_refilling();
                position.skip_to(end);
                position.resumed = command_id.into();
            }
            Some((command_id, Seek::Earliest)) => {
                position.refill();
                position.resumed = command_id.into();
            }
            None => {}
        }
        if policy.skip_after_offsets.is_none() && policy.skip_after_time.is_none() || position.next >= end {
            return Ok(());
        }
        // Records that retention has removed do not count as backlog.
        let Some(OldestRecord { offset: first, time_ms }) =
            block_on(source.oldest(extent, position.next, self.input.read_limits())).at(Stage::Read)?
        else {
            return Ok(());
        };
        let is_too_old = |threshold: Duration| {
            time_ms.is_some_and(|time_ms| i128::from(runtime::now_ms() - time_ms) > threshold.as_millis() as i128)
        };
        if policy.skip_after_offsets.is_some_and(|threshold| end.abs_diff(first) > threshold)
            || policy.skip_after_time.is_some_and(is_too_old)
        {
            self.sink.skip(&extent.id, position.next..end, SkipCause::Backlog)?;
            position.skip_to(end);
        }
        Ok(())
    }

    fn interrupt_if_due(&self) -> Result<(), Interruption> {
        let max_duration = if self.limits.threads.has_waiters() {
            MAX_DURATION_IF_CONTENDED
        } else {
            MAX_DURATION.max(self.limits.interval)
        };
        let has_new_command = self.limits.control.cached_state().in_effect != self.commands.in_effect;
        let is_over = has_new_command
            || !self.sink.new_types.is_empty()
            || self.input.stopping.is_cancelled()
            || self.began.elapsed() > max_duration
            || self.sink.file_count() > MAX_FILES;
        if is_over { Err(Interruption::CycleEnded) } else { Ok(()) }
    }

    fn read_partition(&mut self, cursor: &mut PartitionCursor) -> Result<(), Interruption> {
        let mut bytes = 0;
        while bytes < TURN_BYTES && !cursor.is_done {
            let wanted = cursor.position.next_range();
            let is_refilling = cursor.position.is_refilling();
            let size = fetch_size(self.input.read_limits());
            let found = cursor.first_read.take().unwrap_or_else(|| {
                block_on(self.input.source.read(
                    &mut cursor.extent,
                    wanted.start,
                    size,
                    self.plan.rule.allows_plaintext,
                ))
            });
            match found.at(Stage::Read)? {
                ReadResult::Batches { batches, next } => {
                    bytes += batches.iter().map(|batch| batch.bytes.len() as u64).sum::<u64>();
                    self.write_batches(cursor, batches, next.min(wanted.end))?;
                }
                // The mirror is reading skipped offsets again. They were logged and counted when first skipped.
                ReadResult::Missing { until, .. } if is_refilling => cursor.position.skip_unavailable(until),
                ReadResult::Missing { until, cause: SkipCause::Gap } if !self.input.options.skip_gaps => {
                    let message = format!(
                        "a gap in the archive hides offsets {} to {}. Repair the gap, or pass --skip-gaps.",
                        wanted.start,
                        until - 1
                    );
                    Err(Error::new(Kind::NotFound, message)).at(Stage::Read)?;
                }
                ReadResult::Missing { until, cause } => {
                    self.sink.skip(&cursor.extent.id, wanted.start..until, cause)?;
                    cursor.position.skip_unavailable(until);
                }
                ReadResult::Nothing => cursor.is_done = true,
            }
            if cursor.position.next_range() != wanted {
                self.interrupt_if_due()?;
            }
        }
        Ok(())
    }

    /// Passes the batches' records to the sink, from the cursor's next wanted offset up to `end`.
    fn write_batches(
        &mut self,
        cursor: &mut PartitionCursor,
        batches: Vec<Batch>,
        end: Offset,
    ) -> Result<(), Interruption> {
        let mut chunker = Chunker::new(
            cursor.position.next_range().start..end,
            throttle::chunk_limit(&cursor.policy),
            self.input.record_memory(),
        );
        for batch in batches {
            let header = batch.header;
            let mut batch = self.input.source.unpack(batch, self.input.read_limits());
            let batch_end = end.min(header.last_offset + 1);
            let corruption = chunker.add_batch(&mut batch, |_| true, |chunk| self.write_chunk(cursor, chunk))?;
            let next = chunker.remaining.start;
            if let Some(error) = corruption.filter(|_| next < batch_end) {
                self.write_chunk(cursor, chunker.take_chunk())?;
                if error.kind != Kind::Invalid || self.input.must_run_alone_for(&error) {
                    return Err(Failure { stage: Stage::Read, error }.into());
                }
                let offset = if header.magic == 2 { next.max(header.base_offset) } else { next };
                let batch_as_record = Record {
                    offset,
                    timestamp: header.max_timestamp,
                    key: None,
                    value: Some(batch.into_stored().at(Stage::Read)?),
                    headers: Default::default(),
                };
                self.sink.reject(
                    &cursor.extent.id,
                    &batch_as_record,
                    Stage::Decode,
                    error.context(format_args!("{}{}", dead_letter::BATCH_CAUSE, batch_end - 1)),
                )?;
                chunker.remaining.start = batch_end;
                cursor.position.advance_to(batch_end);
            }
        }
        self.write_chunk(cursor, chunker.take_chunk())?;
        cursor.position.advance_to(end);
        Ok(())
    }

    fn write_chunk(
        &mut self,
        PartitionCursor { extent, position, policy, duplicates, .. }: &mut PartitionCursor,
        Chunk { records: chunk, amount, batch_bytes }: Chunk,
    ) -> Result<(), Interruption> {
        if chunk.is_empty() {
            return Ok(());
        }

        if !self.input.throttle.admit(&extent.id, policy, amount, &|| self.interrupt_if_due().is_err()) {
            return Err(Interruption::CycleEnded);
        }

        self.sink.batch_bytes = batch_bytes;
        let spare_bytes = self.input.record_memory().saturating_sub(batch_bytes);
        let classify = |record: &Record| {
            duplicates
                .as_mut()
                .map_or(Ok(DuplicateStatus::Unique), |it| it.classify(self.sink.table(), record, spare_bytes))
        };
        let statuses = chunk.iter().map(classify).collect::<Result<Vec<_>>>().at(Stage::Read)?;
        let mut rest = &chunk[..];
        for run in statuses.chunk_by(PartialEq::eq) {
            let records = rest.split_off(..run.len()).unwrap_or_default();
            let end = records[run.len() - 1].offset + 1;
            match run[0] {
                DuplicateStatus::Unique => self.sink.write_records(&extent.id, records, |record, _| {
                    position.advance_to(record.offset + 1);
                    Ok(())
                })?,
                DuplicateStatus::Duplicate => position.advance_to(end),
                DuplicateStatus::ProbableDuplicate => {
                    self.sink.skip(&extent.id, records[0].offset..end, SkipCause::Restore)?;
                    position.advance_to(end);
                }
            }
            if !self.sink.new_types.is_empty() {
                break;
            }
        }
        self.interrupt_if_due()
    }
}
