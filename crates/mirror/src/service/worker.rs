//! Schedules the commit cycles of one table, and updates its status.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Kind, Result},
    memory_budget::OverBudget,
    runtime,
    runtime::blocking,
};
use coldlog_core::control;
use coldlog_format::kafka::{Offset, PartitionId, Topic};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{MAX_LAG_READS, Mirror};
use crate::{
    blocking_pool::block_on,
    cdc::database::{DatabaseContext, DatabaseMirror},
    iceberg::progress::Progress,
    plan::TablePlan,
    source::{ListingCache, OldestRecord, PartitionExtent, PartitionSurvey, ReadLimits},
    status::{Failure, Lag, Stage, TableState},
    topic::{cycle, cycle::CycleLimits},
};

/// An idle table's progress is reloaded after this many intervals, in case the table was rolled back or dropped.
const PROGRESS_TTL_INTERVALS: u32 = 12;
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
/// Under `--once`, the number of polls in a row that may fail with a retryable error before the worker gives up.
const MAX_ATTEMPTS_WITH_ONCE: u32 = 3;

/// The task that mirrors one plan.
pub struct Worker {
    mirror: Arc<Mirror>,
    plan: Arc<TablePlan>,
    listings: ListingCache,
    /// The number of control commands that were known when `listings` was filled.
    known_commands: usize,
    /// The last progress and when it was read. It is never used to write: each cycle reloads it from the table.
    progress: Option<(Instant, Progress)>,
    /// The table's metadata file when the worker was last idle.
    metadata_file: Option<String>,
    /// The oldest record of each partition that is not mirrored yet.
    oldest_records: HashMap<PartitionId, OldestRecord>,
    /// The warnings of the last poll, so that a lasting failure is logged only once.
    logged_warnings: HashSet<String>,
    /// True if the last cycle stopped at a large batch or record.
    must_run_alone: bool,
    database_mirror: Arc<Mutex<DatabaseMirror>>,
}

struct PollOutcome {
    state: TableState,
    has_more: bool,
    errors: Vec<Error>,
}

impl Worker {
    pub fn new(mirror: Arc<Mirror>, plan: Arc<TablePlan>) -> Self {
        mirror.lakehouse.status.update(&plan.name, |table_status| table_status.topics = plan.topics.clone());
        Self {
            mirror,
            plan,
            listings: ListingCache::default(),
            known_commands: 0,
            progress: None,
            metadata_file: None,
            oldest_records: HashMap::new(),
            logged_warnings: HashSet::new(),
            must_run_alone: false,
            database_mirror: Arc::default(),
        }
    }

    /// Runs commit cycles until every readable record is in the table. Returns the errors that prevented that.
    pub async fn once(mut self) -> Vec<Error> {
        let mut failed = 0;
        loop {
            let PollOutcome { state, has_more, mut errors } = self.poll().await;
            let is_retryable = errors.iter().any(|error| error.is_transient() || error.kind == Kind::Conflict);
            failed = match (has_more, self.must_run_alone) {
                // Stopping at a large batch is not progress: the cycle that then runs alone may fail each time.
                (true, true) => failed,
                (true, false) => 0,
                (false, _) => failed + 1,
            };
            if !self.mirror.stopping.is_cancelled() && (has_more || is_retryable && failed < MAX_ATTEMPTS_WITH_ONCE) {
                tokio::time::sleep(INITIAL_BACKOFF * failed).await;
                continue;
            }
            errors.extend(match state {
                TableState::Paused => Some(Error::new(Kind::Deferred, "it is paused; run `coldlog resume --mirror`")),
                TableState::Waiting => {
                    Some(Error::new(Kind::NotFound, format!("there is no topic {}", self.plan.topics[0])))
                }
                TableState::Behind => Some(Error::new(Kind::Deferred, "it was stopped before the end")),
                _ => None,
            });
            return errors.into_iter().map(|error| error.context(&self.plan.name)).collect();
        }
    }

    /// Runs commit cycles until the mirror stops or the plan is removed.
    pub async fn follow(mut self, mut plans: watch::Receiver<Arc<TablePlan>>) {
        let mirror = self.mirror.clone();
        let mut backoff = INITIAL_BACKOFF;
        let mut command_updates = mirror.command_updates.subscribe();
        while !mirror.stopping.is_cancelled() {
            if *plans.borrow() != self.plan {
                self = Self::new(mirror.clone(), plans.borrow().clone());
            }
            let began = Instant::now();
            let poll = self.poll().await;
            let next_poll = match (poll.has_more, poll.errors.is_empty()) {
                (true, _) => continue,
                (_, true) => began + mirror.interval,
                (_, false) => Instant::now() + backoff.min(mirror.interval),
            };
            backoff = if poll.errors.is_empty() { INITIAL_BACKOFF } else { mirror.interval.min(backoff * 2) };
            tokio::select! {
                () = sleep_until(next_poll) => {}
                () = mirror.stopping.cancelled() => {}
                _ = command_updates.changed() => {}
                changed = plans.changed() => if changed.is_err() { return },
            }
        }
    }

