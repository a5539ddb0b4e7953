//! Holds the log dirs against the archive. The broker has no part in it, so lag shows even if it never calls.

use std::{collections::BTreeMap, ops::Range, path::PathBuf, sync::Arc};

use coldlog_api::v1;
use coldlog_common::{error::Error, runtime};
use coldlog_format::{
    kafka::{PartitionId, epochs::Epochs},
    segment::Origin,
};
use futures::{StreamExt, TryFutureExt, stream};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Broker, PATIENCE, heartbeat::PartitionReport};
use crate::{
    index::{Lineage, Partition},
    log_dir::PartitionDir,
    metrics::Stage,
    node::Node,
};

const PARALLEL_LISTINGS: usize = 16;
/// Only Kafka's copies come with hints, so other partitions that seem behind take turns at being listed.
const RELISTED_A_BEAT: usize = 8;
const RELISTED_AFTER_INTERVALS: u32 = 12;
const RELISTED_IN_A_FLUSH: usize = 64;

pub struct Survey {
    pub partitions: BTreeMap<PartitionId, Replica>,
    /// Of directories that could not be read.
    pub errors: Vec<Error>,
    /// When the sidecar last heard of a flush, while one is not done.
    pub flush_heard: Option<Instant>,
}

pub struct Replica {
    pub dir: PartitionDir,
    pub is_enabled: bool,
    /// By the directory's own epochs. None if it is not known.
    pub archived: Option<Arc<Lineage>>,
    /// Whether that is from a full listing since the sidecar last heard of a flush.
    pub is_confirmed: bool,
}

/// A closed segment, from its first offset that is not known to be archived.
pub struct Pending {
    pub offsets: Range<i64>,
    pub bytes: u64,
    modified_ms: i64,
}

impl Survey {
    pub async fn take(node: &Node, broker: &Broker, flush_heard: Option<Instant>) -> Self {
        let (dirs, errors) = broker.read_log_dirs().await;
        let replica = |dir: PartitionDir| {
            (
                dir.id.clone(),
                Replica {
                    is_enabled: node.archive.policy(&dir.id.topic).enabled,
                    dir,
                    archived: None,
                    is_confirmed: false,
                },
            )
        };
        let mut survey = Self { partitions: dirs.into_iter().map(replica).collect(), errors, flush_heard };
        let enabled = survey.partitions.iter().filter(|(_, replica)| replica.is_enabled);
        let enabled: Vec<_> = enabled.map(|(id, _)| node.index.partition(id)).collect();
        let list = |partition: Arc<Partition>| async move {
            let is_new = partition.last_listed().is_none();
            let heard = node.hints.last_heard(&partition.id).await;
            let listed = partition.complete_since(flush_heard).and_then(|_| partition.view_since(heard)).await;
            if let (true, Err(error)) = (is_new, listed) {
                node.metrics.note_error(Stage::Lookup, Some(&partition.id.topic), &error);
            }
        };
        let listings = stream::iter(enabled.clone()).for_each_concurrent(PARALLEL_LISTINGS, list);
        let stores_answer = timeout(PATIENCE, listings).await.is_ok();
        survey.compare(node, &enabled).await;
        if stores_answer {
            let behind = survey.to_list_again(node, enabled, flush_heard.is_some());
            let list =
                |partition: Arc<Partition>| async move { drop(partition.view_since(Some(Instant::now())).await) };
            let listings = stream::iter(behind.clone()).for_each_concurrent(PARALLEL_LISTINGS, list);
            let _the_rest_have_the_next_turn = timeout(PATIENCE, listings).await;
            survey.compare(node, &behind).await;
        }
        survey
    }

    async fn compare(&mut self, node: &Node, partitions: &[Arc<Partition>]) {
        let deadline = Instant::now() + PATIENCE;
        for partition in partitions {
            if let Some(replica) = self.partitions.get_mut(&partition.id) {
                replica.is_confirmed = self.flush_heard.is_some_and(|heard| partition.is_complete_since(heard));
                replica.archived = known_lineage(node, partition, &replica.dir.history, deadline).await;
            }
        }
    }

