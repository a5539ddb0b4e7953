//! One round of one database: scan ahead, log up to a cut, apply if that is due.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use coldlog_common::{
    error::{Context, Result},
    runtime,
};
use coldlog_core::{cluster::flush, control::State};
use coldlog_format::kafka::Topic;

use super::{
    Bars,
    checks::{Inspection, Review, RowCounts, Verdict},
    cut::{Cut, Sight},
    feed,
    ingest::{self, Halt},
    lane::{Lane, Origin, What},
    marks::{Loaded, Logged},
    member::Member,
    names::{self, Database},
    scan::{Scanner, Setting},
    tables::Tables,
};
use crate::{
    Mirror,
    board::{At, Failure, Stage},
    divergence,
    plan::Plan,
    progress::Progress,
    restored,
    round::Outcome,
    source::{Listings, Survey},
    table::Published,
    upkeep::EVERY_INTERVALS,
    wait,
};

const LONGEST_SCAN: Duration = Duration::from_secs(10);
/// In all of a database's lanes, at about 200 bytes each.
const MOST_RUNS: usize = 200_000;
const LEAST_RUNS: usize = 200;
const QUIET_AFTER_MS: i64 = 5000;
/// For rows that were sent before a snapshot's last, and are still on their way to other partitions.
const SETTLE: Duration = Duration::from_secs(1);

/// What one round leaves for the next. It only saves work, and is dropped after any failure.
pub struct Session {
    tables: Tables,
    lanes: Vec<Lane>,
    listings: Listings,
    /// The snapshot that has been given time to settle.
    settled: Option<(i64, Option<i64>)>,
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

pub struct Round<'a> {
    pub mirror: &'a Mirror,
    pub plan: &'a Plan,
    pub database: &'a Database,
    /// None with `--unchecked-source`.
    pub inspection: Option<&'a Inspection>,
    pub session: &'a mut Session,
    pub bars: &'a mut Bars,
    pub failures: Vec<Failure>,
}

