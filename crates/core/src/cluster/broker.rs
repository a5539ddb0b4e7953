//! What this sidecar knows of its broker, from the log dirs and from the plugin's reports, and the task that records it
//! in the archive.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Context, Error, Result},
    runtime,
    runtime::blocking,
};
use coldlog_format::kafka::{ClusterId, PartitionId, Uuid};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Complaint, heartbeat::HeldTopics};
use crate::{index::BrokerState, log_dir, log_dir::PartitionDir, node::Node};

const PARALLEL_PARTITIONS: usize = 16;
/// The plugin reports every 10 seconds. Once it has stopped, the log dirs know better.
const REPORT_LASTS: Duration = Duration::from_secs(60);

pub struct Broker {
    log_dirs: Vec<PathBuf>,
    on_disk: Mutex<Option<Arc<Snapshot>>>,
    reported: Mutex<Option<Arc<Snapshot>>>,
    changed: Notify,
}

/// The broker's replicas at one moment.
struct Snapshot {
    at_ms: i64,
    cluster: Option<ClusterId>,
    replicas: BTreeMap<PartitionId, BrokerState>,
    /// The replicas' directories. A report has none.
    paths: BTreeMap<PartitionId, PathBuf>,
    /// False if some directory could not be read.
    is_complete: bool,
}

impl Broker {
    pub(super) fn new(log_dirs: Vec<PathBuf>) -> Self {
        Self { log_dirs, on_disk: Mutex::default(), reported: Mutex::default(), changed: Notify::new() }
    }

    /// The cluster that a caller named, or else the one in the log dirs now, or else the one that the plugin reported.
    pub async fn cluster(&self, named: Option<ClusterId>) -> Result<Option<ClusterId>> {
        if named.is_some() {
            return Ok(named);
        }
        let log_dirs = self.log_dirs.clone();
        let on_disk = blocking(move || log_dir::cluster_of(&log_dirs)).await?;
        Ok(on_disk.or_else(|| self.reported.lock().as_ref()?.cluster.clone()))
    }

    /// Takes the plugin's report in place of its last one.
    pub fn report(&self, cluster: Option<ClusterId>, replicas: BTreeMap<PartitionId, BrokerState>) {
        let snapshot =
            Snapshot { at_ms: runtime::now_ms(), cluster, replicas, paths: BTreeMap::new(), is_complete: true };
        *self.reported.lock() = Some(Arc::new(snapshot));
        self.changed.notify_one();
    }

    /// Reads the log dirs, and returns their partitions and what could not be read.
    pub(super) async fn read_log_dirs(&self) -> (Vec<PartitionDir>, Vec<Error>) {
        if self.log_dirs.is_empty() {
            return Default::default();
        }
        let at_ms = runtime::now_ms();
        let log_dirs = self.log_dirs.clone();
        let read = blocking(move || Ok((log_dir::discover(&log_dirs), log_dir::cluster_of(&log_dirs).ok().flatten())));
        let ((dirs, errors), cluster) = read.await.unwrap_or_else(|error| ((Vec::new(), vec![error]), None));
        // The files do not say whether this replica leads, and a follower's log can start later than its leader's.
        let state = |dir: &PartitionDir| (dir.id.clone(), BrokerState::of(dir.history.clone()));
        let replicas = dirs.iter().map(state).collect();
        let paths = dirs.iter().map(|dir| (dir.id.clone(), dir.path.clone())).collect();
        *self.on_disk.lock() =
            Some(Arc::new(Snapshot { at_ms, cluster, replicas, paths, is_complete: errors.is_empty() }));
        self.changed.notify_one();
        (dirs, errors)
    }

    /// The replicas that the last read of the log dirs found, each with its directory.
    pub(super) fn replicas_on_disk(&self) -> Vec<(PartitionId, BrokerState, PathBuf)> {
        let Some(snapshot) = self.on_disk.lock().clone() else { return Vec::new() };
        let with_path = |(id, state): (&PartitionId, &BrokerState)| {
            Some((id.clone(), state.clone(), snapshot.paths.get(id)?.clone()))
        };
        snapshot.replicas.iter().filter_map(with_path).collect()
    }

