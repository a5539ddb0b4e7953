//! Tracks a sidecar's part of each flush.
//!
//! When a sidecar first sees a flush, it notes the closed segments on its broker's disk. Until those segments are
//! archived, it reports them in its heartbeat and exempts them from rate limits. The flush uploads nothing itself: the
//! broker still starts each upload. Offsets whose state is unknown count as not archived.

use std::{collections::BTreeMap, sync::Arc};

use coldlog_common::runtime;
use coldlog_format::kafka::{Offset, epochs::Epochs};
use tokio::time::{Instant, timeout_at};

use super::{
    broker::REPORT_LIFETIME,
    lag::{LagMeasurement, STEP_TIMEOUT, cached_lineage},
    replica::LocalReplica,
};
use crate::{
    cluster::{FlushProgress, PartitionReport, UnflushedRange},
    control::Control,
    index::{Archive, Index},
    read::Reader,
};

/// If the broker checkpoints its high watermark at least this long after a flush began, the checkpoint covers every
/// offset that was below the high watermark when the flush began.
const CHECKPOINT_MARGIN_MS: i64 = 1000;

/// Updates the progress of the flushes from a measurement of the lag.
pub struct FlushTracker<'a> {
    pub archive: &'a Archive,
    pub index: &'a Index,
    pub reader: &'a Arc<Reader>,
    pub control: &'a Control,
}

impl FlushTracker<'_> {
    /// Starts to track new flushes, drops expired ones, and removes the offsets that have been archived.
    ///
    /// `open` has the id and topic of each open flush, and `previous` has the replicas from the previous measurement.
    pub async fn update(
        &self,
        flushes: &mut BTreeMap<String, FlushProgress>,
        open: &BTreeMap<String, Option<String>>,
        previous: &[PartitionReport],
        measurement: &LagMeasurement,
    ) {
        let now_ms = runtime::now_ms();
        let deadline = Instant::now() + STEP_TIMEOUT;
        let state = self.control.cached_state();
        flushes.retain(|id, _| open.contains_key(id) || !state.commands.contains_key(id));
        for (id, topic) in open.iter().filter(|_| measurement.errors.is_empty()) {
            let ranges = || {
                closed_ranges(previous, measurement.replicas.values())
                    .filter(|range| topic.as_ref().is_none_or(|topic| *topic == range.partition.topic))
                    .collect()
            };
            flushes.entry(id.clone()).or_insert_with(|| FlushProgress {
                since_ms: now_ms,
                remaining: ranges(),
                has_skipped_untiered: false,
            });
        }
        let mut end_offsets = BTreeMap::new();
        for flush in flushes.values_mut() {
            // Tiering may have been turned on just before the flush, so an earlier report counts only if the broker is
            // down.
            let has_current_settings = measurement.tiering_reported_ms >= flush.since_ms + CHECKPOINT_MARGIN_MS
                || now_ms - measurement.tiering_reported_ms > REPORT_LIFETIME.as_millis() as i64;
            for range in &mut flush.remaining {
                let Some(id) = range.partition.to_id() else { continue };
                if !self.archive.setup.policy(&id.topic).enabled {
                    range.end = range.start;
                } else if let Some(replica) = measurement.replicas.get(&id) {
                    shrink_range(range, replica, flush.since_ms);
                    if has_current_settings && range.start < range.end {
                        flush.has_skipped_untiered |= exclude_what_kafka_keeps_local(range, replica);
                    }
                    range.bytes = unarchived_bytes(range, replica);
                } else if Instant::now() < deadline {
                    // The replica has moved to another broker, and the next leader may still archive these offsets.
                    let partition = self.index.partition(&id);
                    if let Ok(Ok(_)) = timeout_at(deadline, partition.confirmed_view()).await
                        && let Some(archived) =
                            cached_lineage(self.reader, &partition, &Epochs::default(), deadline).await
                    {
                        range.start = archived.complete_until(range.start);
                    }
                }
                if range.start < range.end {
                    end_offsets
                        .entry(id)
                        .and_modify(|end: &mut Offset| *end = range.end.max(*end))
                        .or_insert(range.end);
                }
            }
            flush.remaining.retain(|range| range.start < range.end);
        }
        self.control.set_flush_end_offsets(end_offsets);
    }
}

