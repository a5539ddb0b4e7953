//! Deletes whole ranges of a partition. The log start is recorded first, so readers stop at once and a rebuilt index
//! revives nothing. The segments that it covers go afterwards.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use coldlog_common::error::Result;
use coldlog_format::segment::{Entry, IndexName, LogStart, Origin, PartitionFact, Reason, SegmentKey};

use super::delete::{delete_all, is_kept, write_tombstone};
use crate::index::{Archive, Partition, View};

/// Deletes a whole partition on the operator's word, with the plugin's segments.
pub(super) async fn purge_partition(archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
    expire(archive, partition, LogStart::DELETED).await?;
    let keys = partition.known().live().map(|entry| entry.key).collect();
    delete_all(archive, partition, keys, Reason::PartitionDeleted).await
}

/// Moves the log start for a leader. If a later leader takes over meanwhile, its records are not affected.
pub async fn trim(archive: &Archive, partition: &Arc<Partition>, leader_epoch: i32, offset: i64) -> Result<()> {
    let view = partition.fence(partition.view_within(Duration::ZERO).await?, leader_epoch).await?;
    if offset == IndexName::DELETED {
        return expire(archive, partition, LogStart::DELETED).await;
    }
    partition.check_not_deleted(&view)?;
    // A broker may number its leaders apart from the epochs of its records.
    let epoch = view.copies().iter().map(|copy| copy.key.last_epoch).fold(leader_epoch, i32::max);
    drop(view);
    expire(archive, partition, LogStart { offset, epoch }).await
}

/// Moves the log start up, then deletes the segments that it covers, except those whose retention is Kafka's.
pub(super) async fn expire(archive: &Archive, partition: &Arc<Partition>, start: LogStart) -> Result<()> {
    let is_deletion = start == LogStart::DELETED;
    let is_passed = partition.view().await?.facts().trims().iter().any(|it| it.includes(&start) && *it != start);
    let plain = IndexName::Start(start.offset);
    if start.offset > 0 && !is_passed {
        // The plain name alone would hold under every epoch, so the fact that limits it comes first.
        let limit = (!is_deletion).then_some(IndexName::Fact(PartitionFact::Trim(start)));
        for name in limit.into_iter().chain([plain]).filter(|name| !partition.known().knows(name)) {
            partition.record_beside_data(name).await?;
            archive.check().await?;
        }
    }
    if is_deletion {
        archive.mark_topic_deleted(&partition.id.topic, partition.id.topic_id).await?;
    }
    let view = if is_deletion { partition.confirmed_view().await? } else { partition.known() };
    let is_expired = |copy: &Entry| copy.origin != Origin::Plugin && view.facts().is_trimmed(&copy.key);
    let keys = keys_to_delete(archive, partition, &view, is_expired);
    let reason = if view.is_deleted() { Reason::PartitionDeleted } else { Reason::Trimmed };
    drop(view);
    delete_all(archive, partition, keys, reason).await
}

/// Deletes every segment that the plugin stored, because Kafka deleted the topic or switched its tiering off.
pub async fn delete_kafkas_segments(
    archive: &Archive,
    partition: &Arc<Partition>,
    is_topic_deleted: bool,
    keep_if_stored_after_ms: i64,
) -> Result<()> {
    let mut view = partition.confirmed_view().await?;
    if view.since_ms().is_none() {
        return Ok(());
    }
    if is_topic_deleted {
        partition.record_fact(PartitionFact::KafkaStart(LogStart::DELETED)).await?;
        archive.mark_topic_deleted(&partition.id.topic, partition.id.topic_id).await?;
        view = partition.confirmed_view().await?;
    } else if view.kafkas().any(|entry| entry.stored_at_ms > keep_if_stored_after_ms) {
        tracing::warn!(partition = %partition.id, "leaving the segments to Kafka's retention, since tiering is on again");
        return Ok(());
    }
    let keys = keys_to_delete(archive, partition, &view, |copy| copy.origin == Origin::Plugin);
    drop(view);
    if !is_topic_deleted {
        // Tiering may be switched on again before this ends. Kafka then copies from the end of what is left, which
        // therefore must have no gap.
        let mut newest_first = Vec::from_iter(&keys);
        newest_first.sort_by_key(|key| Reverse(key.end));
        for key in newest_first {
            write_tombstone(archive, partition, key, Reason::Kafka).await?;
        }
    }
    delete_all(archive, partition, keys, if is_topic_deleted { Reason::PartitionDeleted } else { Reason::Kafka }).await
}

/// Leaves out the deleted segments that `keep_deleted` holds, for which there is nothing more to do.
pub(super) fn keys_to_delete(
    archive: &Archive,
    partition: &Partition,
    view: &View,
    is_wanted: impl Fn(&Entry) -> bool,
) -> BTreeSet<SegmentKey> {
    let keep_deleted = archive.policy(&partition.id.topic).keep_deleted;
    let is_open = |copy: &&Entry| view.tombstone(&copy.key).is_none_or(|tombstone| !is_kept(tombstone, keep_deleted));
    view.copies().iter().filter(|copy| is_wanted(copy)).filter(is_open).map(|copy| copy.key).collect()
}
