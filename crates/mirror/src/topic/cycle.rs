//! One round of one table: read its progress, take records from there, and commit them with the new progress.
//!
//! Nothing is carried from one round to the next, so a crash, a rival or a failed commit costs at most a round's work.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coldlog_common::{
    error::{Error, Kind, Result},
    runtime,
};
use coldlog_core::{
    control::{Control, Seek, State},
    policy::Mirroring,
    read::Batch,
};
use coldlog_format::kafka::{PartitionId, records::Record};

use super::sink::{PositionChange, Sink, SinkSummary};
use crate::{
    blocking_pool::{BlockingPool, block_on},
    commit_cycle::{CycleOutcome, RecordInput},
    dead_letter,
    iceberg::{
        lakehouse::Lakehouse,
        progress::{Position, Progress},
        replace,
    },
    plan::TablePlan,
    restored::{DuplicateDetector, DuplicateStatus},
    settings::Format,
    source::{
        FETCH_BYTES, OldestRecord, PartitionExtent, PartitionSurvey, ReadResult, divergence,
        records::{Chunk, Chunker},
        throttle,
    },
    status::{AtStage, Failure, SkipCause, Stage, StatusRegistry},
};

const LONGEST: Duration = Duration::from_secs(30);
/// While another table waits for its thread.
const LONGEST_IF_WANTED: Duration = Duration::from_secs(2);
const MOST_FILES: usize = 1000;
/// What one partition gets before the next has its turn. Reading ahead pays only over a long run.
const TURN_BYTES: u64 = 256 << 20;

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
    /// What operators had said when it began. Any news ends it.
    changes: &'a State,
}

struct Cursor<'a> {
    /// Set if the table has another topic of this name.
    copies: Option<DuplicateDetector<'a>>,
    extent: PartitionExtent,
    before: Option<Position>,
    now: Position,
    policy: Mirroring,
    is_done: bool,
}

enum Stop {
    /// The round is over.
    Over,
    Failed(Failure),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub fn run(
    input: RecordInput,
    lakehouse: &Arc<Lakehouse>,
    limits: CycleLimits,
    plan: &TablePlan,
    survey: &PartitionSurvey,
    changes: &State,
) -> Result<CycleOutcome, Failure> {
    let mut table = plan.layout().open(lakehouse).at(Stage::Commit)?;
    replace::repair_after_rollback(&mut table, &plan.rule).at(Stage::Write)?;
    let mut progress = Progress::of(&table).at(Stage::Commit)?;
    let settled = dead_letter::append_staged(&table, &progress).at(Stage::Commit)?;
    let is_first = table.metadata().current_snapshot_id().is_none();
    // So that a query for bad records finds none, and not no table.
    if plan.rule.format != Format::Raw && is_first {
        dead_letter::open(lakehouse, &plan.name).at(Stage::Commit)?;
    }
    let sink = Sink::new(input, table, &plan.rule).at(Stage::Write)?;
    let mut cycle = TopicCycle { limits, input, plan, sink, began: Instant::now(), changes };
    let mut cursors: Vec<Cursor> =
        survey.followed(&progress).map(|extent| cycle.cursor(survey, extent, &progress)).collect();
    let mut failures = cycle.read_all(&mut cursors)?;
    cursors.iter_mut().for_each(|cursor| cursor.now.epochs = cursor.extent.read_epochs.before(cursor.now.next));
    let moved = cursors.iter().filter(|cursor| cursor.before.as_ref() != Some(&cursor.now));
    let moves: Vec<PositionChange> =
        moved.map(|cursor| PositionChange { id: &cursor.extent.id, from: &cursor.before, to: &cursor.now }).collect();
    let mut table = cycle.sink.table().clone();
    let new_types = std::mem::take(&mut cycle.sink.new_types);
    if !moves.is_empty() {
        let (committed, Some(summary)) = cycle.sink.commit(&moves, settled)? else {
            return Ok(CycleOutcome { progress: None, is_complete: false, failures });
        };
        table = committed;
        if is_first {
            plan.doubts(&table, &summary.counts).for_each(|doubt| tracing::warn!("{}: {doubt}", plan.name));
        }
        report(&lakehouse.status, plan, summary);
        progress = Progress::of(&table).at(Stage::Commit)?;
        failures.extend(dead_letter::append_staged(&table, &progress).at(Stage::Commit).err());
    }
    if !new_types.is_empty() {
        match replace::replace_columns(&mut table, &plan.rule, &new_types) {
            // The next round finds out whether the other writer has made the same change.
            Err(error) if error.kind == Kind::Conflict => {}
            replaced => replaced.at(Stage::Write)?,
        }
    }
    Ok(CycleOutcome { progress: Some(progress), is_complete: cursors.iter().all(|cursor| cursor.is_done), failures })
}

/// Puts a committed round on the board, and warns once of each drop that has matched nothing.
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

/// The last `resume --from`, unless the position has obeyed it.
pub fn due_seek<'a>(changes: &'a State, id: &PartitionId, position: &Position) -> Option<(&'a str, Seek)> {
    changes.seek_of(id.topic.as_str()).filter(|(change, _)| **change > *position.resumed)
}

