//! The sidecar monitor, which periodically inspects the broker and the stores, and publishes a heartbeat.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::PathBuf,
    sync::Arc,
};

use coldlog_api::v1;
use coldlog_common::{error::Result, runtime, runtime::with_timeout};
use coldlog_format::kafka::{ClusterId, Topic};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Broker,
    disks::{self, DiskGrowth},
    facts::FactRecorder,
    failure_log::FailureLog,
    flush::FlushTracker,
    lag::{LagMeter, STEP_TIMEOUT},
    quota::Quotas,
};
use crate::{
    cluster::{FlushProgress, Heartbeat, MAX_TRAFFIC_SAMPLES, PartitionReport, StatusObject, TrafficSample},
    cluster_restore::PendingRestores,
    index::NamedStore,
    metrics::Stage,
    node::Node,
};

/// The number of control intervals between two heartbeats. During a flush there is a heartbeat in every interval.
pub(super) const INTERVALS_PER_HEARTBEAT: u32 = 3;

/// Monitors a sidecar and its broker, and decides whether the sidecar may upload or delete.
pub struct SidecarMonitor {
    /// The sidecar's archive, index, cache and other components, which the heartbeat reports on.
    pub node: Arc<Node>,
    /// The sidecar's knowledge of its broker.
    pub broker: Broker,
    pub(super) log_dirs: Vec<PathBuf>,
    pub(super) run_id: u64,
    started_ms: i64,
    pub(super) quotas: Quotas,
    /// The restore that is open for the broker's cluster.
    pub restores: PendingRestores,
    pub(super) observed: Mutex<Observations>,
    /// True once the final heartbeat has been attempted. The lock is held while a heartbeat is written.
    has_stopped: tokio::sync::Mutex<bool>,
}

/// The results of the monitor's latest checks.
#[derive(Default)]
pub(super) struct Observations {
    pub replicas: Option<MeasuredReplicas>,
    pub log_dir_error: Option<String>,
    pub disks: Vec<v1::Disk>,
    /// The error of each store's latest probe, or `None` if the probe succeeded.
    pub store_probes: BTreeMap<String, Option<v1::Failure>>,
    /// The progress of each flush, by job id. It is `None` until the sidecar has read the heartbeat that it stored
    /// before its restart.
    pub flushes: Option<BTreeMap<String, FlushProgress>>,
    /// The ids of the open flushes, as they were when a new one last appeared.
    seen_flush_ids: BTreeSet<String>,
    newest_flush_seen_at: Option<Instant>,
    /// The replicas in the last heartbeat that the sidecar stored before its restart.
    previous_run_replicas: Vec<PartitionReport>,
    /// The last time at which another process was found to use this sidecar's name.
    pub name_conflict_at: Option<Instant>,
    pub samples: VecDeque<TrafficSample>,
}

pub(super) struct MeasuredReplicas {
    pub at: Instant,
    pub reports: Vec<PartitionReport>,
}

impl SidecarMonitor {
    /// Creates a monitor for the broker with these log dirs, which may be none. It starts no task.
    pub fn new(node: Arc<Node>, log_dirs: Vec<PathBuf>) -> Arc<Self> {
        Arc::new(Self {
            broker: Broker::new(log_dirs.clone()),
            quotas: Quotas::new(node.archive.clone(), node.control.clone(), node.metrics.clone(), log_dirs.clone()),
            node,
            log_dirs,
            run_id: runtime::random(),
            started_ms: runtime::now_ms(),
            restores: PendingRestores::default(),
            observed: Mutex::default(),
            has_stopped: tokio::sync::Mutex::default(),
        })
    }

    /// Returns the sidecar's name.
    pub fn name(&self) -> &str {
        self.node.control.server_name.as_deref().unwrap_or_default()
    }

    /// Publishes the first heartbeat. Call it before serving requests, so that `policy set` and `gc` know this
    /// sidecar's stores, keys and topics.
    pub async fn publish_first_heartbeat(&self) -> Result<()> {
        let (refreshed, _) = tokio::join!(self.node.control.refresh(), self.broker.read_log_dirs());
        refreshed?;
        self.sample_traffic();
        self.publish(false).await
    }

    /// Publishes a heartbeat that marks the sidecar as stopped. No other heartbeat follows it.
    pub async fn publish_final_heartbeat(&self) -> Result<()> {
        self.publish(true).await
    }