    fn to_list_again(
        &self,
        node: &Node,
        mut partitions: Vec<Arc<Partition>>,
        is_flushing: bool,
    ) -> Vec<Arc<Partition>> {
        let rest = node.control.settings().interval * RELISTED_AFTER_INTERVALS;
        partitions.retain(|partition| {
            let Some(replica) = self.partitions.get(&partition.id) else { return false };
            let Some((archived, listed)) = replica.archived.as_ref().zip(partition.last_listed()) else { return false };
            let has_hints = archived.spans.last().is_some_and(|span| span.entry.origin == Origin::Plugin);
            (is_flushing || !has_hints && listed.elapsed() >= rest) && !replica.pending().is_empty()
        });
        partitions.sort_by_cached_key(|partition| partition.last_listed());
        partitions.truncate(if is_flushing { RELISTED_IN_A_FLUSH } else { RELISTED_A_BEAT });
        partitions
    }

    /// A directory that cannot be read may belong to any topic, so then no topic's lag is known.
    pub fn reports(&self) -> Vec<PartitionReport> {
        let mut reports: Vec<_> = self.partitions.values().map(Replica::report).collect();
        reports.iter_mut().filter(|_| !self.errors.is_empty()).for_each(|report| report.lag = None);
        reports
    }

    pub fn bytes_by_log_dir(&self) -> BTreeMap<PathBuf, u64> {
        let mut bytes = BTreeMap::<PathBuf, u64>::new();
        for Replica { dir, .. } in self.partitions.values() {
            let log_dir = dir.path.parent().unwrap_or(&dir.path).to_owned();
            *bytes.entry(log_dir).or_default() += dir.segments.iter().map(|segment| segment.size).sum::<u64>();
        }
        bytes
    }
}

/// From the last listing. One that needs no `.meta` is there even after the deadline.
pub async fn known_lineage(
    node: &Node,
    partition: &Arc<Partition>,
    history: &Epochs,
    deadline: Instant,
) -> Option<Arc<Lineage>> {
    partition.last_listed()?;
    timeout_at(deadline, node.reader.lineage(partition, partition.known(), history)).await.ok()?.ok()
}

impl Replica {
    /// The first offset that the broker has, and has not deleted.
    pub fn start(&self) -> i64 {
        self.dir.segments.first().map(|first| first.base_offset).max(self.dir.log_start).unwrap_or(0)
    }

    pub fn is_committed(&self, until: i64) -> bool {
        self.dir.high_watermark.is_none_or(|high_watermark| until <= high_watermark)
    }

    fn archived_from(&self, offset: i64) -> i64 {
        let offset = offset.max(self.start());
        self.archived.as_ref().map_or(offset, |archived| archived.complete_until(offset))
    }

    /// Committed or not.
    pub fn pending(&self) -> Vec<Pending> {
        let mut pending = Vec::new();
        let mut from = i64::MIN;
        for (segment, next) in self.dir.segments.iter().zip(self.dir.segments.iter().skip(1)) {
            if from <= segment.base_offset {
                from = self.archived_from(segment.base_offset);
            }
            if from < next.base_offset && segment.size > 0 {
                let bytes = segment.size;
                let modified_ms = segment.modified_ms;
                pending.push(Pending { offsets: from..next.base_offset, bytes, modified_ms });
            }
        }
        pending
    }

    pub fn report(&self) -> PartitionReport {
        let pending = self.pending();
        let now_ms = runtime::now_ms();
        let mut lag = v1::Lag::default();
        for segment in pending.iter().filter(|segment| self.is_committed(segment.offsets.end)) {
            lag.offsets += segment.offsets.end.abs_diff(segment.offsets.start);
            lag.bytes += segment.bytes;
            lag.age_ms = lag.age_ms.max(now_ms.saturating_sub(segment.modified_ms).max(0) as u64);
        }
        let (closed_until, active_bytes) =
            self.dir.segments.last().map_or((0, 0), |last| (last.base_offset, last.size));
        // Another replica may have rolled further.
        let tail_from = self.archived_from(closed_until);
        let has_tail = tail_from == closed_until || self.dir.high_watermark.is_none_or(|end| tail_from < end);
        PartitionReport {
            name: (&self.dir.id).into(),
            start: self.start(),
            closed_until,
            high_watermark: self.dir.high_watermark,
            lag: self.archived.is_some().then_some(lag),
            unarchived_from: pending.first().map_or(tail_from, |first| first.offsets.start),
            unarchived_bytes: pending.iter().map(|segment| segment.bytes).sum::<u64>()
                + if has_tail { active_bytes } else { 0 },
        }
    }
}
