//! Records the log start offset and the leader epoch history of each of the broker's replicas in the archive.
//!
//! One case needs a separate, slower loop. An unclean election can remove a whole leader epoch from a partition that
//! only `coldlog tier` archives. However, a replica can also lack an epoch because it copied a compacted log. Only the
//! log's batch headers tell the two cases apart. Reading those headers can take minutes, and must not delay the
//! recording of the other facts.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Context, Result},
    runtime::blocking,
};
use coldlog_format::kafka::{LeaderEpoch, PartitionId, Uuid};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{
    broker::{Broker, BrokerSnapshot},
    failure_log::FailureLog,
};
use crate::{
    control::Control,
    index::{Archive, BrokerState, ChangeNotifier, Index},
    log_dir,
    metrics::Metrics,
    upload::tier::is_uncleaned,
};

const PARALLEL_PARTITIONS: usize = 16;
/// The minimum time between two scans of one log's batch headers.
const SCAN_INTERVAL: Duration = Duration::from_secs(60);

/// Copies what the broker knows about its partitions into the archive's facts.
pub struct FactRecorder<'a> {
    pub broker: &'a Broker,
    pub archive: &'a Archive,
    pub index: &'a Index,
    pub notifications: &'a Arc<ChangeNotifier>,
    pub control: &'a Control,
    pub metrics: &'a Metrics,
}

impl FactRecorder<'_> {
    /// Runs the main loop and the slower loop that scans batch headers. It never returns.
    pub async fn run(&self) {
        tokio::join!(self.record_updates(), self.record_lost_epochs());
    }

    /// Records the missing facts whenever the broker has a new snapshot.
    async fn record_updates(&self) {
        let mut failures = FailureLog::new(self.metrics, "cannot record the broker's log starts and leader epochs");
        let mut checked_epochs: BTreeMap<PartitionId, LeaderEpoch> = BTreeMap::new();
        loop {
            self.broker.wait_for_update().await;
            let snapshots = self.broker.snapshots();
            let mut failure = None;
            checked_epochs.retain(|id, _| snapshots.iter().any(|snapshot| snapshot.replicas.contains_key(id)));
            for snapshot in &snapshots {
                failure = self.record_snapshot(snapshot, &mut checked_epochs).await.err().or(failure);
            }
            failures.record(failure);
        }
    }

    /// Records the facts of one snapshot. `checked_epochs` has the leader epoch that each partition had when it was
    /// last checked. If the snapshot shows a newer epoch, the partition's index is listed again.
    async fn record_snapshot(
        &self,
        snapshot: &BrokerSnapshot,
        checked_epochs: &mut BTreeMap<PartitionId, LeaderEpoch>,
    ) -> Result<()> {
        let leader_epoch = |state: &BrokerState| state.history.last().map_or(LeaderEpoch::NONE, |last| last.epoch);
        let mut tasks = Vec::new();
        // Without a topic id, the archived partition may belong to an earlier topic with the same name.
        for (id, state) in snapshot.replicas.iter().filter(|(id, _)| id.topic_id != Uuid::ZERO) {
            let has_new_leader = checked_epochs.get(id).is_some_and(|checked| *checked < leader_epoch(state));
            tasks.push(async move {
                let partition = self.index.partition(id);
                let record = async {
                    let since =
                        if has_new_leader { Some(Instant::now()) } else { self.notifications.last_change(id).await };
                    if !state.missing_facts(&*partition.view_since(since).await?, None).is_empty() {
                        self.archive.admission.admit_writer(snapshot.cluster.as_ref()).await?;
                        partition.record_broker_state(state, None).await?;
                    }
                    Result::<_>::Ok((id, leader_epoch(state)))
                };
                record.await.context(id)
            });
        }
        let mut outcomes = stream::iter(tasks).buffer_unordered(PARALLEL_PARTITIONS);
        let mut result = Ok(());
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok((id, epoch)) => drop(checked_epochs.insert(id.clone(), epoch)),
                // A transient error means that the store is down for the other partitions too. Stop, and try again with
                // the next snapshot, which will be newer.
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => result = Err(error),
            }
        }
        result
    }

    /// Finds the logs whose epoch history would replace archived records, provided that the log was never compacted. It
    /// scans the batch headers of each such log, and records the history if nothing was compacted.
    async fn record_lost_epochs(&self) {
        let mut failures = FailureLog::new(self.metrics, "cannot record the broker's leader epochs");
        let mut scanned_at: BTreeMap<PartitionId, Instant> = BTreeMap::new();
        loop {
            sleep(self.control.settings().interval).await;
            scanned_at.retain(|_, at| at.elapsed() < SCAN_INTERVAL);
            let Some(snapshot) = self.broker.log_dir_snapshot() else { continue };
            for (id, state) in &snapshot.replicas {
                let Some(path) = snapshot.paths.get(id) else { continue };
                let view = self.index.partition(id).cached_view();
                let if_uncleaned = BrokerState { is_uncleaned: true, ..state.clone() };
                let needs_scan = if_uncleaned.missing_facts(&view, None) != state.missing_facts(&view, None);
                if needs_scan && id.topic_id != Uuid::ZERO && !scanned_at.contains_key(id) {
                    failures.record(self.record_if_uncleaned(path.clone()).await.context(id).err());
                    scanned_at.insert(id.clone(), Instant::now());
                }
            }
        }
    }

    /// Records the epoch history of the partition directory at `path`, if the log cleaner has never changed its log.
    async fn record_if_uncleaned(&self, path: PathBuf) -> Result<()> {
        let uncleaned = blocking(move || Ok(log_dir::discover(&[path]).0.into_iter().find(is_uncleaned))).await?;
        let Some(dir) = uncleaned.filter(|dir| dir.id.topic_id != Uuid::ZERO) else { return Ok(()) };
        self.archive.admission.admit_writer(dir.cluster.as_ref()).await?;
        let state = BrokerState { is_uncleaned: true, ..BrokerState::from_history(dir.history) };
        self.index.partition(&dir.id).record_broker_state(&state, None).await
    }
}
