//! Measures lag by comparing the log dirs with the archive.
//!
//! The broker takes no part in this, so lag shows even if the broker never calls the sidecar.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use coldlog_common::{error::Error, runtime::blocking};
use coldlog_format::{
    kafka::{PartitionId, epochs::Epochs},
    segment::Origin,
};
use futures::{StreamExt, TryFutureExt, stream};
use tokio::time::{Instant, timeout, timeout_at};

use super::{broker::LogDirScan, replica::LocalReplica, tiering::TieringReport};
use crate::{
    cluster::PartitionReport,
    control::Control,
    index::{Archive, ChangeNotifier, Index, Lineage, Partition},
    log_dir::PartitionDir,
    metrics::{Metrics, Stage},
    read::Reader,
};

/// The deadline for each step of a heartbeat that uses a store, so that lag is still measured while stores are down.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(10);
const PARALLEL_LISTINGS: usize = 16;
/// The maximum number of lagging partitions that are listed again for each heartbeat. Only the plugin's uploads are
/// announced by every release, so any other partition may appear to lag merely because its listing is old.
const MAX_RELISTINGS: usize = 8;
/// Replaces `MAX_RELISTINGS` during a flush, when the plugin's partitions are listed again too.
const MAX_RELISTINGS_DURING_FLUSH: usize = 64;
/// The minimum number of control intervals before a lagging partition is listed again, except during a flush.
const RELIST_AFTER_INTERVALS: u32 = 12;
/// The minimum time before a partition is listed again if Kafka does not tier it, and nothing of it is archived.
const UNTIERED_RELIST_AFTER: Duration = Duration::from_secs(3600);

/// Looks up how much of each local replica is archived.
pub struct LagMeter<'a> {
    pub archive: &'a Archive,
    pub index: &'a Index,
    pub notifications: &'a Arc<ChangeNotifier>,
    pub reader: &'a Arc<Reader>,
    pub control: &'a Control,
    pub metrics: &'a Metrics,
}

/// One comparison of all log dirs with the archive.
pub struct LagMeasurement {
    pub replicas: BTreeMap<PartitionId, LocalReplica>,
    /// One error for each directory that could not be read.
    pub errors: Vec<Error>,
    /// The time at which the plugin reported the replicas' tiering settings.
    pub tiering_reported_ms: i64,
    /// The time at which the sidecar first saw the newest flush, while any flush is unfinished.
    flush_seen_at: Option<Instant>,
}