    /// Returns true if the table has changed since the last call. After a rollback or another engine's commit, a cycle
    /// has to repair the table's columns and its version hint even if there are no new records.
    async fn has_new_commit(&mut self) -> bool {
        let lakehouse = self.mirror.lakehouse.clone();
        let name = self.plan.name.clone();
        // If the catalog keeps failing, the cycle that reloads the progress reports that.
        let Ok(file) = blocking(move || lakehouse.catalog.metadata_file(&name)).await else { return false };
        std::mem::replace(&mut self.metadata_file, file) != self.metadata_file
    }

    /// Lists the partitions, runs a commit cycle if there is work, and updates the table's status.
    async fn poll(&mut self) -> PollOutcome {
        let mirror = self.mirror.clone();
        let plan = self.plan.clone();
        let commands = mirror.core.control.cached_state();
        // List the archive again after a new command. `resume --from latest` and `flush` must cover everything that the
        // archive held when the operator ran them.
        if std::mem::replace(&mut self.known_commands, commands.commands.len()) != commands.commands.len() {
            self.listings.clear();
        }
        let survey = match &plan.config_error {
            Some(why) => PartitionSurvey { errors: vec![Error::new(Kind::Config, why)], ..PartitionSurvey::default() },
            None => mirror.source.survey(&plan.topics, mirror.options.share, &mut self.listings).await,
        };
        let mut failures: Vec<Failure> =
            survey.errors.iter().map(|error| Failure { stage: Stage::Read, error: error.clone() }).collect();
        let survey = Arc::new(survey);
        let mut has_more = false;
        if self.has_work(&survey, &commands).await || !survey.extents.is_empty() && self.has_new_commit().await {
            let shared = mirror.clone();
            let plan = plan.clone();
            let survey = survey.clone();
            let commands = commands.clone();
            let database_mirror = self.database_mirror.clone();
            let is_alone = std::mem::take(&mut self.must_run_alone);
            let cycle = move || match &plan.database {
                Some(database) => {
                    let context = DatabaseContext {
                        input: shared.input(is_alone),
                        lakehouse: &shared.lakehouse,
                        planner: &shared.planner,
                        checked_sources: &shared.checked_sources,
                        interval: shared.interval,
                    };
                    Ok(database_mirror.lock().run(context, &plan, database, &survey, &commands))
                }
                None => {
                    let limits = CycleLimits {
                        interval: shared.interval,
                        threads: &shared.threads,
                        control: &shared.core.control,
                    };
                    Ok(cycle::run(shared.input(is_alone), &shared.lakehouse, limits, &plan, &survey, &commands))
                }
            };
            let outcome = if is_alone {
                mirror.threads.run_alone(&mirror.maintenance_pool, cycle).await
            } else {
                mirror.threads.run(cycle).await
            };
            match outcome.unwrap_or_else(|error| Err(Failure { stage: Stage::Write, error })) {
                Ok(mut outcome) => {
                    self.progress = outcome.progress.map(|progress| (Instant::now(), progress));
                    has_more = !outcome.is_complete;
                    self.must_run_alone = outcome.must_run_alone;
                    failures.append(&mut outcome.failures);
                }
                Err(failure) if mirror.input(is_alone).must_run_alone_for(&failure.error) => {
                    has_more = true;
                    self.must_run_alone = true;
                }
                Err(failure) => failures.push(failure),
            }
            // A cycle among other jobs would stop at the same record without a failure, and so hide this one.
            self.must_run_alone |= is_alone && failures.iter().any(|failure| OverBudget::caused(&failure.error));
        }
        let is_paused = |topic: &Topic| commands.mirror_pauses.for_topic(topic.as_str(), runtime::now_ms()).is_some();
        let state = match () {
            () if !failures.is_empty() => TableState::Failing,
            () if plan.topics.iter().any(is_paused) => TableState::Paused,
            () if survey.absent.len() == plan.topics.len() => TableState::Waiting,
            () if has_more => TableState::Behind,
            () => TableState::Ok,
        };
        let lag = if mirror.options.once { None } else { self.lag(&survey).await };
        if state != TableState::Ok {
            self.listings.clear();
        }
        self.report(&survey, &failures);
        mirror.lakehouse.status.update(&plan.name, |table_status| {
            table_status.state = state;
            table_status.lag = lag.or(table_status.lag.take());
            table_status.pauses =
                commands.mirror_pauses.active(runtime::now_ms()).map(|pause| pause.id.clone()).collect();
            let is_done = |id: &String| {
                table_status.flushed.contains(id) || matches!(state, TableState::Ok | TableState::Waiting)
            };
            table_status.flushed = commands.open_mirror_flushes().into_keys().filter(is_done).collect();
        });
        PollOutcome { state, has_more, errors: failures.into_iter().map(|failure| failure.error).collect() }
    }

