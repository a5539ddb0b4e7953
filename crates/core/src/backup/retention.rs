//! Deletes a backup's copies once Kafka has tiered their records, or once they have expired.

use std::sync::Arc;

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{Offset, epochs::Epochs},
    segment::{DeleteReason, Entry, Origin},
};

use crate::{
    index::{IndexView, Partition},
    maintenance::{delete_all, enforce_limits},
    node::Node,
    policy::RetentionLimits,
};

/// Returns true if the policy can keep records that Kafka's retention deletes, so that a tiered record needs a copy of
/// the backup's own.
pub fn keeps_longer_than_kafka(policy: RetentionLimits, kafka: RetentionLimits) -> bool {
    let is_longer = kafka.age.is_some_and(|kafka| policy.age.is_none_or(|policy| policy > kafka));
    let is_larger = kafka.bytes.is_some_and(|kafka| policy.bytes.is_none_or(|policy| policy > kafka));
    policy.is_set() && (is_longer || is_larger)
}

/// Applies retention to a partition whose topic has these limits in Kafka, or had them when it was deleted. `view` must
/// come from a recent full listing.
pub async fn apply_retention(
    node: &Node,
    partition: &Arc<Partition>,
    view: Arc<IndexView>,
    kafka: RetentionLimits,
) -> Result<()> {
    let archive = &node.archive;
    if view.is_deleted() || view.copies().iter().all(|copy| !copy.key.is_from_backup()) {
        return Ok(());
    }
    let policy = archive.setup.policy(&partition.id.topic).retention;
    if !keeps_longer_than_kafka(policy, kafka) && view.plugin_segments().next().is_some() {
        let history = &node.reader.lineage(partition, view.clone(), &Epochs::default()).await?.history;
        let first = view.first_tiered(history).unwrap_or(Offset::MAX);
        let tiered_until = view.tiered_until(history, first..Offset::MAX);
        // Kafka does not have the records that an election replaced or that it deleted, so they stay until they expire.
        let is_tiered = |entry: &&Entry| {
            let key = entry.key;
            key.is_from_backup()
                && first <= key.start
                && key.end <= tiered_until
                && history.epoch_at(key.end - 1) == Some(key.last_epoch)
        };
        let keys = view.live().filter(is_tiered).map(|entry| entry.key).collect();
        delete_all(archive, partition, keys, DeleteReason::Trimmed).await?;
    }
    let view = partition.cached_view();
    match policy.is_set() {
        true => {
            enforce_limits(archive, &node.reader, partition, view, policy, |entry| entry.origin == Origin::Plugin).await
        }
        // The topic's limits say nothing about the copies that an operator made with `tier`.
        false => {
            enforce_limits(archive, &node.reader, partition, view, kafka, |entry| !entry.key.is_from_backup()).await
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_policy_that_outlasts_one_of_kafkas_limits_keeps_a_second_copy() {
        let limits = |days: Option<u64>, bytes| RetentionLimits { age: days.map(Duration::from_secs), bytes };
        for (policy, kafka, expected) in [
            (limits(None, None), limits(Some(7), None), false),
            (limits(Some(7), None), limits(Some(7), None), false),
            (limits(Some(8), None), limits(Some(7), None), true),
            (limits(Some(8), None), limits(None, None), false),
            (limits(Some(1), None), limits(Some(7), Some(100)), true),
            (limits(None, Some(100)), limits(Some(7), None), true),
        ] {
            assert_eq!(keeps_longer_than_kafka(policy, kafka), expected, "{policy:?} {kafka:?}");
        }
    }
}
