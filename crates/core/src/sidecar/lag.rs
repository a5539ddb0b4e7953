//! Measures lag by comparing the log dirs with the archive.
//!
//! The broker takes no part in this, so lag shows even if the broker never calls the sidecar.

use std::{collections::BTreeMap, ops::Range, path::PathBuf, sync::Arc, time::Duration};

use coldlog_api::v1;
use coldlog_common::{error::Error, runtime};
use coldlog_format::{
    kafka::{Offset, PartitionId, epochs::Epochs},
    segment::Origin,
};
use futures::{StreamExt, TryFutureExt, stream};
use tokio::time::{Instant, timeout, timeout_at};

use super::broker::LogDirScan;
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
    /// The time at which the sidecar first saw the newest flush, while any flush is unfinished.
    flush_seen_at: Option<Instant>,
}

/// A partition directory on the broker, and what the archive has of it.
pub struct LocalReplica {
    pub dir: PartitionDir,
    pub is_enabled: bool,
    /// The archived segments that match this replica's leader epochs, or `None` if they are unknown.
    pub archived: Option<Arc<Lineage>>,
    /// True if `archived` comes from a full listing that began after the sidecar saw the newest flush.
    pub is_listed_since_flush: bool,
}

/// A closed segment that is not known to be fully archived.
pub struct UnarchivedSegment {
    /// The segment's offsets, from the first that is not known to be archived.
    pub offsets: Range<Offset>,
    pub bytes: u64,
    modified_ms: i64,
}

impl LagMeter<'_> {
    /// Compares the scanned replicas with the index. If `flush_seen_at` is set, each partition is listed in full unless
    /// it has been since that time.
    pub async fn measure(&self, scan: LogDirScan, flush_seen_at: Option<Instant>) -> LagMeasurement {
        let to_replica = |dir: PartitionDir| {
            let is_enabled = self.archive.setup.policy(&dir.id.topic).enabled;
            (dir.id.clone(), LocalReplica { dir, is_enabled, archived: None, is_listed_since_flush: false })
        };
        let replicas = scan.partitions.into_iter().map(to_replica).collect();
        let mut measurement = LagMeasurement { replicas, errors: scan.errors, flush_seen_at };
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
            let gets_notifications = archived.spans.last().is_some_and(|span| span.entry.origin == Origin::Plugin);
            (is_flushing || !gets_notifications && listed.elapsed() >= min_age)
                && !replica.unarchived_segments().is_empty()
        });
        partitions.sort_by_cached_key(|partition| partition.last_listed());
        partitions.truncate(if is_flushing { MAX_RELISTINGS_DURING_FLUSH } else { MAX_RELISTINGS });
        partitions
    }
}

impl LagMeasurement {
    /// Returns each replica's report. If a directory could not be read, every lag is unknown, because that directory
    /// may belong to any topic.
    pub fn reports(&self) -> Vec<PartitionReport> {
        let mut reports: Vec<_> = self.replicas.values().map(LocalReplica::report).collect();
        if !self.errors.is_empty() {
            reports.iter_mut().for_each(|report| report.lag = None);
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

impl LocalReplica {
    /// Returns the replica's first offset: the base offset of its first segment, or its log start if that is higher.
    pub fn start_offset(&self) -> Offset {
        self.dir.segments.first().map(|first| first.base_offset).max(self.dir.log_start).unwrap_or(Offset::ZERO)
    }

    /// Returns true if all offsets before `end` are below the high watermark, or if the broker has no checkpoint of the
    /// high watermark.
    pub fn is_committed(&self, end: Offset) -> bool {
        self.dir.high_watermark.is_none_or(|high_watermark| end <= high_watermark)
    }

    /// Returns the first local offset, at or after `offset`, that is not known to be archived.
    fn first_unarchived(&self, offset: Offset) -> Offset {
        let offset = offset.max(self.start_offset());
        self.archived.as_ref().map_or(offset, |archived| archived.complete_until(offset))
    }

    /// Returns the closed segments that are not known to be fully archived, including those above the high watermark.
    pub fn unarchived_segments(&self) -> Vec<UnarchivedSegment> {
        let mut unarchived = Vec::new();
        let mut from = Offset::MIN;
        for (segment, next) in self.dir.segments.iter().zip(self.dir.segments.iter().skip(1)) {
            if from <= segment.base_offset {
                from = self.first_unarchived(segment.base_offset);
            }
            if from < next.base_offset && segment.size > 0 {
                let offsets = from..next.base_offset;
                unarchived.push(UnarchivedSegment { offsets, bytes: segment.size, modified_ms: segment.modified_ms });
            }
        }
        unarchived
    }

    /// Summarizes the replica and its lag for the heartbeat.
    pub fn report(&self) -> PartitionReport {
        let unarchived = self.unarchived_segments();
        let now_ms = runtime::now_ms();
        let mut lag = v1::Lag::default();
        for segment in unarchived.iter().filter(|segment| self.is_committed(segment.offsets.end)) {
            lag.offsets += segment.offsets.end.abs_diff(segment.offsets.start);
            lag.bytes += segment.bytes;
            lag.age_ms = lag.age_ms.max(now_ms.saturating_sub(segment.modified_ms).max(0) as u64);
        }
        let active = self.dir.segments.last();
        let active_segment_start = active.map_or(Offset::ZERO, |active| active.base_offset);
        // The start of the active segment may be archived already, because replicas roll their segments at different
        // offsets.
        let tail_start = self.first_unarchived(active_segment_start);
        let has_tail = tail_start == active_segment_start || self.dir.high_watermark.is_none_or(|end| tail_start < end);
        let tail_bytes = active.filter(|_| has_tail).map_or(0, |active| active.size);
        PartitionReport {
            name: (&self.dir.id).into(),
            start_offset: self.start_offset(),
            active_segment_start,
            high_watermark: self.dir.high_watermark,
            lag: self.archived.is_some().then_some(lag),
            unarchived_from: unarchived.first().map_or(tail_start, |first| first.offsets.start),
            unarchived_bytes: unarchived.iter().map(|segment| segment.bytes).sum::<u64>() + tail_bytes,
        }
    }
}