/// Returns the offsets of each replica's closed segments.
///
/// The ranges also include the offsets that were unarchived at the previous measurement. The broker may have deleted
/// those offsets after the flush began, and the flush must still wait for them.
fn closed_ranges<'a>(
    previous: &[PartitionReport],
    replicas: impl Iterator<Item = &'a LocalReplica>,
) -> impl Iterator<Item = UnflushedRange> {
    let earlier =
        previous.iter().map(|report| (report.name.clone(), report.unarchived_from..report.active_segment_start));
    let current = replicas
        .map(LocalReplica::report)
        .map(|report| (report.name, report.start_offset..report.active_segment_start));
    let mut ranges = BTreeMap::new();
    for (partition, offsets) in earlier.chain(current).filter(|(_, offsets)| !offsets.is_empty()) {
        let new = UnflushedRange { partition, start: offsets.start, end: offsets.end, ..UnflushedRange::default() };
        let range = ranges.entry(new.partition.clone()).or_insert(new);
        range.start = range.start.min(offsets.start);
        range.end = range.end.max(offsets.end);
    }
    ranges.into_values()
}

/// Removes the offsets that Kafka does not upload, or holds back on purpose. Returns true if the topic is not tiered.
fn exclude_what_kafka_keeps_local(range: &mut UnflushedRange, replica: &LocalReplica) -> bool {
    // Only a fresh listing of the index shows that `tier` does not archive the topic instead.
    let is_untiered = replica.is_listed_since_flush && replica.is_untiered() == Some(true);
    range.end = if is_untiered { range.start } else { range.end.min(replica.held_back_from.unwrap_or(Offset::MAX)) };
    is_untiered
}

/// Removes the offsets that the flush need not wait for: those that are archived, those below the log start, and those
/// in segments that were not below the high watermark when the flush began at `since_ms`.
///
/// A log start counts only if the broker or the archive has recorded it. Offsets that have merely disappeared from the
/// disk stay in the range.
fn shrink_range(range: &mut UnflushedRange, replica: &LocalReplica, since_ms: i64) {
    if !range.is_end_final && replica.dir.high_watermark_ms >= since_ms + CHECKPOINT_MARGIN_MS {
        range.is_end_final = true;
        if !replica.is_committed(range.end) {
            let boundaries = replica.dir.segments.iter().map(|segment| segment.base_offset);
            let committed_end = boundaries.filter(|end| replica.is_committed(*end)).max();
            range.end = committed_end.unwrap_or(replica.start_offset()).min(range.end);
        }
    }
    if let Some(archived) = replica.archived.as_ref().filter(|_| replica.is_listed_since_flush) {
        range.start = archived.complete_until(range.start.max(replica.dir.log_start.unwrap_or(Offset::ZERO)));
    }
}

fn unarchived_bytes(range: &UnflushedRange, replica: &LocalReplica) -> u64 {
    let segments = replica.unarchived_segments().into_iter().filter(|segment| segment.offsets.start < range.end);
    segments.map(|segment| segment.bytes).sum()
}

#[cfg(test)]
mod tests {
    use coldlog_format::{
        kafka::{PartitionId, Topic, Uuid},
        segment::{Entry, IndexName},
    };

    use super::*;
    use crate::{
        index::IndexView,
        log_dir::{PartitionDir, SegmentFile},
    };