impl Session {
    pub fn new(tables: Tables) -> Self {
        let (lanes, listings, flushed) = Default::default();
        Self {
            tables,
            lanes,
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
fn follow_election(mirror: &Mirror, lane: &mut Lane, bars: &mut Bars) -> Result<()> {
    let read_until = lane.extent.read_epochs.end();
    let remedy = |_| {
        "Then take a blocking snapshot of the tables, since the election may also have lost changes that were not \
         mirrored yet."
            .into()
    };
    divergence::rewind_or_stop(mirror, &mut lane.extent, &mut lane.start, remedy)?;
    if lane.extent.read_epochs.end() < read_until {
        bars.remove(&lane.extent.id);
        *lane = lane.unscanned();
    }
    Ok(())
}

impl Round<'_> {
    pub fn run(mut self, survey: &Survey, changes: &State) -> Result<Outcome, Failure> {
        let mirror = self.mirror;
        let plan = self.plan;
        let is_asked = |topic: &Option<String>| {
            topic.as_ref().is_none_or(|topic| plan.topics.iter().any(|own| own.as_str() == topic))
        };
        let jobs: BTreeSet<String> = flush::open_jobs(changes, true)
            .into_iter()
            .filter(|(_, topic)| is_asked(topic))
            .map(|(id, _)| id)
            .collect();
        let is_flushing = mirror.options.once || !jobs.is_subset(&self.session.flushed);
        let is_paused = plan.topics.iter().any(|topic| changes.mirrors.of(topic.as_str(), runtime::now_ms()).is_some());
        let is_surveyed = self.survey(survey).at(Stage::Read)?;
        let is_complete = is_paused || !is_surveyed || self.log(is_flushing)?;
        let is_drained = is_surveyed && self.sight(&[], is_flushing).is_drained();
        let session = &mut *self.session;
        let is_sound = session.is_sound || self.inspection.is_none();
        if !session.is_stale && is_sound && !is_paused && !mirror.stopping.is_cancelled() {
            let published =
                session.tables.apply(mirror, &plan.name, is_flushing && is_complete, is_drained).at(Stage::Write)?;
            session.is_stale = published != Published::Yes;
            session.tables.members.iter_mut().try_for_each(|member| member.register_view()).at(Stage::Commit)?;
            if is_complete && is_surveyed {
                session.flushed = jobs;
            }
        }
        let mut progress = Progress::default();
        session.lanes.iter().for_each(|lane| progress.set(&lane.extent.id, lane.start.clone()));
        let is_complete = is_complete && !session.is_stale;
        if !session.is_stale
            && (mirror.options.once && is_complete || session.kept.elapsed() >= mirror.interval * EVERY_INTERVALS)
        {
            self.keep().at(Stage::Upkeep)?;
        }
        self.session.tables.keys.rest().at(Stage::Write)?;
        Ok(Outcome { progress: Some(progress), is_complete, failures: self.failures })
    }

    /// Gives whether every partition is known. No cut can be trusted otherwise.
    fn survey(&mut self, of_tables: &Survey) -> Result<bool> {
        let database = self.database;
        let source = &self.mirror.source;
        let session = &mut *self.session;
        let own = [(names::TRANSACTIONS, Origin::Transactions), (names::MESSAGES, Origin::Messages)];
        let own: Vec<(Topic, Origin)> = own
            .into_iter()
            .filter_map(|(name, origin)| Some((database.topic(name)?, origin)))
            .filter(|_| database.meta.is_some())
            .collect();
        let topics: Vec<Topic> = own.iter().map(|(topic, _)| topic.clone()).collect();
        let of_own = wait(source.survey(&topics, self.mirror.options.share, &mut session.listings));
        let mut known = std::mem::take(&mut session.lanes);
        let tables =
            database.tables.iter().enumerate().map(|(at, table)| (of_tables, table.topic.clone(), Origin::Table(at)));
        for (survey, topic, origin) in tables.chain(own.into_iter().map(|(topic, origin)| (&of_own, topic, origin))) {
            let progress = session.tables.progress_of(&origin)?;
            for mut extent in survey.followed(&progress).filter(|extent| extent.id.topic == topic).cloned() {
                let mut lane = match known.iter().position(|lane| lane.extent.id == extent.id) {
                    Some(at) => known.swap_remove(at),
                    None => {
                        let position = progress.get(&extent.id).unwrap_or_default();
                        let mut resumed = extent.resuming_at(&position);
                        if wait(source.divergence(&resumed)).context(&extent.id)?.is_none() {
                            wait(source.learn_last_epoch(&mut resumed, &position)).context(&extent.id)?;
                        }
                        Lane::new(resumed, origin.clone(), position)
                    }
                };
                extent.read_epochs = std::mem::take(&mut lane.extent.read_epochs);
                (lane.is_at_end, lane.extent) = (false, extent);
                if lane.runs.is_empty() {
                    let followed = survey.followed(&progress);
                    let allows_plaintext = self.plan.rule.allows_plaintext;
                    let own = restored::end_of_copies(self.mirror, followed, &lane.extent, lane.next, allows_plaintext);
                    let own = own.context(&lane.extent.id)?;
                    if own > lane.next {
                        lane.start.pass(own);
                        lane = lane.unscanned();
                    }
                }
                follow_election(self.mirror, &mut lane, self.bars).context(&lane.extent.id)?;
                session.lanes.push(lane);
            }
        }
        self.failures.extend(of_own.errors.iter().map(|error| Failure { stage: Stage::Read, error: error.clone() }));
        if let Some(topic) = database.heartbeats().filter(|_| source.brokers.is_some()) {
            let of_beats = wait(source.survey(&[topic], self.mirror.options.share, &mut session.listings));
            let last = |extent| feed::last_time(source, extent);
            session.beat_ms = session.beat_ms.max(of_beats.extents.iter().filter_map(last).max());
        }
        let heard_ms = session.beat_ms.map(|beat_ms| beat_ms.max(session.sent_ms));
        self.mirror.lake.board.update(&self.plan.name, |standing| standing.heard_ms = heard_ms);
        Ok(of_tables.errors.is_empty() && of_own.errors.is_empty())
    }

    /// Gives whether there is no more to log.
    fn log(&mut self, is_flushing: bool) -> Result<bool, Failure> {
        let members = &self.session.tables.members;
        let logs: Vec<Logged> =
            members.iter().map(|member| member.logged()).collect::<Result<_>>().at(Stage::Commit)?;
        let is_stuck = |lane: &Lane| lane.runs.front().is_some_and(|run| matches!(run.what, What::Barred(_)));
        let mut is_scanned = self.scan(&logs, is_stuck).at(Stage::Read)?;
        let mut verdict = self.review(&logs, |review, members, _| review.run(members)).at(Stage::Read)?;
        // The snapshot that it waits for may be further ahead than there is room to keep changes.
        if !verdict.errors.is_empty() && is_scanned {
            is_scanned = self.scan(&logs, |_| true).at(Stage::Read)?;
            verdict = self.review(&logs, |review, members, _| review.run(members)).at(Stage::Read)?;
        }
        self.session.is_sound = verdict.errors.is_empty() && verdict.wrong_until_us.is_none();
        if !verdict.errors.is_empty() || self.session.is_stale {
            return Ok(self.stop(verdict, is_scanned));
        }
        let mut cut = self.sight(&logs, is_flushing).cut();
        let room = self.room();
        if cut.is_empty() && is_scanned && self.session.lanes.iter().any(|lane| lane.is_full(room)) {
            is_scanned = self.scan(&logs, |_| true).at(Stage::Read)?;
            cut = self.sight(&logs, is_flushing).cut();
        }
        if cut.is_empty() {
            self.explain(&cut, &logs);
            return Ok(is_scanned);
        }
        if let Some(Loaded { lsn, txid, .. }) =
            cut.reload.as_ref().map(|reload| reload.snapshot).filter(|_| self.mirror.source.brokers.is_some())
        {
            if self.session.settled.replace((lsn, txid)) != Some((lsn, txid)) {
                std::thread::sleep(SETTLE);
                return Ok(false);
            }
            if !self.mirror.options.once && self.lacks_topics().at(Stage::Read)? {
                return Ok(true);
            }
        }
        let start = self.review(&logs, |review, members, counts| review.check_start(&cut, members, counts));
        let start = start.at(Stage::Read)?;
        if !start.errors.is_empty() || self.session.is_stale {
            // A later snapshot that comes into sight now is taken in the next round.
            let was_scanned = self.session.lanes.iter().all(|lane| lane.is_at_end);
            self.scan(&logs, |_| true).at(Stage::Read)?;
            return Ok(self.stop(start, was_scanned));
        }
        let wrong_until_us = verdict.wrong_until_us.max(start.wrong_until_us);
        let loaded_us = cut.reload.as_ref().map(|reload| reload.snapshot.time_us);
        let reached_us = cut.through.map(|end| end.time_us + 999).max(loaded_us);
        cut.uneven_until_us = cut.uneven_until_us.max(wrong_until_us.filter(|until_us| Some(*until_us) > reached_us));
        self.session.is_sound = wrong_until_us.is_none();
        let session = &mut *self.session;
        let logged = session.tables.log(self.mirror, self.database, &session.lanes, &cut, self.inspection);
        let (published, positions, counts) = match logged {
            Ok(done) => done,
            Err(Halt::Failed(error)) => return Err(error).at(Stage::Write),
            Err(halt) => {
                // One that was known already would be met again at once.
                if let Halt::Barred(id, offset, error) = halt
                    && let Some(error) = self.bars.entry(id).or_default().insert(offset, error)
                {
                    return Err(error).at(Stage::Decode);
                }
                session.is_stale = true;
                return Ok(false);
            }
        };
        session.is_stale = published != Published::Yes;
        if published == Published::Beaten {
            return Ok(false);
        }
        self.mirror.lake.board.note_counts(&self.plan.name, counts);
        let is_all = is_scanned
            && session.is_sound
            && cut.reload.is_none()
            && session.lanes.iter().all(|lane| lane.is_at_end && !lane.is_full(room));
        for ((lane, taken), position) in session.lanes.iter_mut().zip(&cut.taken).zip(positions) {
            self.bars.entry(lane.extent.id.clone()).and_modify(|bars| *bars = bars.split_off(&position.next));
            if cut.reload.is_some() {
                *lane = Lane::new(lane.extent.clone(), lane.origin.clone(), position);
            } else if *taken > 0 {
                lane.advance(*taken, position);
            }
        }
        let has_snapshot = session.lanes.iter().any(|lane| lane.runs.iter().any(|run| run.blocks()));
        if is_all && !has_snapshot {
            self.explain(&cut, &logs);
        }
        Ok(is_all && !has_snapshot)
    }

    /// Runs a check that may store what it finds with the change logs.
    fn review(
        &mut self,
        logs: &[Logged],
        check: impl FnOnce(&Review, &mut [Member], &mut RowCounts) -> Result<Verdict>,
    ) -> Result<Verdict> {
        let Some(inspection) = self.inspection else { return Ok(Verdict::default()) };
        let snapshots = self.sight(logs, false).snapshots();
        let whole = snapshots.iter().filter(|snapshot| snapshot.is_of_database()).map(|snapshot| snapshot.loaded);
        let Session { tables, lanes, row_counts, is_stale, .. } = &mut *self.session;
        let review = Review { inspection, database: self.database, lanes, logs, whole_snapshots: whole.collect() };
        let snapshot_ids = |members: &[Member]| -> Vec<_> {
            members.iter().map(|member| member.log.metadata().current_snapshot_id()).collect()
        };
        let before = snapshot_ids(&tables.members);
        let verdict = check(&review, &mut tables.members, row_counts)?;
        *is_stale |= snapshot_ids(&tables.members) != before;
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
        (MOST_RUNS / self.session.lanes.len().max(1)).max(LEAST_RUNS)
    }

    fn settings(&self, logs: &[Logged], is_far: impl Fn(&Lane) -> bool) -> Result<Vec<Setting>> {
        let lanes = &self.session.lanes;
        let batch = self.session.tables.progress_of(&Origin::Transactions)?.batch;
        let setting = |lane: &Lane| {
            let table = if let Origin::Table(at) = lane.origin { Some(&logs[at]) } else { None };
            Setting {
                loaded: table.map_or(batch.as_ref().and_then(|batch| batch.snapshot), |log| log.snapshot),
                room: self.room(),
                is_far: table.is_some() && is_far(lane),
            }
        };
        Ok(lanes.iter().map(setting).collect())
    }

    /// Gives whether each lane got as far as it could.
    fn scan(&mut self, logs: &[Logged], is_far: impl Fn(&Lane) -> bool) -> Result<bool> {
        let settings = self.settings(logs, is_far)?;
        let began = Instant::now();
        let mirror = self.mirror;
        let is_over = || began.elapsed() > LONGEST_SCAN || mirror.stopping.is_cancelled();
        let mut scanner = Scanner::new(mirror, self.database, self.bars);
        let lanes = &mut self.session.lanes;
        let mut wanting: Vec<usize> = (0..lanes.len()).filter(|at| !lanes[*at].is_at_end).collect();
        // The one that is furthest behind in time, since no cut can pass it.
        while let Some(next) =
            (0..wanting.len()).min_by_key(|at| lanes[wanting[*at]].last.sent_ms).filter(|_| !is_over())
        {
            let lane = &mut lanes[wanting[next]];
            let setting = &settings[wanting[next]];
            if !scanner.take_turn(lane, setting, &is_over).context(&lane.extent.id)? {
                wanting.swap_remove(next);
            }
            self.session.sent_ms = self.session.sent_ms.max(lane.last.sent_ms);
        }
        Ok(wanting.is_empty())
    }

    fn sight<'s>(&'s self, logs: &'s [Logged], is_flushing: bool) -> Sight<'s> {
        let Session { lanes, sent_ms, beat_ms, .. } = &*self.session;
        // Where there are heartbeats, the silence of a Debezium that has died does not count.
        let now_ms = beat_ms.map_or(runtime::now_ms(), |beat_ms| beat_ms.max(*sent_ms));
        Sight {
            lanes,
            logs,
            follows_transactions: self.database.meta.is_some(),
            has_every_table: self.database.topic("any.table").is_some_and(|topic| self.mirror.captures(&topic)),
            is_live: self.mirror.source.brokers.is_some(),
            skips_gaps: self.mirror.options.skip_gaps,
            is_quiet: lanes.iter().all(|lane| lane.is_at_end) && (is_flushing || now_ms - sent_ms >= QUIET_AFTER_MS),
            room: self.room(),
            now_ms,
        }
    }

    /// Whether the database has a topic that is newer than the plan.
    fn lacks_topics(&self) -> Result<bool> {
        let mut topics = BTreeSet::new();
        wait(self.mirror.find_topics(&mut topics)).pop().map_or(Ok(()), Err)?;
        let is_own = |topic: &Topic| names::parts(topic).is_some_and(|[prefix, ..]| prefix == self.database.prefix);
        Ok(self.database.meta.is_some()
            && topics
                .iter()
                .any(|topic| is_own(topic) && self.mirror.captures(topic) && !self.plan.topics.contains(topic)))
    }

    fn explain(&mut self, cut: &Cut, logs: &[Logged]) {
        let sight = self.sight(logs, false);
        let errors = sight.faults(cut, self.database);
        if let Some((what, _)) =
            sight.awaited(cut, self.database).filter(|_| errors.is_empty() && self.mirror.options.once)
        {
            tracing::warn!("{}: {what}", self.plan.name);
        }
        self.failures.extend(errors.into_iter().map(|error| Failure { stage: Stage::Decode, error }));
    }

    fn keep(&mut self) -> Result<()> {
        let mut errors = Vec::new();
        self.session.is_stale = !self.session.tables.keep(self.mirror, &mut errors)?;
        self.session.kept = Instant::now();
        for error in errors.into_iter().map(|error| error.context(format_args!("upkeep of {}", self.plan.name))) {
            tracing::warn!("{error}");
            self.mirror.lake.board.note_failure(&self.plan.name, &Failure { stage: Stage::Upkeep, error });
        }
        // A gap may have been mended, a schema registered, or the table dropped.
        let lanes = &self.session.lanes;
        for lane in lanes
            .iter()
            .filter(|lane| matches!(lane.origin, Origin::Table(at) if ingest::last_drop(lanes, at).is_some()))
        {
            self.bars.remove(&lane.extent.id);
        }
        let logs: Vec<Logged> =
            self.session.tables.members.iter().map(|member| member.logged()).collect::<Result<_>>()?;
        let settings = self.settings(&logs, |_| false)?;
        let mut scanner = Scanner::new(self.mirror, self.database, self.bars);
        for (lane, setting) in self.session.lanes.iter_mut().zip(&settings) {
            let place = |lane: &Lane| lane.fault().map(|(at, _)| lane.offset_of(at));
            if place(lane).is_some() {
                let mut again = lane.unscanned();
                scanner.take_turn(&mut again, setting, &|| self.mirror.stopping.is_cancelled())?;
                if place(&again) != place(lane) {
                    *lane = again;
                }
            }
        }
        Ok(())
    }
}
