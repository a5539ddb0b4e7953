//! Deletes ranges of a partition, or the whole partition.
//!
//! The new log start is recorded first, so readers stop seeing the records immediately and a rebuilt index does not
//! bring them back. The segments below it are deleted afterwards. If that step is interrupted, `gc` finishes it.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{LeaderEpoch, Offset},
    segment::{DeleteReason, Entry, IndexName, LogStart, Origin, PartitionFact, SegmentKey},
};

use super::delete::{delete_all, is_kept, write_tombstone};
use crate::index::{Archive, IndexView, Partition};

/// Deletes a whole partition at an operator's request, including the segments that the plugin uploaded.
pub(super) async fn purge_partition(archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
    advance_log_start(archive, partition, LogStart::DELETED).await?;
    let keys = keys_to_delete(archive, partition, &partition.cached_view(), |_| true);
    delete_all(archive, partition, keys, DeleteReason::PartitionDeleted).await
}

/// Advances the log start on behalf of a leader. If a later leader takes over meanwhile, its records are not affected.
pub async fn trim_for_leader(
    archive: &Archive,
    partition: &Arc<Partition>,
    leader_epoch: LeaderEpoch,
    offset: Offset,
) -> Result<()> {
    let view = partition.fence(partition.view_within(Duration::ZERO).await?, leader_epoch).await?;
    if offset == IndexName::DELETED {
        return advance_log_start(archive, partition, LogStart::DELETED).await;
    }
    partition.check_not_deleted(&view)?;
    // A broker's leader epochs may be numbered independently of the epochs in its records. The log start gets the
    // highest of both, so that it applies to every archived segment.
    let epoch = view.copies().iter().map(|copy| copy.key.last_epoch).fold(leader_epoch, LeaderEpoch::max);
    drop(view);
    advance_log_start(archive, partition, LogStart { offset, epoch }).await
}

/// Advances the log start, and then deletes the segments below it. The plugin's segments stay, because Kafka applies
/// their retention.
pub(super) async fn advance_log_start(archive: &Archive, partition: &Arc<Partition>, start: LogStart) -> Result<()> {
    let is_deletion = start == LogStart::DELETED;
    let is_superseded = partition.view().await?.facts().trims().iter().any(|it| it.includes(&start) && *it != start);
    let plain_start = IndexName::Start(start.offset);
    if start.offset > Offset::ZERO && !is_superseded {
        // The plain log start alone would apply under every epoch, so the fact that limits its epochs is written first.
        let epoch_limit = (!is_deletion).then_some(IndexName::Fact(PartitionFact::Trim(start)));
        for name in epoch_limit.into_iter().chain([plain_start]).filter(|name| !partition.cached_view().contains(name))
        {
            partition.record_beside_data(name).await?;
            archive.stores.check_marker().await?;
        }
    }
    if is_deletion {
        archive.objects.mark_topic_deleted(&partition.id.topic, partition.id.topic_id).await?;
    }
    let view = if is_deletion { partition.confirmed_view().await? } else { partition.cached_view() };
    let is_expired = |copy: &Entry| copy.origin != Origin::Plugin && view.facts().is_trimmed(&copy.key);
    let keys = keys_to_delete(archive, partition, &view, is_expired);
    let reason = if view.is_deleted() { DeleteReason::PartitionDeleted } else { DeleteReason::Trimmed };
    drop(view);
    delete_all(archive, partition, keys, reason).await
}

/// Deletes every segment that the plugin uploaded, because Kafka deleted the topic or disabled its tiering.
///
/// If the topic still exists and a segment was stored after `keep_if_stored_after_ms`, tiering has been enabled again
/// and nothing is deleted.
pub async fn delete_plugin_segments(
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
        archive.objects.mark_topic_deleted(&partition.id.topic, partition.id.topic_id).await?;
        view = partition.confirmed_view().await?;
    } else if view.plugin_segments().any(|entry| entry.stored_at_ms > keep_if_stored_after_ms) {
        tracing::warn!(partition = %partition.id, "not deleting the segments, because tiering was enabled again");
        return Ok(());
    }
    let keys = keys_to_delete(archive, partition, &view, |copy| copy.origin == Origin::Plugin);
    drop(view);
    if !is_topic_deleted {
        // Tiering may be enabled again before this finishes. Kafka then resumes from the end of the remaining segments,
        // so those must have no gap. The newest segments are therefore hidden first.
        let mut newest_first = Vec::from_iter(&keys);
        newest_first.sort_by_key(|key| Reverse(key.end));
        for key in newest_first {
            write_tombstone(archive, partition, key, DeleteReason::Kafka).await?;
        }
    }
    delete_all(
        archive,
        partition,
        keys,
        if is_topic_deleted { DeleteReason::PartitionDeleted } else { DeleteReason::Kafka },
    )
    .await
}

/// Returns the keys of the selected copies, except those that are already deleted and retained by `keep_deleted`.
pub(super) fn keys_to_delete(
    archive: &Archive,
    partition: &Partition,
    view: &IndexView,
    is_selected: impl Fn(&Entry) -> bool,
) -> BTreeSet<SegmentKey> {
    let keep_deleted = archive.setup.policy(&partition.id.topic).keep_deleted;
    let needs_delete =
        |copy: &&Entry| view.tombstone(&copy.key).is_none_or(|tombstone| !is_kept(tombstone, keep_deleted));
    view.copies().iter().filter(|copy| is_selected(copy)).filter(needs_delete).map(|copy| copy.key).collect()
}