impl LagMeter<'_> {
    /// Compares the scanned replicas with the index. If `flush_seen_at` is set, each partition is listed in full unless
    /// it has been since that time.
    pub async fn measure(
        &self,
        scan: LogDirScan,
        tiering: &TieringReport,
        flush_seen_at: Option<Instant>,
    ) -> LagMeasurement {
        let to_replica = |dir: PartitionDir| {
            let is_enabled = self.archive.setup.policy(&dir.id.topic).enabled;
            let tiering = tiering.topics.get(&dir.id.topic).copied();
            (dir.id.clone(), LocalReplica::new(dir, is_enabled, tiering))
        };
        let replicas = scan.partitions.into_iter().map(to_replica).collect();
        let mut measurement =
            LagMeasurement { replicas, errors: scan.errors, tiering_reported_ms: tiering.at_ms, flush_seen_at };
        let enabled = measurement.replicas.iter().filter(|(_, replica)| replica.is_enabled);
        let enabled: Vec<_> = enabled.map(|(id, _)| self.index.partition(id)).collect();
        let list_if_outdated = |partition: Arc<Partition>| async move {
            let is_first_listing = partition.last_listed().is_none();
            let notified_at = self.notifications.last_change(&partition.id).await;
            let listed = partition.full_view_since(flush_seen_at).and_then(|_| partition.view_since(notified_at)).await;
            if is_first_listing && let Err(error) = listed {
                self.metrics.record_error(Stage::Lookup, Some(&partition.id.topic), &error);
            }
        };
        let listings = stream::iter(enabled.clone()).for_each_concurrent(PARALLEL_LISTINGS, list_if_outdated);
        let finished_in_time = timeout(STEP_TIMEOUT, listings).await.is_ok();
        self.update_archived(&mut measurement, &enabled).await;
        if finished_in_time {
            let lagging = self.choose_relistings(&measurement, enabled);
            let list =
                |partition: Arc<Partition>| async move { drop(partition.view_since(Some(Instant::now())).await) };
            let listings = stream::iter(lagging.clone()).for_each_concurrent(PARALLEL_LISTINGS, list);
            // Partitions that miss the deadline are first in line next time.
            _ = timeout(STEP_TIMEOUT, listings).await;
            self.update_archived(&mut measurement, &lagging).await;
        }
        measurement.read_files().await;
        measurement
    }

    /// Sets `archived` for the replicas of these partitions, from each partition's latest listing.
    async fn update_archived(&self, measurement: &mut LagMeasurement, partitions: &[Arc<Partition>]) {
        let deadline = Instant::now() + STEP_TIMEOUT;
        for partition in partitions {
            if let Some(replica) = measurement.replicas.get_mut(&partition.id) {
                replica.is_listed_since_flush =
                    measurement.flush_seen_at.is_some_and(|seen_at| partition.is_fully_listed_since(seen_at));
                replica.archived = cached_lineage(self.reader, partition, &replica.dir.history, deadline).await;
            }
        }
    }

    /// Selects the lagging partitions to list again, starting with those whose listings are oldest.
    fn choose_relistings(
        &self,
        measurement: &LagMeasurement,
        mut partitions: Vec<Arc<Partition>>,
    ) -> Vec<Arc<Partition>> {
        let is_flushing = measurement.flush_seen_at.is_some();
        let min_age = self.control.settings().interval * RELIST_AFTER_INTERVALS;
        partitions.retain(|partition| {
            let Some(replica) = measurement.replicas.get(&partition.id) else { return false };
            let Some((archived, listed)) = replica.archived.as_ref().zip(partition.last_listed()) else { return false };
            let gets_notifications = archived
                .spans
                .last()
                .is_some_and(|span| span.entry.origin == Origin::Plugin || span.entry.key.is_from_backup());
            (is_flushing || !gets_notifications && listed.elapsed() >= min_age)
                && (replica.tiering.is_none_or(|tiering| tiering.is_tiered)
                    || !archived.spans.is_empty()
                    || listed.elapsed() >= UNTIERED_RELIST_AFTER)
                && !replica.unarchived_segments().is_empty()
        });
        partitions.sort_by_cached_key(|partition| partition.last_listed());
        partitions.truncate(if is_flushing { MAX_RELISTINGS_DURING_FLUSH } else { MAX_RELISTINGS });
        partitions
    }
}

impl LagMeasurement {
    async fn read_files(&mut self) {
        let mut replicas = std::mem::take(&mut self.replicas);
        let read = blocking(move || {
            replicas.values_mut().for_each(LocalReplica::read_files);
            Ok(replicas)
        });
        match read.await {
            Ok(replicas) => self.replicas = replicas,
            Err(error) => self.errors.push(error),
        }
    }

    /// Returns each replica's report. If a directory could not be read, every lag is unknown, because that directory
    /// may belong to any topic.
    pub fn reports(&self) -> Vec<PartitionReport> {
        let mut reports: Vec<_> = self.replicas.values().map(LocalReplica::report).collect();
        if !self.errors.is_empty() {
            for report in &mut reports {
                report.lag = None;
                report.at_risk = None;
            }
        }
        reports
    }

    /// Returns the total size of the segments in each log dir.
    pub fn bytes_by_log_dir(&self) -> BTreeMap<PathBuf, u64> {
        let mut bytes = BTreeMap::<PathBuf, u64>::new();
        for LocalReplica { dir, .. } in self.replicas.values() {
            let log_dir = dir.path.parent().unwrap_or(&dir.path).to_owned();
            *bytes.entry(log_dir).or_default() += dir.segments.iter().map(|segment| segment.size).sum::<u64>();
        }
        bytes
    }
}

/// Returns a partition's lineage according to its latest listing, or `None` if it is unknown. The deadline only limits
/// the reading of `.meta` objects from the store. A lineage that needs none is returned even after the deadline.
pub async fn cached_lineage(
    reader: &Arc<Reader>,
    partition: &Arc<Partition>,
    history: &Epochs,
    deadline: Instant,
) -> Option<Arc<Lineage>> {
    partition.last_listed()?;
    timeout_at(deadline, reader.lineage(partition, partition.cached_view(), history)).await.ok()?.ok()
}
