//! Keeps what a sidecar knows about its broker's replicas, from the log dirs and from the plugin's reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Result},
    runtime,
    runtime::blocking,
};
use coldlog_format::kafka::{ClusterId, Offset, PartitionId, Topic, Uuid};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::tiering::{TieringReport, TopicTiering};
use crate::{
    cluster::{BrokerTopics, Membership},
    index::BrokerState,
    log_dir,
    log_dir::PartitionDir,
};

/// The plugin's report is ignored once a complete read of the log dirs is this much newer than the report. The plugin
/// normally reports every 10 seconds.
pub(super) const REPORT_LIFETIME: Duration = Duration::from_secs(60);

/// A sidecar's knowledge of its broker.
pub struct Broker {
    log_dirs: Vec<PathBuf>,
    on_disk: Mutex<Option<Arc<BrokerSnapshot>>>,
    reported: Mutex<Option<Arc<BrokerSnapshot>>>,
    /// Unlike the replicas, these settings still count while the broker is down.
    tiering: Mutex<Arc<TieringReport>>,
    membership: Mutex<Option<Membership>>,
    updated: Notify,
}

/// The broker's replicas at one time.
pub(super) struct BrokerSnapshot {
    at_ms: i64,
    pub cluster: Option<ClusterId>,
    pub replicas: BTreeMap<PartitionId, BrokerState>,
    /// The directory of each replica. It is empty for a report from the plugin.
    pub paths: BTreeMap<PartitionId, PathBuf>,
    /// False if some directory could not be read.
    is_complete: bool,
}

/// The result of reading the log dirs.
#[derive(Default)]
pub(super) struct LogDirScan {
    pub partitions: Vec<PartitionDir>,
    /// One error for each directory that could not be read.
    pub errors: Vec<Error>,
}

impl Broker {
    pub(super) fn new(log_dirs: Vec<PathBuf>) -> Self {
        Self {
            log_dirs,
            on_disk: Mutex::default(),
            reported: Mutex::default(),
            tiering: Mutex::default(),
            membership: Mutex::default(),
            updated: Notify::new(),
        }
    }

    /// Returns the broker's cluster id: `from_caller` if it is set, or else the id that the log dirs have now, or else
    /// the id that the plugin last reported.
    pub async fn cluster_id(&self, from_caller: Option<ClusterId>) -> Result<Option<ClusterId>> {
        if from_caller.is_some() {
            return Ok(from_caller);
        }
        let log_dirs = self.log_dirs.clone();
        let on_disk = blocking(move || log_dir::cluster_of(&log_dirs)).await?;
        Ok(on_disk.or_else(|| self.reported.lock().as_ref()?.cluster.clone()))
    }

    /// Returns the broker's cluster id as the last report or read of the log dirs showed it.
    pub fn known_cluster(&self) -> Option<ClusterId> {
        self.snapshots().iter().find_map(|snapshot| snapshot.cluster.clone())
    }

    /// Returns true if the log dirs can be read, and have no partition of a user's topic.
    pub(super) async fn is_empty(&self) -> bool {
        let scan = self.read_log_dirs().await;
        !self.log_dirs.is_empty() && scan.partitions.is_empty() && scan.errors.is_empty()
    }

    /// Replaces the plugin's previous report of the broker's replicas and of its topics' settings.
    pub fn set_plugin_report(
        &self,
        cluster: Option<ClusterId>,
        replicas: BTreeMap<PartitionId, BrokerState>,
        topics: BTreeMap<Topic, TopicTiering>,
    ) {
        *self.tiering.lock() = Arc::new(TieringReport { at_ms: runtime::now_ms(), topics });
        let snapshot =
            BrokerSnapshot { at_ms: runtime::now_ms(), cluster, replicas, paths: BTreeMap::new(), is_complete: true };
        *self.reported.lock() = Some(Arc::new(snapshot));
        self.updated.notify_one();
    }

    /// Replaces the plugin's previous report of the cluster's brokers.
    pub fn set_membership(&self, membership: Membership) {
        *self.membership.lock() = Some(membership);
    }

    pub(super) fn membership(&self) -> Option<Membership> {
        self.membership.lock().clone()
    }

    /// Reads the log dirs, and replaces the previous snapshot of them.
    pub(super) async fn read_log_dirs(&self) -> LogDirScan {
        if self.log_dirs.is_empty() {
            return LogDirScan::default();
        }
        let at_ms = runtime::now_ms();
        let log_dirs = self.log_dirs.clone();
        let read = blocking(move || Ok((log_dir::discover(&log_dirs), log_dir::cluster_of(&log_dirs).ok().flatten())));
        let ((dirs, errors), cluster) = read.await.unwrap_or_else(|error| ((Vec::new(), vec![error]), None));
        // No log start is taken from the files. They do not say whether this replica is the leader, and a follower's
        // log can start later than its leader's.
        let state = |dir: &PartitionDir| (dir.id.clone(), BrokerState::from_history(dir.history.clone()));
        let replicas = dirs.iter().map(state).collect();
        let paths = dirs.iter().map(|dir| (dir.id.clone(), dir.path.clone())).collect();
        *self.on_disk.lock() =
            Some(Arc::new(BrokerSnapshot { at_ms, cluster, replicas, paths, is_complete: errors.is_empty() }));
        self.updated.notify_one();
        LogDirScan { partitions: dirs, errors }
    }

    /// Returns the plugin's latest report of the topics' settings, which is empty until there is one.
    pub(super) fn tiering(&self) -> Arc<TieringReport> {
        self.tiering.lock().clone()
    }

    /// Waits until there is a new snapshot. Only one task may wait.
    pub(super) async fn wait_for_update(&self) {
        self.updated.notified().await;
    }

    /// Returns the snapshot from the latest read of the log dirs.
    pub(super) fn log_dir_snapshot(&self) -> Option<Arc<BrokerSnapshot>> {
        self.on_disk.lock().clone()
    }

    /// Returns up to two snapshots: the latest read of the log dirs, followed by the plugin's report unless that report
    /// is outdated.
    pub(super) fn snapshots(&self) -> Vec<Arc<BrokerSnapshot>> {
        let on_disk = self.log_dir_snapshot();
        let is_outdated = |report: &BrokerSnapshot| {
            let is_newer = |disk: &BrokerSnapshot| disk.at_ms - report.at_ms > REPORT_LIFETIME.as_millis() as i64;
            on_disk.as_deref().is_some_and(|disk| disk.is_complete && is_newer(disk))
        };
        let reported = self.reported.lock().clone().filter(|report| !is_outdated(report));
        on_disk.into_iter().chain(reported).collect()
    }

    /// Returns a partition's log start offset, as the plugin last reported it.
    pub fn log_start(&self, id: &PartitionId) -> Option<Offset> {
        self.snapshots().iter().filter_map(|snapshot| snapshot.replicas.get(id)?.log_start).max()
    }

    /// Returns the broker's topics, for the heartbeat.
    pub(super) fn topics(&self) -> BrokerTopics {
        let snapshots = self.snapshots();
        let partitions = snapshots.iter().flat_map(|snapshot| snapshot.replicas.keys());
        let ids: BTreeSet<Uuid> = partitions.map(|id| id.topic_id).collect();
        let complete = snapshots.iter().filter(|snapshot| snapshot.is_complete);
        BrokerTopics {
            cluster: snapshots.iter().find_map(|snapshot| snapshot.cluster.as_ref()).map(ClusterId::to_string),
            ids: ids.iter().map(Uuid::to_string).collect(),
            complete_at_ms: complete.map(|snapshot| snapshot.at_ms).max(),
        }
    }
}