    /// Checks that the sidecar may write to the archive. Call it before a delete, and before recording a leader epoch
    /// that fences older leaders.
    ///
    /// `cluster` is the cluster id in the request, if it has one.
    pub async fn admit_writer(&self, cluster: Option<ClusterId>) -> Result<()> {
        self.node.archive.admission.admit_writer(self.broker.cluster_id(cluster).await?.as_ref()).await
    }

    /// Checks that an upload of the topic may begin. A pause or a quota gives a `Deferred` error.
    pub async fn admit_upload(&self, topic: &Topic) -> Result<()> {
        self.node.control.recent_state().await?;
        self.node.control.check_not_paused(topic)?;
        self.quotas.admit_upload(&self.node.index, topic).await
    }

    /// Polls for control commands, and acknowledges new ones with an immediate heartbeat. It never returns.
    pub(super) async fn poll_control_commands(self: Arc<Self>) {
        let control = &self.node.control;
        let mut failures = FailureLog::new(&self.node.metrics, "cannot read or acknowledge the control commands");
        let mut acknowledged = control.cached_state();
        loop {
            sleep(control.settings().interval).await;
            let poll = async {
                let state = control.refresh().await?;
                if state.in_effect != acknowledged.in_effect {
                    let newest = state.commands.keys().next_back().map_or("", String::as_str);
                    tracing::info!(newest, "applied new control commands");
                    acknowledged = state;
                    with_timeout(STEP_TIMEOUT, self.publish(false)).await?;
                }
                Ok(())
            };
            failures.record(poll.await.err());
        }
    }

    /// Records the broker's log starts and leader epochs in the archive. It never returns.
    pub(super) async fn record_broker_facts(self: Arc<Self>) {
        let node = &self.node;
        let recorder = FactRecorder {
            broker: &self.broker,
            archive: &node.archive,
            index: &node.index,
            notifications: &node.notifications,
            control: &node.control,
            metrics: &node.metrics,
        };
        recorder.run().await;
    }

    /// Measures lag, probes the stores, updates the quotas and publishes a heartbeat, in an endless loop.
    pub(super) async fn publish_heartbeats(self: Arc<Self>) {
        let node = &self.node;
        let mut disk_growth = DiskGrowth::default();
        let mut failures = FailureLog::new(&node.metrics, "cannot update the heartbeat or the quotas");
        let mut intervals_to_skip = 0;
        loop {
            sleep(node.control.settings().interval).await;
            if intervals_to_skip > 0 && !self.is_flushing() {
                intervals_to_skip -= 1;
                continue;
            }
            intervals_to_skip = INTERVALS_PER_HEARTBEAT - 1;
            tokio::join!(self.inspect_log_dirs(&mut disk_growth), self.probe_stores());
            let topics = node.index.cached_partitions().iter().map(|partition| partition.id.topic.clone()).collect();
            let quotas_updated = with_timeout(STEP_TIMEOUT, self.quotas.update(&node.index, topics)).await;
            self.sample_traffic();
            let published = with_timeout(STEP_TIMEOUT, self.publish(false)).await;
            failures.record(published.and(quotas_updated).err());
        }
    }

    /// Reads the log dirs, and updates the lag, the progress of the flushes and the disk space.
    async fn inspect_log_dirs(&self, disk_growth: &mut DiskGrowth) {
        if self.log_dirs.is_empty() {
            return;
        }
        let node = &self.node;
        // The open flushes are read before the log dirs, so that every flush is compared with a scan that was made
        // after the flush began.
        let open_flushes = node.control.cached_state().open_upload_flushes();
        let mut flushes = self.observed.lock().flushes.clone();
        let flush_seen_at = self.is_flushing().then(|| self.observed.lock().note_open_flushes(&open_flushes));
        let meter = LagMeter {
            archive: &node.archive,
            index: &node.index,
            notifications: &node.notifications,
            reader: &node.reader,
            control: &node.control,
            metrics: &node.metrics,
        };
        let measurement = meter.measure(self.broker.read_log_dirs().await, &self.broker.tiering(), flush_seen_at).await;
        measurement.errors.iter().for_each(|error| node.metrics.record_error(Stage::LogDirs, None, error));
        if let Some(flushes) = &mut flushes {
            let previous = self.observed.lock().latest_replicas().to_vec();
            let tracker = FlushTracker {
                archive: &node.archive,
                index: &node.index,
                reader: &node.reader,
                control: &node.control,
            };
            tracker.update(flushes, &open_flushes, &previous, &measurement).await;
        }
        let file_systems = disks::file_systems(&self.log_dirs).await;
        let bytes_by_log_dir = measurement.bytes_by_log_dir();
        let reports = measurement.reports();
        let mut observed = self.observed.lock();
        observed.disks = disk_growth.measure(file_systems, &bytes_by_log_dir);
        observed.log_dir_error = measurement.errors.first().map(|error| Stage::LogDirs.failure(error).message);
        observed.replicas = Some(MeasuredReplicas { at: Instant::now(), reports });
        observed.flushes = flushes.or(observed.flushes.take());
    }

