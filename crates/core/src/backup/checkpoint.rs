//! The stored form of a checkpoint, which holds everything about a cluster at one time except its records.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coldlog_format::kafka::{ClusterId, Offset, PartitionId, Topic, Uuid};
use serde::{Deserialize, Serialize};

use crate::policy::RetentionLimits;

/// A cluster's topics, offsets, ACLs and quotas.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The cluster's id.
    pub cluster: ClusterId,
    /// The topics, except Kafka's internal ones.
    pub topics: Vec<TopicState>,
    /// The topics that earlier checkpoints had, for as long as the archive may have their records.
    pub deleted_topics: Vec<DeletedTopic>,
    /// The probes, oldest first. Probe `n` was taken after each partition's `ends[n]` and before its `ends[n + 1]`.
    pub probes: Vec<Probe>,
    /// The access control entries.
    pub acls: Vec<Acl>,
    /// The client quotas.
    pub quotas: Vec<Quota>,
    /// A sentence for each part that the brokers did not reveal.
    pub omissions: Vec<String>,
}

/// One topic of a checkpoint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TopicState {
    /// The topic's name.
    pub name: Topic,
    /// The topic's id.
    pub id: Uuid,
    /// The lowest number of replicas among its partitions.
    pub replicas: usize,
    /// The topic's settings.
    pub settings: TopicSettings,
    /// The offsets of each partition, or `None` for a partition whose leader did not answer.
    pub partitions: Vec<Option<PartitionOffsets>>,
}

/// A topic's settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicSettings {
    /// The settings that were made on the topic itself.
    pub overrides: BTreeMap<String, String>,
    /// The values of [`Self::DECISIVE`], wherever they come from.
    pub effective: BTreeMap<String, String>,
}

/// The offsets of one partition.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PartitionOffsets {
    /// The log start.
    pub start: Offset,
    /// The last stable offset, which was read before `ends`.
    pub stable: Offset,
    /// The high watermark before the first probe, and after each probe.
    pub ends: Vec<Offset>,
}

/// A topic that the cluster no longer has.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DeletedTopic {
    /// The topic's name.
    pub name: Topic,
    /// The topic's id.
    pub id: Uuid,
    /// The number of its partitions.
    pub partitions: usize,
    /// Its last settings.
    pub settings: TopicSettings,
    /// The time of the last checkpoint that has the topic.
    pub last_checkpoint_ms: i64,
}

/// What the coordinators said between two readings of the high watermarks.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// The transactional producers whose markers were not being written, either before or after `groups` was read.
    pub steady_producers: BTreeSet<i64>,
    /// The transactional producers whose markers were being written.
    pub ending_producers: BTreeSet<i64>,
    /// False if some broker did not list its transactions.
    pub has_all_producers: bool,
    /// The consumer groups' offsets.
    pub groups: GroupOffsets,
}

/// The committed offsets of each consumer group, by the group's id.
pub type GroupOffsets = BTreeMap<String, Vec<GroupOffset>>;

/// A consumer group's committed offset in one partition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupOffset {
    /// The topic.
    pub topic: Topic,
    /// The partition's number.
    pub partition: i32,
    /// The next offset that the group reads.
    pub offset: Offset,
    /// The text that the consumer committed with the offset.
    pub metadata: String,
}

/// An access control entry. The numbers are those of Kafka's protocol.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    /// The kind of resource, such as a topic or a group.
    pub resource_type: i8,
    /// The resource's name, or a prefix of it.
    pub resource_name: String,
    /// Whether the name is literal or a prefix.
    pub pattern_type: i8,
    /// The user.
    pub principal: String,
    /// The client's address, or `*`.
    pub host: String,
    /// The operation.
    pub operation: i8,
    /// Whether the operation is allowed or denied.
    pub permission_type: i8,
}

/// The quotas of one user, client id or address, or of a combination of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    /// The name for each type of entity, or `None` for the default of that type.
    pub entity: BTreeMap<String, Option<String>>,
    /// The quotas by name.
    pub values: BTreeMap<String, f64>,
}

impl TopicSettings {
    /// The settings that decide which records a topic keeps. They must survive a restore even if they were defaults.
    pub const DECISIVE: [&str; 5] =
        ["cleanup.policy", "delete.retention.ms", "remote.storage.enable", "retention.bytes", "retention.ms"];

    /// Returns a limit, or `None` if it is unknown or turned off.
    fn limit(&self, name: &str) -> Option<u64> {
        self.effective.get(name)?.parse().ok()
    }

    fn has_cleanup_policy(&self, policy: &str) -> bool {
        self.effective.get("cleanup.policy").is_some_and(|all| all.split(',').any(|each| each.trim() == policy))
    }

    /// Returns true if the log cleaner compacts the topic.
    pub fn is_compacted(&self) -> bool {
        self.has_cleanup_policy("compact")
    }

    /// Returns true if Kafka tiers the topic.
    pub fn is_tiered(&self) -> bool {
        self.effective.get("remote.storage.enable").is_some_and(|value| value == "true")
    }

    /// Returns how long compaction keeps tombstones and transaction markers.
    pub fn delete_retention(&self) -> Duration {
        Duration::from_millis(self.limit("delete.retention.ms").unwrap_or(0))
    }

    /// Returns the limits beyond which Kafka deletes the topic's records.
    pub fn retention(&self) -> RetentionLimits {
        let limit = |name| self.limit(name).filter(|_| self.has_cleanup_policy("delete"));
        RetentionLimits { age: limit("retention.ms").map(Duration::from_millis), bytes: limit("retention.bytes") }
    }

    /// Returns those limits as far as they apply to a backup. Kafka measures a compacted log without its history, so
    /// that size would expire keys that Kafka still has.
    pub fn retention_of_copies(&self) -> RetentionLimits {
        let kafka = self.retention();
        RetentionLimits { bytes: kafka.bytes.filter(|_| !self.is_compacted()), ..kafka }
    }
}

impl Checkpoint {
    /// Returns each partition of the current and the deleted topics, with its topic's settings.
    pub fn all_partitions(&self) -> impl Iterator<Item = (PartitionId, &TopicSettings)> {
        let current = self.topics.iter().map(|topic| (&topic.name, topic.id, topic.partitions.len(), &topic.settings));
        let deleted =
            self.deleted_topics.iter().map(|topic| (&topic.name, topic.id, topic.partitions, &topic.settings));
        current.chain(deleted).flat_map(|(topic, topic_id, count, settings)| {
            (0..count as i32).map(move |number| (PartitionId { topic: topic.clone(), topic_id, number }, settings))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_limit_never_expires_the_history_of_a_compacted_topic() {
        for (policy, age, bytes) in [("delete", true, true), ("compact,delete", true, false), ("compact", false, false)]
        {
            let effective = [("cleanup.policy", policy), ("retention.ms", "1"), ("retention.bytes", "1")];
            let effective = effective.map(|(name, value)| (name.into(), value.into())).into();
            let limits = TopicSettings { effective, ..TopicSettings::default() }.retention_of_copies();
            assert_eq!((limits.age.is_some(), limits.bytes.is_some()), (age, bytes), "{policy}");
        }
    }
}
