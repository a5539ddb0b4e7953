//! Decides when one table has a round, and keeps its standing on the board.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Kind},
    runtime,
};
use coldlog_core::control;
use coldlog_format::kafka::{PartitionId, Topic};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::Mirror;
use crate::{
    cdc::database::{DatabaseContext, DatabaseMirror},
    iceberg::progress::Progress,
    plan::TablePlan,
    source::{ListingCache, OldestRecord, PartitionExtent, PartitionSurvey},
    status::{Failure, Lag, Stage, TableState},
    topic::{cycle, cycle::CycleLimits},
};

/// An idle table is read again this often, in case it has been rolled back or dropped.
const TRUSTED_FOR_INTERVALS: u32 = 12;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const TRIES_OF_ONCE: u32 = 3;

pub struct Worker {
    mirror: Arc<Mirror>,
    plan: Arc<TablePlan>,
    listings: ListingCache,
    /// How many run-time changes were known when the listings were made.
    known_changes: usize,
    /// Only ever a reason to do nothing: each round reads the table's own.
    progress: Option<(Instant, Progress)>,
    /// The time of the record that each partition waits at.
    times: HashMap<PartitionId, OldestRecord>,
    /// So that a failure which lasts is logged once.
    said: Vec<String>,
    memory: Arc<Mutex<DatabaseMirror>>,
}

