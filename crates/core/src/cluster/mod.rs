//! What a sidecar does so that operators can see and steer the cluster: it follows their changes, holds its broker's
//! disk against the archive, and says what it found in a heartbeat.
//!
//! Every step that asks a store has a deadline, so lag goes on being measured while the stores are down.

mod broker;
mod disks;
pub mod flush;
pub mod heartbeat;
pub mod holders;
pub mod job;
mod lost_epochs;
pub mod mirrors;
pub mod operate;
mod quota;
mod report;
pub mod status;
mod survey;
pub mod words;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use coldlog_api::v1;
use coldlog_common::{
    error::{Error, Result},
    runtime,
    runtime::within,
};
use coldlog_format::kafka::{ClusterId, Topic};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub use self::broker::Broker;
use self::{
    disks::Disks,
    heartbeat::{Heartbeat, PartitionReport, Progress, Sample},
    quota::Quotas,
    survey::Survey,
};
use crate::{metrics::Stage, node::Node};

const INTERVALS_A_BEAT: u32 = 3;
/// For each step of a beat.
const PATIENCE: Duration = Duration::from_secs(10);
const SAMPLES: usize = 240;

pub struct Watch {
    pub node: Arc<Node>,
    pub broker: Broker,
    log_dirs: Vec<PathBuf>,
    process: u64,
    started_ms: i64,
    quotas: Quotas,
    seen: Mutex<Seen>,
    /// Held while a heartbeat is written. True once the last one is.
    has_stopped: tokio::sync::Mutex<bool>,
}

/// What the last beat found.
#[derive(Default)]
struct Seen {
    surveyed: Option<(Instant, Vec<PartitionReport>)>,
    log_dir_error: Option<String>,
    disks: Vec<v1::Disk>,
    stores: BTreeMap<String, Option<v1::Failure>>,
    /// None until those of the last run have been looked for.
    jobs: Option<BTreeMap<String, Progress>>,
    /// The open jobs that it has heard of, and when it last heard of another.
    heard: (BTreeSet<String>, Option<Instant>),
    /// What the last run found on the disk.
    recalled: Vec<PartitionReport>,
    namesake: Option<Instant>,
    samples: VecDeque<Sample>,
}

impl Watch {
    pub fn new(node: Arc<Node>, log_dirs: Vec<PathBuf>) -> Arc<Self> {
        let (quotas, seen, has_stopped) = Default::default();
        Arc::new(Self {
            node,
            broker: Broker::new(log_dirs.clone()),
            log_dirs,
            process: runtime::random(),
            started_ms: runtime::now_ms(),
            quotas,
            seen,
            has_stopped,
        })
    }

    /// Before it serves, so that `policy set` and `gc` know what it has.
    pub async fn announce(&self) -> Result<()> {
        let (refreshed, _) = tokio::join!(self.node.control.refresh(), self.broker.read_log_dirs());
        refreshed?;
        self.sample();
        self.publish(false).await
    }

    pub async fn sign_off(&self) -> Result<()> {
        self.publish(true).await
    }

    /// Must pass before the sidecar deletes, or fences a leader. `named` is the cluster that the caller gave.
    pub async fn admit_writer(&self, named: Option<ClusterId>) -> Result<()> {
        self.node.archive.admit_writer(self.broker.cluster(named).await?.as_ref()).await
    }

    /// The error is `Deferred` for a pause or a quota.
    pub async fn admit_upload(&self, topic: &Topic) -> Result<()> {
        self.node.control.current().await?;
        self.node.control.check_not_paused(topic)?;
        self.quotas.admit(&self.node, &self.log_dirs, topic).await
    }

    pub async fn follow_changes(self: Arc<Self>) {
        let control = &self.node.control;
        let mut complaint = Complaint::default();
        let mut told = control.known();
        loop {
            sleep(control.settings().interval).await;
            let follow = async {
                let state = control.refresh().await?;
                if state.in_effect != told.in_effect {
                    let newest = state.records.keys().next_back().map_or("", String::as_str);
                    tracing::info!(newest, "took up a run-time change");
                    told = state;
                    within(PATIENCE, self.publish(false)).await?;
                }
                Ok(())
            };
            complaint.note(&self.node, "cannot follow the run-time changes", follow.await.err());
        }
    }

    pub async fn record_broker_facts(self: Arc<Self>) {
        tokio::join!(self.broker.record_facts(&self.node), lost_epochs::record_lost_epochs(&self.broker, &self.node));
    }

    pub async fn beat(self: Arc<Self>) {
        let mut disks = Disks::default();
        let mut complaint = Complaint::default();
        let mut rests = 0;
        loop {
            sleep(self.node.control.settings().interval).await;
            if rests > 0 && !self.is_flushing() {
                rests -= 1;
                continue;
            }
            rests = INTERVALS_A_BEAT - 1;
            let (topics, ()) = tokio::join!(self.survey(&mut disks), self.probe_stores());
            let judged = within(PATIENCE, self.quotas.judge(&self.node, &self.log_dirs, topics)).await;
            self.sample();
            let published = within(PATIENCE, self.publish(false)).await;
            let error = published.and(judged).err();
            complaint.note(&self.node, "cannot keep the heartbeat or the quotas up to date", error);
        }
    }