    /// Returns true if this sidecar has not finished its part of some open flush.
    fn is_flushing(&self) -> bool {
        let open_flushes = self.node.control.cached_state().open_upload_flushes();
        let observed = self.observed.lock();
        let is_done = |id| {
            let progress = observed.flushes.as_ref().and_then(|flushes| flushes.get(id));
            progress.is_some_and(|progress| progress.remaining.is_empty())
        };
        !self.log_dirs.is_empty() && !open_flushes.keys().all(is_done)
    }

    /// Reads the marker of each store, and records which stores failed.
    async fn probe_stores(&self) {
        let setup = self.node.archive.setup.current();
        let probe = |store: Arc<NamedStore>| async move {
            let error = with_timeout(STEP_TIMEOUT, self.node.archive.stores.check_marker_of(&store)).await.err();
            (store.name.clone(), error.map(|error| Stage::Control.failure(&error)))
        };
        let probes: Vec<_> = setup.stores().cloned().map(probe).collect();
        let results = join_all(probes).await.into_iter().collect();
        self.observed.lock().store_probes = results;
    }

    fn sample_traffic(&self) {
        let metrics = &self.node.metrics;
        let samples = &mut self.observed.lock().samples;
        samples.drain(..samples.len().saturating_sub(MAX_TRAFFIC_SAMPLES - 1));
        samples.push_back(TrafficSample {
            at_ms: runtime::now_ms(),
            uploaded: metrics.uploaded_bytes.get(),
            downloaded: metrics.downloaded_bytes.get(),
            reads: metrics.requests.reads.get(),
            writes: metrics.requests.writes.get(),
        });
    }

    /// Reads the heartbeat that is stored under this sidecar's name, and detects another process that uses the name.
    ///
    /// The first read also restores the progress of the flushes from before a restart. A restart therefore does not
    /// reopen a finished flush, and does not forget a segment that the broker deleted before it was archived.
    async fn read_stored_heartbeat(&self) -> Result<()> {
        let stored = Heartbeat::read(&self.node.archive, self.name()).await?.and_then(Result::ok).unwrap_or_default();
        let mut observed = self.observed.lock();
        if stored.run_id != self.run_id && stored.at_ms > self.started_ms {
            tracing::error!("another sidecar is also named {}; give each its own --name", self.name());
            observed.name_conflict_at = Some(Instant::now());
        }
        if observed.flushes.is_none() {
            observed.flushes = Some(stored.flushes);
            observed.previous_run_replicas = stored.partitions.unwrap_or_default();
        }
        Ok(())
    }

    async fn publish(&self, is_final: bool) -> Result<()> {
        let mut has_stopped = self.has_stopped.lock().await;
        if *has_stopped {
            return Ok(());
        }
        *has_stopped = is_final;
        self.read_stored_heartbeat().await?;
        Heartbeat { has_stopped: is_final, ..self.heartbeat() }.write(&self.node.archive).await
    }
}

impl Observations {
    /// Notes which flushes are open, and returns the time at which the newest of them was first seen.
    fn note_open_flushes(&mut self, open: &BTreeMap<String, Option<String>>) -> Instant {
        if !open.keys().all(|id| self.seen_flush_ids.contains(id)) {
            self.seen_flush_ids = open.keys().cloned().collect();
            self.newest_flush_seen_at = None;
        }
        *self.newest_flush_seen_at.get_or_insert_with(Instant::now)
    }

    /// Returns the replicas from the latest measurement, which may have been made before the sidecar restarted.
    fn latest_replicas(&self) -> &[PartitionReport] {
        self.replicas.as_ref().map_or(&self.previous_run_replicas, |replicas| &replicas.reports)
    }
}
