//! A flush: each sidecar notes the closed segments on its disk when it hears of one, and reports until they are archived.
//!
//! The broker still does the copying. Whatever is not known counts as not done.

use std::collections::BTreeMap;

use coldlog_common::runtime;
use coldlog_format::kafka::epochs::Epochs;
use tokio::time::{Instant, timeout_at};

use super::{
    PATIENCE,
    heartbeat::{Left, PartitionReport, Progress},
    survey::{Replica, Survey, known_lineage},
};
use crate::{
    control::{Action, Record, State},
    node::Node,
};

const LASTS_MS: i64 = 24 * 3600 * 1000;
/// A checkpoint that is written this long after a call covers what was committed at it.
const CHECKPOINT_TAKES_MS: i64 = 1000;

/// By id, with the topic of each.
type Open = BTreeMap<String, Option<String>>;

/// Those for the mirrors, or else those for the sidecars.
pub fn open_jobs(state: &State, mirror: bool) -> Open {
    let now_ms = runtime::now_ms();
    let open = |(id, record): (&String, &Record)| match &record.action {
        Action::Flush { topic, .. } if record.mirror == mirror && !has_expired(record, now_ms) => {
            Some((id.clone(), topic.clone()))
        }
        _ => None,
    };
    state.records.iter().filter_map(open).collect()
}

pub(super) fn has_expired(record: &Record, now_ms: i64) -> bool {
    now_ms.saturating_sub(record.at_ms) > LASTS_MS
}

/// `before` is what was on the disk when it was last looked at.
pub(super) async fn advance(
    node: &Node,
    jobs: &mut BTreeMap<String, Progress>,
    open: &Open,
    before: &[PartitionReport],
    survey: &Survey,
) {
    let now_ms = runtime::now_ms();
    let deadline = Instant::now() + PATIENCE;
    let known = node.control.known();
    jobs.retain(|id, _| open.contains_key(id) || !known.records.contains_key(id));
    for (id, topic) in open.iter().filter(|_| survey.errors.is_empty()) {
        let left = || {
            closed(before, survey.partitions.values())
                .filter(|left| topic.as_ref().is_none_or(|topic| *topic == left.name.topic))
                .collect()
        };
        jobs.entry(id.clone()).or_insert_with(|| Progress { since_ms: now_ms, left: left() });
    }
    let mut flushing = BTreeMap::new();
    for job in jobs.values_mut() {
        for left in &mut job.left {
            let Some(id) = left.name.id() else { continue };
            if !node.archive.policy(&id.topic).enabled {
                left.until = left.from;
            } else if let Some(replica) = survey.partitions.get(&id) {
                follow(left, replica, job.since_ms);
            } else if Instant::now() < deadline {
                // It has been moved away, and its next leader may yet archive it.
                let partition = node.index.partition(&id);
                if let Ok(Ok(_)) = timeout_at(deadline, partition.confirmed_view()).await
                    && let Some(archived) = known_lineage(node, &partition, &Epochs::default(), deadline).await
                {
                    left.from = archived.complete_until(left.from);
                }
            }
            if left.from < left.until {
                flushing.entry(id).and_modify(|until: &mut i64| *until = left.until.max(*until)).or_insert(left.until);
            }
        }
        job.left.retain(|left| left.from < left.until);
    }
    node.control.replace_flushing(flushing);
}

/// With what was unarchived at the last look, since it may have left the disk between the call and now.
fn closed<'a>(before: &[PartitionReport], replicas: impl Iterator<Item = &'a Replica>) -> impl Iterator<Item = Left> {
    let then = before.iter().map(|found| (found.name.clone(), found.unarchived_from, found.closed_until));
    let now = replicas.map(Replica::report).map(|found| (found.name, found.start, found.closed_until));
    let mut closed = BTreeMap::new();
    for (name, from, until) in then.chain(now).filter(|(_, from, until)| from < until) {
        let left = closed.entry(name.clone()).or_insert(Left { name, from, until, ..Left::default() });
        (left.from, left.until) = (left.from.min(from), left.until.max(until));
    }
    closed.into_values()
}