    /// Builds a replica with a segment of 10 bytes at each base offset, and the given archived ranges.
    async fn replica(bases: &[i64], high_watermark: i64, archived: &[(i64, i64)]) -> LocalReplica {
        let view = IndexView::from_names(
            archived.iter().map(|&(start, end)| IndexName::Live(Entry::example(start..end, 0, 0))),
        );
        let archived =
            view.lineage(&Epochs::default(), Default::default(), |_| async { unreachable!() }).await.unwrap();
        let dir = PartitionDir {
            cluster: None,
            path: "t-0".into(),
            id: PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number: 0 },
            history: Epochs::default(),
            high_watermark: Some(Offset(high_watermark)),
            high_watermark_ms: 5000,
            compacted: false,
            log_start: None,
            segments: bases
                .iter()
                .map(|&base_offset| SegmentFile {
                    base_offset: Offset(base_offset),
                    size: 10,
                    modified_ms: 0,
                    inode: 0,
                })
                .collect(),
        };
        LocalReplica { archived: Some(archived), is_listed_since_flush: true, ..LocalReplica::new(dir, true, None) }
    }

    /// Returns the start, end and bytes that remain of a flush of offsets 0 to 200. The checkpointed high watermark
    /// was 150 when the flush began.
    async fn remaining(later: LocalReplica, has_newer_checkpoint: bool) -> (i64, i64, u64) {
        let mut range = closed_ranges(&[], [replica(&[0, 100, 200], 150, &[]).await].iter()).next().unwrap();
        shrink_range(&mut range, &later, if has_newer_checkpoint { 0 } else { 5000 });
        (range.start.0, range.end.0, unarchived_bytes(&range, &later))
    }

    #[tokio::test]
    async fn an_uncommitted_segment_is_dropped_only_after_a_checkpoint_newer_than_the_flush() {
        assert_eq!(remaining(replica(&[0, 100, 200], 150, &[(0, 100)]).await, false).await, (100, 200, 10));
        assert_eq!(remaining(replica(&[0, 100, 200], 150, &[(0, 100)]).await, true).await, (100, 100, 0));
        assert_eq!(remaining(replica(&[0, 100, 200, 300], 300, &[(0, 100)]).await, true).await, (100, 200, 10));
    }

    #[tokio::test]
    async fn a_segment_that_leaves_the_disk_unarchived_is_not_done() {
        assert_eq!(remaining(replica(&[200], 200, &[]).await, true).await, (0, 200, 0));
        assert_eq!(remaining(replica(&[200], 200, &[(0, 50), (100, 200)]).await, true).await, (50, 200, 0));
        assert_eq!(remaining(replica(&[0, 100, 200], 200, &[(100, 200)]).await, true).await, (0, 200, 10));
        let mut trimmed = replica(&[100, 200], 200, &[(100, 200)]).await;
        trimmed.dir.log_start = Some(Offset(100));
        assert_eq!(remaining(trimmed, true).await, (200, 200, 0));
        assert_eq!(remaining(replica(&[100, 200], 200, &[(100, 200)]).await, true).await, (0, 200, 0));
    }

    #[tokio::test]
    async fn a_flush_covers_a_replica_that_just_moved_and_ignores_stale_listings() {
        let previous = [replica(&[0, 100, 200], 200, &[(0, 100)]).await.report()];
        assert_eq!(
            closed_ranges(&previous, [].iter()).map(|range| (range.start.0, range.end.0)).collect::<Vec<_>>(),
            [(100, 200)]
        );
        let stale = LocalReplica { is_listed_since_flush: false, ..replica(&[0, 100, 200], 200, &[(0, 200)]).await };
        assert_eq!(remaining(stale, true).await, (0, 200, 0));
    }

    #[tokio::test]
    async fn lag_counts_only_closed_committed_unarchived_offsets() {
        let report = replica(&[0, 100, 200, 300, 400], 399, &[(0, 150), (200, 300)]).await.report();
        let lag = report.lag.unwrap();
        assert_eq!(
            (lag.offsets, lag.bytes, report.unarchived_from, report.unarchived_bytes),
            (50, 10, Offset(150), 30)
        );
    }
}