impl<'a> TopicCycle<'a> {
    fn cursor(&self, survey: &PartitionSurvey, extent: &PartitionExtent, progress: &Progress) -> Cursor<'a> {
        let before = progress.get(&extent.id);
        let topic = &extent.id.topic;
        let now = before
            .clone()
            .unwrap_or_else(|| Position::new(self.changes.seek_of(topic.as_str()).map_or("", |(id, _)| id)));
        let is_paused = self.changes.mirrors.of(topic.as_str(), runtime::now_ms()).is_some();
        let allows_plaintext = self.plan.rule.allows_plaintext;
        Cursor {
            copies: DuplicateDetector::of(
                self.input.source,
                self.sink.table(),
                survey,
                progress,
                extent,
                allows_plaintext,
            ),
            extent: extent.resuming_at(&now),
            before,
            now,
            policy: self.input.source.mirror_policy(topic),
            is_done: is_paused,
        }
    }

    /// A partition that cannot be read or decoded is left where it is. Any other failure is the whole round's.
    fn read_all(&mut self, cursors: &mut [Cursor]) -> Result<Vec<Failure>, Failure> {
        let mut failures = Vec::new();
        let mut is_first_turn = true;
        // No partition is always last.
        cursors.rotate_left(runtime::random() as usize % cursors.len().max(1));
        while cursors.iter().any(|cursor| !cursor.is_done) {
            for cursor in cursors.iter_mut().filter(|cursor| !cursor.is_done) {
                let steered = if is_first_turn { self.steer(cursor) } else { Ok(()) };
                let outcome = steered.map_err(Stop::from).and_then(|()| self.take_turn(cursor));
                cursor.copies.iter_mut().for_each(DuplicateDetector::release);
                match outcome {
                    Ok(()) => {}
                    Err(Stop::Over) => return Ok(failures),
                    Err(Stop::Failed(Failure {
                        stage: stage @ (Stage::Read | Stage::Decode | Stage::Transform),
                        error,
                    })) => {
                        failures.push(Failure { stage, error: error.context(&cursor.extent.id) });
                        cursor.is_done = true;
                    }
                    Err(Stop::Failed(failure)) => return Err(failure),
                }
            }
            is_first_turn = false;
        }
        Ok(failures)
    }

    /// Checks that the log still has what the table has. Then obeys `resume --from`, and the rule that skips a backlog.
    fn steer(&mut self, Cursor { extent, now, policy, .. }: &mut Cursor) -> Result<(), Failure> {
        let source = self.input.source;
        let end = extent.end();
        source.check_plaintext(&extent.id.topic, self.plan.rule.allows_plaintext).at(Stage::Read)?;
        let table = self.sink.table();
        let id = extent.id.clone();
        let remedy = |offset| divergence::rollback_advice(table, &id, offset);
        if let Some(replaced) =
            divergence::rewind_or_stop(source, self.input.options.accepts_divergence, extent, now, remedy)
                .at(Stage::Read)?
        {
            self.sink.note_replaced(&id, replaced)?;
        }
        extent.check_reaches(now.next).at(Stage::Read)?;
        block_on(source.learn_last_epoch(extent, now)).at(Stage::Read)?;
        match due_seek(self.changes, &extent.id, now) {
            Some((_, Seek::Latest)) if !extent.is_certain() => {
                return Err(Error::new(Kind::Unavailable, "its latest offset is not known")).at(Stage::Read);
            }
            Some((id, Seek::Latest)) => {
                self.sink.skip(&extent.id, now.next..end, SkipCause::Resume)?;
                now.stop_refilling();
                now.jump(end);
                now.resumed = id.into();
            }
            Some((id, Seek::Earliest)) => {
                now.refill();
                now.resumed = id.into();
            }
            None => {}
        }
        if policy.skip_after_offsets.is_none() && policy.skip_after_time.is_none() || now.next >= end {
            return Ok(());
        }
        // What retention has taken is no backlog.
        let Some(OldestRecord { offset: first, time_ms }) =
            block_on(source.oldest(extent, now.next)).at(Stage::Read)?
        else {
            return Ok(());
        };
        let is_too_old = |most: Duration| {
            time_ms.is_some_and(|time_ms| i128::from(runtime::now_ms() - time_ms) > most.as_millis() as i128)
        };
        if policy.skip_after_offsets.is_some_and(|most| end.abs_diff(first) > most)
            || policy.skip_after_time.is_some_and(is_too_old)
        {
            self.sink.skip(&extent.id, now.next..end, SkipCause::Backlog)?;
            now.jump(end);
        }
        Ok(())
    }

    fn check_not_over(&self) -> Result<(), Stop> {
        let longest =
            if self.limits.threads.is_wanted() { LONGEST_IF_WANTED } else { LONGEST.max(self.limits.interval) };
        let has_news = self.limits.control.known().in_effect != self.changes.in_effect;
        let is_over = has_news
            || !self.sink.new_types.is_empty()
            || self.input.stopping.is_cancelled()
            || self.began.elapsed() > longest
            || self.sink.file_count() > MOST_FILES;
        if is_over { Err(Stop::Over) } else { Ok(()) }
    }

    fn take_turn(&mut self, cursor: &mut Cursor) -> Result<(), Stop> {
        let mut bytes = 0;
        while bytes < TURN_BYTES && !cursor.is_done {
            let wanted = cursor.now.wanted();
            let is_refilling = cursor.now.is_refilling();
            let found =
                self.input.source.read(&mut cursor.extent, wanted.start, FETCH_BYTES, self.plan.rule.allows_plaintext);
            match block_on(found).at(Stage::Read)? {
                ReadResult::Batches { batches, next } => {
                    self.take_batches(cursor, &batches, next.min(wanted.end))?;
                    bytes += batches.iter().map(|batch| batch.bytes.len() as u64).sum::<u64>();
                }
                // They were reported when they were first skipped.
                ReadResult::Missing { until, .. } if is_refilling => cursor.now.give_up(until),
                ReadResult::Missing { until, cause: SkipCause::Gap } if !self.input.options.skip_gaps => {
                    let why = format!(
                        "a gap in the archive hides offsets {} to {}; mend it, or give --skip-gaps",
                        wanted.start,
                        until - 1
                    );
                    Err(Error::new(Kind::NotFound, why)).at(Stage::Read)?;
                }
                ReadResult::Missing { until, cause } => {
                    self.sink.skip(&cursor.extent.id, wanted.start..until, cause)?;
                    cursor.now.give_up(until);
                }
                ReadResult::Nothing => cursor.is_done = true,
            }
            if cursor.now.wanted() != wanted {
                self.check_not_over()?;
            }
        }
        Ok(())
    }

    /// Takes their records from what is wanted up to `end`.
    fn take_batches(&mut self, cursor: &mut Cursor, batches: &[Batch], end: i64) -> Result<(), Stop> {
        let mut chunker = Chunker::new(cursor.now.wanted().start..end, throttle::chunk_limit(&cursor.policy));
        for batch in batches {
            let header = &batch.header;
            let batch_end = end.min(header.last_offset + 1);
            let corruption = chunker.add_batch(batch, |_| true, |chunk| self.take_chunk(cursor, chunk))?;
            let next = chunker.remaining.start;
            if let Some(error) = corruption.filter(|_| next < batch_end) {
                self.take_chunk(cursor, chunker.take_chunk())?;
                let offset = if header.magic == 2 { next.max(header.base_offset) } else { next };
                let whole = Record {
                    offset,
                    timestamp: header.max_timestamp,
                    key: None,
                    value: Some(batch.bytes.clone()),
                    headers: Default::default(),
                };
                self.sink.reject(
                    &cursor.extent.id,
                    &whole,
                    Stage::Decode,
                    error.context(format_args!("{}{}", dead_letter::BATCH_CAUSE, batch_end - 1)),
                )?;
                chunker.remaining.start = batch_end;
                cursor.now.pass(batch_end);
            }
        }
        self.take_chunk(cursor, chunker.take_chunk())?;
        cursor.now.pass(end);
        Ok(())
    }

    fn take_chunk(
        &mut self,
        Cursor { extent, now, policy, copies, .. }: &mut Cursor,
        Chunk { records: chunk, amount }: Chunk,
    ) -> Result<(), Stop> {
        if chunk.is_empty() {
            return Ok(());
        }

        if !self.input.throttle.admit(&extent.id, policy, amount, &|| self.check_not_over().is_err()) {
            return Err(Stop::Over);
        }

        let classify = |record: &Record| {
            copies.as_mut().map_or(Ok(DuplicateStatus::Unique), |it| it.classify(self.sink.table(), record))
        };
        let statuses = chunk.iter().map(classify).collect::<Result<Vec<_>>>().at(Stage::Read)?;
        let mut rest = &chunk[..];
        for run in statuses.chunk_by(PartialEq::eq) {
            let records = rest.split_off(..run.len()).unwrap_or_default();
            let end = records[run.len() - 1].offset + 1;
            match run[0] {
                DuplicateStatus::Unique => self.sink.take(&extent.id, records, |record, _| {
                    now.pass(record.offset + 1);
                    Ok(())
                })?,
                DuplicateStatus::Duplicate => now.pass(end),
                DuplicateStatus::ProbableDuplicate => {
                    self.sink.skip(&extent.id, records[0].offset..end, SkipCause::Restore)?;
                    now.pass(end);
                }
            }
            if !self.sink.new_types.is_empty() {
                break;
            }
        }
        self.check_not_over()
    }
}