/// Offsets are let off only by a log start that the broker or the archive has recorded, never by their absence.
fn follow(left: &mut Left, replica: &Replica, since_ms: i64) {
    if !left.is_settled && replica.dir.high_watermark_ms >= since_ms + CHECKPOINT_TAKES_MS {
        left.is_settled = true;
        if !replica.is_committed(left.until) {
            let boundaries = replica.dir.segments.iter().map(|segment| segment.base_offset);
            left.until =
                boundaries.filter(|end| replica.is_committed(*end)).max().unwrap_or(replica.start()).min(left.until);
        }
    }
    if let Some(archived) = replica.archived.as_ref().filter(|_| replica.is_confirmed) {
        left.from = archived.complete_until(left.from.max(replica.dir.log_start.unwrap_or(0)));
    }
    let pending = replica.pending().into_iter().filter(|segment| segment.offsets.start < left.until);
    left.bytes = pending.map(|segment| segment.bytes).sum();
}

#[cfg(test)]
mod tests {
    use coldlog_format::{
        kafka::{PartitionId, Topic, Uuid},
        segment::{Entry, IndexName},
    };

    use super::*;
    use crate::{
        index::View,
        log_dir::{PartitionDir, SegmentFile},
    };

    /// With segments of 10 bytes at these offsets, and these archived.
    async fn replica(bases: &[i64], high_watermark: i64, archived: &[(i64, i64)]) -> Replica {
        let view = View::of(archived.iter().map(|&(start, end)| IndexName::Live(Entry::example(start..end, 0, 0))));
        let archived =
            view.lineage(&Epochs::default(), Default::default(), |_| async { unreachable!() }).await.unwrap();
        let dir = PartitionDir {
            cluster: None,
            path: "t-0".into(),
            id: PartitionId { topic: Topic::new("t").unwrap(), topic_id: Uuid::ZERO, number: 0 },
            history: Epochs::default(),
            high_watermark: Some(high_watermark),
            high_watermark_ms: 5000,
            compacted: false,
            log_start: None,
            segments: bases
                .iter()
                .map(|&base_offset| SegmentFile { base_offset, size: 10, modified_ms: 0, inode: 0 })
                .collect(),
        };
        Replica { dir, is_enabled: true, archived: Some(archived), is_confirmed: true }
    }

    /// What is left of offsets 0 to 200, of which the checkpoint had only 150 at the call.
    async fn left(later: Replica, settles: bool) -> (i64, i64, u64) {
        let mut left = closed(&[], [replica(&[0, 100, 200], 150, &[]).await].iter()).next().unwrap();
        follow(&mut left, &later, if settles { 0 } else { 5000 });
        (left.from, left.until, left.bytes)
    }

    #[tokio::test]
    async fn a_segment_is_let_off_only_by_a_checkpoint_from_after_the_call() {
        assert_eq!(left(replica(&[0, 100, 200], 150, &[(0, 100)]).await, false).await, (100, 200, 10));
        assert_eq!(left(replica(&[0, 100, 200], 150, &[(0, 100)]).await, true).await, (100, 100, 0));
        assert_eq!(left(replica(&[0, 100, 200, 300], 300, &[(0, 100)]).await, true).await, (100, 200, 10));
    }

    #[tokio::test]
    async fn a_segment_that_leaves_the_disk_unarchived_is_not_done() {
        assert_eq!(left(replica(&[200], 200, &[]).await, true).await, (0, 200, 0));
        assert_eq!(left(replica(&[200], 200, &[(0, 50), (100, 200)]).await, true).await, (50, 200, 0));
        assert_eq!(left(replica(&[0, 100, 200], 200, &[(100, 200)]).await, true).await, (0, 200, 10));
        let mut trimmed = replica(&[100, 200], 200, &[(100, 200)]).await;
        trimmed.dir.log_start = Some(100);
        assert_eq!(left(trimmed, true).await, (200, 200, 0));
        assert_eq!(left(replica(&[100, 200], 200, &[(100, 200)]).await, true).await, (0, 200, 0));
    }

    #[tokio::test]
    async fn a_partition_that_has_just_left_counts_and_an_old_listing_does_not() {
        let before = [replica(&[0, 100, 200], 200, &[(0, 100)]).await.report()];
        assert_eq!(closed(&before, [].iter()).map(|left| (left.from, left.until)).collect::<Vec<_>>(), [(100, 200)]);
        let stale = Replica { is_confirmed: false, ..replica(&[0, 100, 200], 200, &[(0, 200)]).await };
        assert_eq!(left(stale, true).await, (0, 200, 0));
    }

    #[tokio::test]
    async fn lag_is_what_is_closed_committed_and_in_no_segment_of_any_replica() {
        let report = replica(&[0, 100, 200, 300, 400], 399, &[(0, 150), (200, 300)]).await.report();
        let lag = report.lag.unwrap();
        assert_eq!((lag.offsets, lag.bytes, report.unarchived_from, report.unarchived_bytes), (50, 10, 150, 30));
    }
}