struct Turn {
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
            known_changes: 0,
            progress: None,
            times: HashMap::new(),
            said: Vec::new(),
            memory: Arc::default(),
        }
    }

    /// Until all that can be read is in the table. Gives what stood in the way.
    pub async fn once(mut self) -> Vec<Error> {
        let mut failed = 0;
        loop {
            let Turn { state, has_more, mut errors } = self.turn().await;
            let is_hopeful = errors.iter().any(|error| error.is_transient() || error.kind == Kind::Conflict);
            failed = if has_more { 0 } else { failed + 1 };
            if !self.mirror.stopping.is_cancelled() && (has_more || is_hopeful && failed < TRIES_OF_ONCE) {
                tokio::time::sleep(FIRST_PAUSE * failed).await;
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

    pub async fn follow(mut self, mut plans: watch::Receiver<Arc<TablePlan>>) {
        let mirror = self.mirror.clone();
        let mut pause = FIRST_PAUSE;
        let mut news = mirror.news.subscribe();
        while !mirror.stopping.is_cancelled() {
            if *plans.borrow() != self.plan {
                self = Self::new(mirror.clone(), plans.borrow().clone());
            }
            let began = Instant::now();
            let turn = self.turn().await;
            let rest = match (turn.has_more, turn.errors.is_empty()) {
                (true, _) => continue,
                (_, true) => began + mirror.interval,
                (_, false) => Instant::now() + pause.min(mirror.interval),
            };
            pause = if turn.errors.is_empty() { FIRST_PAUSE } else { mirror.interval.min(pause * 2) };
            tokio::select! {
                () = sleep_until(rest) => {}
                () = mirror.stopping.cancelled() => {}
                _ = news.changed() => {}
                changed = plans.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn turn(&mut self) -> Turn {
        let mirror = self.mirror.clone();
        let plan = self.plan.clone();
        let changes = mirror.core.control.known();
        // `resume --from latest` and `flush` refer to what the archive held when they were given.
        if std::mem::replace(&mut self.known_changes, changes.records.len()) != changes.records.len() {
            self.listings.forget();
        }
        let survey = match &plan.clash {
            Some(why) => PartitionSurvey { errors: vec![Error::new(Kind::Config, why)], ..PartitionSurvey::default() },
            None => mirror.source.survey(&plan.topics, mirror.options.share, &mut self.listings).await,
        };
        let mut failures: Vec<Failure> =
            survey.errors.iter().map(|error| Failure { stage: Stage::Read, error: error.clone() }).collect();
        let survey = Arc::new(survey);
        let mut has_more = false;
        if self.has_work(&survey, &changes).await {
            let shared = mirror.clone();
            let plan = plan.clone();
            let survey = survey.clone();
            let changes = changes.clone();
            let memory = self.memory.clone();
            let cycle = move || match &plan.database {
                Some(database) => {
                    let context = DatabaseContext {
                        input: shared.input(),
                        lakehouse: &shared.lakehouse,
                        planner: &shared.planner,
                        checked_sources: &shared.checked_sources,
                        interval: shared.interval,
                    };
                    Ok(memory.lock().run(context, &plan, database, &survey, &changes))
                }
                None => {
                    let limits = CycleLimits {
                        interval: shared.interval,
                        threads: &shared.threads,
                        control: &shared.core.control,
                    };
                    Ok(cycle::run(shared.input(), &shared.lakehouse, limits, &plan, &survey, &changes))
                }
            };
            let outcome = mirror.threads.run(cycle).await;
            match outcome.unwrap_or_else(|error| Err(Failure { stage: Stage::Write, error })) {
                Ok(mut outcome) => {
                    (self.progress, has_more) =
                        (outcome.progress.map(|progress| (Instant::now(), progress)), !outcome.is_complete);
                    failures.append(&mut outcome.failures);
                }
                Err(failure) => failures.push(failure),
            }
        }
        let is_paused = |topic: &Topic| changes.mirrors.of(topic.as_str(), runtime::now_ms()).is_some();
        let state = match () {
            () if !failures.is_empty() => TableState::Failing,
            () if plan.topics.iter().any(is_paused) => TableState::Paused,
            () if survey.absent.len() == plan.topics.len() => TableState::Waiting,
            () if has_more => TableState::Behind,
            () => TableState::Ok,
        };
        let lag = if mirror.options.once { None } else { self.lag(&survey).await };
        if state != TableState::Ok {
            self.listings.forget();
        }
        self.report(&survey, &failures);
        mirror.lakehouse.status.update(&plan.name, |table_status| {
            (table_status.state, table_status.lag) = (state, lag.or(table_status.lag.take()));
            table_status.pauses = changes.mirrors.all(runtime::now_ms()).map(|pause| pause.id.clone()).collect();
            let is_done = |id: &String| {
                table_status.flushed.contains(id) || matches!(state, TableState::Ok | TableState::Waiting)
            };
            table_status.flushed = changes.open_mirror_flushes().into_keys().filter(is_done).collect();
        });
        Turn { state, has_more, errors: failures.into_iter().map(|failure| failure.error).collect() }
    }

    async fn has_work(&self, survey: &PartitionSurvey, changes: &control::State) -> bool {
        // Heartbeats, applies and upkeep come with no new record.
        if self.plan.database.is_some() {
            return !survey.extents.is_empty();
        }
        let is_trusted = |(read, _): &&(Instant, Progress)| {
            read.elapsed() < self.mirror.interval * TRUSTED_FOR_INTERVALS && self.said.is_empty()
        };
        let Some((_, progress)) = self.progress.as_ref().filter(is_trusted) else { return !survey.extents.is_empty() };
        for extent in survey.followed(progress).collect::<Vec<_>>() {
            let Some(position) = progress.get(&extent.id) else { return true };
            if changes.mirrors.of(extent.id.topic.as_str(), runtime::now_ms()).is_some() {
                continue;
            }
            if position.lag(extent.end()) > 0
                || extent.ends_before(position.next)
                || cycle::due_seek(changes, &extent.id, &position).is_some()
                || !matches!(self.mirror.source.divergence(&extent.resuming_at(&position)).await, Ok(None))
            {
                return true;
            }
        }
        false
    }

    async fn lag(&mut self, survey: &PartitionSurvey) -> Option<BTreeMap<Topic, Lag>> {
        let mut lags = BTreeMap::<Topic, Lag>::new();
        let mut times = HashMap::new();
        let (_, progress) = self.progress.as_ref()?;
        for extent in survey.followed(progress).cloned().collect::<Vec<PartitionExtent>>() {
            let id = extent.id.clone();
            let position = progress.get(&extent.id).unwrap_or_default();
            let offsets = position.lag(extent.end());
            let offset = position.wanted().start;
            let oldest_ms = match self.times.get(&id) {
                _ if offsets == 0 => None,
                Some(known) if known.offset == offset && known.time_ms.is_some() => known.time_ms,
                _ => self.mirror.source.oldest(&extent, offset).await.ok().flatten().and_then(|oldest| oldest.time_ms),
            };
            lags.entry(id.topic.clone()).or_default().add(Lag { offsets, oldest_ms });
            times.insert(id, OldestRecord { offset, time_ms: oldest_ms });
        }
        self.times = times;
        Some(lags)
    }

    fn report(&mut self, survey: &PartitionSurvey, failures: &[Failure]) {
        let name = &self.plan.name;
        // A bad record that it has stopped at is one error, however often it is tried.
        let is_new =
            |failure: &&Failure| failure.error.kind != Kind::Invalid || !self.said.contains(&failure.error.to_string());
        failures.iter().filter(is_new).for_each(|failure| self.mirror.lakehouse.status.note_failure(name, failure));
        let absent = survey.absent.iter().map(|topic| format!("there is no topic {topic} yet"));
        // `--once` gives these as its outcome.
        let told = match (self.mirror.options.once, survey.extents.is_empty()) {
            (false, _) => 0,
            (true, false) => failures.len(),
            (true, true) => usize::MAX,
        };
        let news: Vec<String> = failures.iter().map(|failure| failure.error.to_string()).chain(absent).collect();
        for text in news.iter().skip(told).filter(|text| !self.said.contains(text)) {
            tracing::warn!("{name}: {text}");
        }
        self.said = news;
    }
}