    /// Returns true if a commit cycle should run. An idle table is skipped while its cached progress is recent.
    async fn has_work(&self, survey: &PartitionSurvey, commands: &control::ControlState) -> bool {
        // A database has work even without new records: heartbeats, applying changes, and maintenance.
        if self.plan.database.is_some() {
            return !survey.extents.is_empty();
        }
        let is_fresh = |(read, _): &&(Instant, Progress)| {
            read.elapsed() < self.mirror.interval * PROGRESS_TTL_INTERVALS && self.logged_warnings.is_empty()
        };
        let Some((_, progress)) = self.progress.as_ref().filter(is_fresh) else { return !survey.extents.is_empty() };
        for extent in survey.followed(progress).collect::<Vec<_>>() {
            let Some(position) = progress.get(&extent.id) else { return true };
            if commands.mirror_pauses.for_topic(extent.id.topic.as_str(), runtime::now_ms()).is_some() {
                continue;
            }
            if position.lag(extent.end()) > 0
                || extent.ends_before(position.next)
                || cycle::pending_seek(commands, &extent.id, &position).is_some()
                || !matches!(self.mirror.source.divergence(&extent.resuming_at(&position)).await, Ok(None))
            {
                return true;
            }
        }
        false
    }

    async fn lag(&mut self, survey: &PartitionSurvey) -> Option<BTreeMap<Topic, Lag>> {
        let mut lags = BTreeMap::<Topic, Lag>::new();
        let mut oldest_records = HashMap::new();
        let (_, progress) = self.progress.as_ref()?;
        let worker = &*self;
        let lag_of = |extent: PartitionExtent| async move {
            let position = progress.get(&extent.id).unwrap_or_default();
            let offsets = position.lag(extent.end());
            let offset = position.next_range().start;
            let oldest_ms = match worker.oldest_records.get(&extent.id) {
                _ if offsets == 0 => None,
                Some(known) if known.offset == offset && known.time_ms.is_some() => known.time_ms,
                _ => worker.oldest(&extent, offset).await.ok().flatten().and_then(|oldest| oldest.time_ms),
            };
            (extent.id, offset, Lag { offsets, oldest_ms })
        };
        let extents: Vec<_> = survey.followed(progress).cloned().collect();
        for (id, offset, lag) in stream::iter(extents).map(lag_of).buffered(MAX_LAG_READS).collect::<Vec<_>>().await {
            let time_ms = lag.oldest_ms;
            lags.entry(id.topic.clone()).or_default().add(lag);
            oldest_records.insert(id, OldestRecord { offset, time_ms });
        }
        self.oldest_records = oldest_records;
        Some(lags)
    }

    /// Finds the partition's first record from `offset` on. A large batch is read only while nothing else runs.
    async fn oldest(&self, extent: &PartitionExtent, offset: Offset) -> Result<Option<OldestRecord>> {
        let permit = self.mirror.lag_reads.acquire().await;
        let found = self.mirror.source.oldest(extent, offset, ReadLimits::SMALL).await;
        drop(permit);
        if !found.as_ref().is_err_and(OverBudget::caused) {
            return found;
        }
        let mirror = self.mirror.clone();
        let extent = extent.clone();
        let read = move || block_on(mirror.source.oldest(&extent, offset, mirror.input(true).read_limits()));
        self.mirror.threads.run_alone(&self.mirror.maintenance_pool, read).await
    }

    fn report(&mut self, survey: &PartitionSurvey, failures: &[Failure]) {
        let name = &self.plan.name;
        // A bad record that stops a partition counts as one error, however often it is retried.
        let is_new = |failure: &&Failure| {
            failure.error.kind != Kind::Invalid || !self.logged_warnings.contains(&failure.error.to_string())
        };
        failures.iter().filter(is_new).for_each(|failure| self.mirror.lakehouse.status.note_failure(name, failure));
        let absent = survey.absent.iter().map(|topic| format!("there is no topic {topic} yet"));
        // Under `--once` the caller prints the failures, so they are not logged. If no partition was found, the
        // warnings about absent topics are not logged either.
        let left_to_caller = match (self.mirror.options.once, survey.extents.is_empty()) {
            (false, _) => 0,
            (true, false) => failures.len(),
            (true, true) => usize::MAX,
        };
        let warnings: Vec<String> = failures.iter().map(|failure| failure.error.to_string()).chain(absent).collect();
        for text in warnings.iter().skip(left_to_caller).filter(|text| !self.logged_warnings.contains(*text)) {
            tracing::warn!("{name}: {text}");
        }
        self.logged_warnings = warnings.into_iter().collect();
    }
}