    fn snapshots(&self) -> Vec<Arc<Snapshot>> {
        let on_disk = self.on_disk.lock().clone();
        let is_outdated = |report: &Snapshot| {
            let is_later = |disk: &Snapshot| disk.at_ms - report.at_ms > REPORT_LASTS.as_millis() as i64;
            on_disk.as_deref().is_some_and(|disk| disk.is_complete && is_later(disk))
        };
        let reported = self.reported.lock().clone().filter(|report| !is_outdated(report));
        on_disk.into_iter().chain(reported).collect()
    }

    /// Kafka's log start, as the plugin last reported it.
    pub fn log_start(&self, id: &PartitionId) -> Option<i64> {
        self.snapshots().iter().filter_map(|snapshot| snapshot.replicas.get(id)?.log_start).max()
    }

    /// What the heartbeat says of the broker's topics.
    pub(super) fn held_topics(&self) -> HeldTopics {
        let snapshots = self.snapshots();
        let ids: BTreeSet<Uuid> = snapshots.iter().flat_map(|it| it.replicas.keys()).map(|id| id.topic_id).collect();
        HeldTopics {
            cluster: snapshots.iter().find_map(|it| it.cluster.as_ref()).map(ClusterId::to_string),
            ids: ids.iter().map(Uuid::to_string).collect(),
            complete_at_ms: snapshots.iter().filter(|it| it.is_complete).map(|it| it.at_ms).max(),
        }
    }

    /// Records each replica's log start and epoch history, whenever there may be news of them.
    pub(super) async fn record_facts(&self, node: &Node) {
        let mut complaint = Complaint::default();
        let mut listed_under: BTreeMap<PartitionId, i32> = BTreeMap::new();
        loop {
            self.changed.notified().await;
            let snapshots = self.snapshots();
            let mut failure = None;
            listed_under.retain(|id, _| snapshots.iter().any(|snapshot| snapshot.replicas.contains_key(id)));
            for snapshot in &snapshots {
                failure = record_snapshot(node, snapshot, &mut listed_under).await.err().or(failure);
            }
            complaint.note(node, "cannot record the broker's log starts and leader epochs", failure);
        }
    }
}

/// `listed_under` has the leader epoch under which each partition was last listed for this purpose.
async fn record_snapshot(
    node: &Node,
    snapshot: &Snapshot,
    listed_under: &mut BTreeMap<PartitionId, i32>,
) -> Result<()> {
    let epoch_of = |state: &BrokerState| state.history.last().map_or(-1, |last| last.epoch);
    let mut records = Vec::new();
    // Without a topic id, the archived partition may be that of an earlier topic of the same name.
    for (id, state) in snapshot.replicas.iter().filter(|(id, _)| id.topic_id != Uuid::ZERO) {
        let has_new_leader = listed_under.get(id).is_some_and(|listed| *listed < epoch_of(state));
        records.push(async move {
            let partition = node.index.partition(id);
            let record = async {
                let since = if has_new_leader { Some(Instant::now()) } else { node.hints.last_heard(id).await };
                if !state.missing_facts(&*partition.view_since(since).await?, None).is_empty() {
                    node.archive.admit_writer(snapshot.cluster.as_ref()).await?;
                    partition.record_broker_state(state, None).await?;
                }
                Result::<_>::Ok((id, epoch_of(state)))
            };
            record.await.context(id)
        });
    }
    let mut records = stream::iter(records).buffer_unordered(PARALLEL_PARTITIONS);
    let mut failure = Ok(());
    while let Some(recorded) = records.next().await {
        match recorded {
            Ok((id, epoch)) => drop(listed_under.insert(id.clone(), epoch)),
            // The store is down for the others too, and the next snapshot will be newer.
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => failure = Err(error),
        }
    }
    failure
}