    /// Gives the topics that it has to do with.
    async fn survey(&self, disks: &mut Disks) -> BTreeSet<Topic> {
        // The jobs come first: each must see the disk as it is after its call.
        let (open, mut jobs) = (flush::open_jobs(&self.node.control.known(), false), self.seen.lock().jobs.clone());
        if !self.log_dirs.is_empty() {
            let flush_heard = self.is_flushing().then(|| {
                let (ids, at) = &mut self.seen.lock().heard;
                if !open.keys().all(|id| ids.contains(id)) {
                    (*ids, *at) = (open.keys().cloned().collect(), None);
                }
                *at.get_or_insert_with(Instant::now)
            });
            let survey = Survey::take(&self.node, &self.broker, flush_heard).await;
            survey.errors.iter().for_each(|error| self.node.metrics.note_error(Stage::LogDirs, None, error));
            if let Some(jobs) = &mut jobs {
                let before = {
                    let seen = self.seen.lock();
                    seen.surveyed.as_ref().map_or(&seen.recalled, |(_, reports)| reports).clone()
                };
                flush::advance(&self.node, jobs, &open, &before, &survey).await;
            }
            let spaces = disks::spaces(&self.log_dirs).await;
            let bytes = survey.bytes_by_log_dir();
            let reports = survey.reports();
            let mut seen = self.seen.lock();
            seen.disks = disks.measure(spaces, &bytes);
            seen.log_dir_error = survey.errors.first().map(|error| Stage::LogDirs.failure(error).message);
            seen.surveyed = Some((Instant::now(), reports));
            seen.jobs = jobs.or(seen.jobs.take());
        }
        self.node.index.known_partitions().iter().map(|partition| partition.id.topic.clone()).collect()
    }

    fn is_flushing(&self) -> bool {
        let (open, seen) = (flush::open_jobs(&self.node.control.known(), false), self.seen.lock());
        let is_done = |id| seen.jobs.as_ref().and_then(|jobs| jobs.get(id)).is_some_and(|job| job.left.is_empty());
        !self.log_dirs.is_empty() && !open.keys().all(is_done)
    }

    async fn probe_stores(&self) {
        let setup = self.node.archive.setup();
        let probe = |site: Arc<crate::index::Site>| async move {
            let error = within(PATIENCE, self.node.archive.check_site(&site)).await.err();
            (site.name.clone(), error.map(|error| Stage::Control.failure(&error)))
        };
        let probes: Vec<_> = setup.sites().cloned().map(probe).collect();
        let stores = join_all(probes).await.into_iter().collect();
        self.seen.lock().stores = stores;
    }

    fn sample(&self) {
        let (metrics, samples) = (&self.node.metrics, &mut self.seen.lock().samples);
        samples.drain(..samples.len().saturating_sub(SAMPLES - 1));
        samples.push_back(Sample {
            at_ms: runtime::now_ms(),
            uploaded: metrics.uploaded_bytes.get(),
            downloaded: metrics.downloaded_bytes.get(),
            reads: metrics.requests.reads.get(),
            writes: metrics.requests.writes.get(),
        });
    }

    /// A restart neither reopens a job, nor forgets a segment that has left the disk unarchived.
    async fn read_own_heartbeat(&self) -> Result<()> {
        let last = Heartbeat::read(&self.node.archive, self.name()).await?.and_then(Result::ok).unwrap_or_default();
        let mut seen = self.seen.lock();
        if last.process != self.process && last.at_ms > self.started_ms {
            tracing::error!("another sidecar is named {} too; give each its own --name", self.name());
            seen.namesake = Some(Instant::now());
        }
        if seen.jobs.is_none() {
            (seen.jobs, seen.recalled) = (Some(last.jobs), last.partitions.unwrap_or_default());
        }
        Ok(())
    }

    async fn publish(&self, is_last: bool) -> Result<()> {
        let mut has_stopped = self.has_stopped.lock().await;
        if *has_stopped {
            return Ok(());
        }
        *has_stopped = is_last;
        self.read_own_heartbeat().await?;
        Heartbeat { has_stopped: is_last, ..self.heartbeat() }.write(&self.node.archive).await
    }

    pub fn name(&self) -> &str {
        self.node.control.sidecar.as_deref().unwrap_or_default()
    }
}

/// Counts each failure of a step that is repeated, and logs the first of a run.
#[derive(Default)]
struct Complaint(bool);

impl Complaint {
    fn note(&mut self, node: &Node, what: &str, error: Option<Error>) {
        let was_failing = std::mem::replace(&mut self.0, error.is_some());
        if let Some(error) = error {
            node.metrics.note_error(Stage::Control, None, &error);
            if !was_failing {
                tracing::warn!(%error, "{what}");
            }
        }
    }
}
