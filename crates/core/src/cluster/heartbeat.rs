//! The stored form of a sidecar's heartbeat, which the other sidecars and the commands read.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_api::v1;
use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{Offset, PartitionId, Topic, Uuid},
    segment::layout::HEARTBEATS,
};
use serde::{Deserialize, Serialize};

use super::{Membership, StatusObject};
use crate::{control::ControlState, index::Archive, metrics::ActivityStats};

/// The number of traffic samples that a sidecar keeps. It takes one for each periodic heartbeat.
pub const MAX_TRAFFIC_SAMPLES: usize = 240;

/// Everything that one sidecar reports about itself and its broker.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// The sidecar's name.
    pub name: String,
    /// A random number that changes each time the sidecar starts.
    #[serde(rename = "process")]
    pub run_id: u64,
    /// True if another process has recently written a heartbeat under the same name.
    #[serde(rename = "has_namesake")]
    pub has_name_conflict: bool,
    /// The time at which the heartbeat was built.
    pub at_ms: i64,
    /// The age beyond which this heartbeat no longer shows that the sidecar is running. The sidecar is then `silent`.
    pub silent_after_ms: i64,
    /// True in the last heartbeat before a clean shutdown.
    pub has_stopped: bool,
    /// The version, and a digest of each part of the configuration that all sidecars should share.
    #[serde(rename = "setup")]
    pub config_digests: BTreeMap<String, String>,
    /// The reason why the latest reload of the configuration file was rejected.
    pub config_error: Option<String>,
    /// The reason why this sidecar may not upload to the archive or delete from it.
    pub write_refusal: Option<String>,
    /// The reason why the sidecar cannot write to its disk cache.
    pub cache_error: Option<String>,
    /// The configured stores, by name.
    pub stores: BTreeMap<String, StoreReport>,
    /// The fingerprints of the configured encryption keys, by name.
    #[serde(rename = "keys")]
    pub key_fingerprints: BTreeMap<String, String>,
    /// The number of control commands that the sidecar has applied.
    #[serde(rename = "changes")]
    pub command_count: usize,
    /// The ids of the active pauses of uploads that the sidecar has applied.
    pub pauses: Vec<String>,
    /// The ids of the applied control commands that no later command has superseded. It is `None` in the heartbeat of
    /// an earlier release that does not prune commands.
    #[serde(rename = "changes_in_effect")]
    pub commands_in_effect: Option<BTreeSet<String>>,
    /// The sidecar's upload rate limit in bytes per second, or 0 for none.
    pub upload_rate: u64,
    /// The sidecar's download rate limit in bytes per second, or 0 for none.
    pub download_rate: u64,
    /// The number of uploads that are waiting or running.
    pub running_uploads: u32,
    /// The activity of the whole sidecar.
    #[serde(rename = "tally")]
    pub activity: ActivityStats,
    /// The topics that are in the broker's log dirs or that the sidecar has served, by name.
    pub topics: BTreeMap<String, TopicReport>,
    /// The partitions whose latest upload failed recently.
    #[serde(rename = "failing")]
    pub failing_uploads: Vec<FailingUpload>,
    /// True if the sidecar was started with `--log-dir`.
    pub has_log_dirs: bool,
    /// The first error from the latest read of the log dirs.
    pub log_dir_error: Option<String>,
    /// The partitions in the log dirs, or `None` if the log dirs have not been read recently.
    pub partitions: Option<Vec<PartitionReport>>,
    /// The topics that the broker has. Earlier releases omit this, so use [`Self::broker_topics`].
    #[serde(rename = "held")]
    pub reported_broker_topics: Option<BrokerTopics>,
    /// The cluster's brokers, if the plugin has reported them since the sidecar started.
    pub membership: Option<Membership>,
    /// The file systems that hold the log dirs.
    pub disks: Vec<v1::Disk>,
    /// The sidecar's progress with each flush, by job id.
    #[serde(rename = "jobs")]
    pub flushes: BTreeMap<String, FlushProgress>,
    /// Recent samples of the traffic counters, oldest first.
    pub samples: Vec<TrafficSample>,
}

/// The topics of which a sidecar's broker has a replica.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BrokerTopics {
    /// The id of the broker's cluster, if the sidecar knows it.
    pub cluster: Option<String>,
    /// The ids of the topics.
    pub ids: BTreeSet<String>,
    /// The last time at which the sidecar saw all of the broker's topics, or `None` if it cannot tell.
    pub complete_at_ms: Option<i64>,
}

/// One sidecar's view of a store.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoreReport {
    /// The store's location.
    pub url: String,
    /// The id in the store's marker, once that has been read.
    pub id: Option<u32>,
    /// Whether the latest probe could read the marker. It is `None` before the first probe.
    pub is_up: Option<bool>,
    /// The error of the latest probe.
    pub error: Option<v1::Failure>,
}

/// One sidecar's view of a topic.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TopicReport {
    /// True if the topic's policy enables archiving.
    pub is_enabled: bool,
    /// The name of the store that receives the topic's uploads.
    pub store: String,
    /// The sidecar's activity for this topic.
    #[serde(rename = "tally")]
    pub activity: ActivityStats,
    /// The topic's quota in stored bytes.
    pub quota: Option<u64>,
    /// The stored bytes that count towards the quota, if they are known.
    pub quota_used: Option<u64>,
    /// The time at which the quota paused the topic's uploads, while they are paused.
    pub paused_by_quota_since_ms: Option<i64>,
}

/// A partition id in the form that heartbeats store.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PartitionName {
    /// The topic's name.
    pub topic: String,
    /// The topic's id, as Kafka prints it.
    pub topic_id: String,
    /// The partition's number.
    pub number: i32,
}

/// A partition whose latest upload failed, and the error message. It is stored as an array of two elements.
#[derive(Clone, Serialize, Deserialize)]
pub struct FailingUpload(pub PartitionName, pub String);

/// One replica in a broker's log dirs, compared with the archive.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionReport {
    /// The partition.
    pub name: PartitionName,
    /// The first offset that the replica has.
    #[serde(rename = "start")]
    pub start_offset: Offset,
    /// The base offset of the active segment.
    #[serde(rename = "closed_until")]
    pub active_segment_start: Offset,
    /// The high watermark in the broker's latest checkpoint.
    pub high_watermark: Option<Offset>,
    /// The data in closed segments below the high watermark that is not archived. It is `None` if the amount is
    /// unknown, or if the topic is not archived.
    pub lag: Option<v1::Lag>,
    /// The first local offset that is not known to be archived.
    pub unarchived_from: Offset,
    /// The size of the local segments that are not known to be archived, including the active one.
    pub unarchived_bytes: u64,
    /// The records that are not archived. It is `None` if they are unknown, and in a heartbeat of release 0.1.0.
    pub at_risk: Option<v1::AtRisk>,
    /// True if Kafka does not tier the topic, and nothing else archives it. It is `None` if the sidecar cannot tell.
    pub is_untiered: Option<bool>,
    /// True if Kafka holds closed segments back, because of `remote.copy.lag.ms` or `remote.copy.lag.bytes`.
    pub is_held_back: bool,
}

/// One sidecar's progress with a flush.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FlushProgress {
    /// The time at which the sidecar began to track the flush.
    pub since_ms: i64,
    /// The offsets that are not archived yet. The flush is done on this sidecar when the list is empty.
    #[serde(rename = "left")]
    pub remaining: Vec<UnflushedRange>,
    /// True if unarchived segments were left out because Kafka does not tier their topic.
    #[serde(default)]
    pub has_skipped_untiered: bool,
}

/// The offsets of one replica that a flush is still waiting for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UnflushedRange {
    /// The partition.
    #[serde(rename = "name")]
    pub partition: PartitionName,
    /// The first offset that is not known to be archived.
    #[serde(rename = "from")]
    pub start: Offset,
    /// The offset after the last one that the flush covers.
    #[serde(rename = "until")]
    pub end: Offset,
    /// The size of the local segments in the range that are not archived.
    pub bytes: u64,
    /// True once `end` has been compared with a high watermark that the broker checkpointed after the flush began. The
    /// range then excludes the segments that end above that high watermark.
    #[serde(rename = "is_settled")]
    pub is_end_final: bool,
}

/// The traffic counters of a sidecar at one time. Each counts from the sidecar's start.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrafficSample {
    /// The time of the sample.
    pub at_ms: i64,
    /// The bytes of log that were archived.
    pub uploaded: u64,
    /// The bytes of segments that were read from stores.
    pub downloaded: u64,
    /// The store requests that are priced as reads.
    pub reads: u64,
    /// The store requests that are priced as writes.
    pub writes: u64,
}

impl StatusObject for Heartbeat {
    const PREFIX: &'static str = HEARTBEATS;
    const IS_COMPRESSED: bool = true;

    fn process_name(&self) -> &str {
        &self.name
    }
}

impl Heartbeat {
    /// Returns true if the sidecar has not stopped, and this heartbeat is recent.
    pub fn is_live(&self, now_ms: i64) -> bool {
        !self.has_stopped && now_ms.saturating_sub(self.at_ms) <= self.silent_after_ms
    }

    /// Returns `live`, `silent` or `stopped`.
    pub(crate) fn state_name(&self, now_ms: i64) -> &'static str {
        match self.is_live(now_ms) {
            true => "live",
            false if self.has_stopped => "stopped",
            false => "silent",
        }
    }

    /// Returns the topics that the broker has. An earlier release does not report them, so they are then taken from the
    /// partitions in its log dirs.
    pub fn broker_topics(&self) -> BrokerTopics {
        self.reported_broker_topics.clone().unwrap_or_else(|| BrokerTopics {
            cluster: None,
            ids: self.partitions.iter().flatten().map(|replica| replica.name.topic_id.clone()).collect(),
            complete_at_ms: (self.partitions.is_some() && self.log_dir_error.is_none()).then_some(self.at_ms),
        })
    }

    /// Returns true if the sidecar has applied every command that is in effect in `state`. An earlier release reports
    /// only how many commands it has applied, so the counts are compared instead.
    pub(super) fn has_applied(&self, state: &ControlState) -> bool {
        match &self.commands_in_effect {
            Some(ids) => state.in_effect.is_subset(ids),
            None => self.command_count >= state.commands.len(),
        }
    }

    /// Returns true if the sidecar still acts on a command that has been deleted from the store, and so is not in
    /// `state`.
    pub(super) fn applies_deleted_command(&self, state: &ControlState) -> bool {
        match &self.commands_in_effect {
            Some(ids) => ids.iter().any(|id| !state.commands.contains_key(id)),
            None => self.command_count > state.commands.len(),
        }
    }
}

/// Returns true if control commands may be pruned, because no sidecar of an earlier release can be running.
///
/// An earlier release reports only how many commands it has ever read. After pruning, `status` could no longer tell
/// from that number whether the sidecar is up to date.
pub async fn all_sidecars_support_pruning(archive: &Archive) -> Result<bool> {
    let heartbeats = Heartbeat::read_all(archive).await?;
    let is_upgraded_or_stopped =
        |heartbeat: &Heartbeat| heartbeat.has_stopped || heartbeat.commands_in_effect.is_some();
    let outdated = heartbeats.iter().find(|(_, heartbeat)| !heartbeat.as_ref().is_ok_and(is_upgraded_or_stopped));
    if let Some((name, _)) = outdated {
        tracing::info!("not pruning the history of control commands until sidecar {name} is upgraded or forgotten");
    }
    Ok(outdated.is_none())
}

impl From<&PartitionId> for PartitionName {
    fn from(id: &PartitionId) -> Self {
        Self { topic: id.topic.to_string(), topic_id: id.topic_id.to_string(), number: id.number }
    }
}

impl PartitionName {
    /// Parses the name, or returns `None` if it is not valid.
    pub(crate) fn to_id(&self) -> Option<PartitionId> {
        let topic = Topic::new(&self.topic).ok()?;
        let topic_id = Uuid::parse(&self.topic_id).ok()?;
        (self.number >= 0).then_some(PartitionId { topic, topic_id, number: self.number })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_keeps_its_stored_name() {
        let stored = r#"{
            "name": "a", "process": 1, "has_namesake": true, "at_ms": 2, "silent_after_ms": 3, "has_stopped": true,
            "setup": {"version": "0.1.0"}, "config_error": "b", "write_refusal": "c", "cache_error": null,
            "stores": {"default": {"url": "d", "id": 4, "is_up": true, "error": null}}, "keys": {"main": "e"},
            "changes": 5, "pauses": ["f"], "changes_in_effect": ["f"],
            "upload_rate": 6, "download_rate": 7, "running_uploads": 8, "tally": TALLY,
            "topics": {"t": {
                "is_enabled": true, "store": "default", "tally": TALLY,
                "quota": 9, "quota_used": 10, "paused_by_quota_since_ms": 11
            }},
            "failing": [[NAME, "g"]], "has_log_dirs": true, "log_dir_error": "h",
            "partitions": [{
                "name": NAME, "start": 12, "closed_until": 13, "high_watermark": 14, "lag": null,
                "unarchived_from": 15, "unarchived_bytes": 16, "at_risk": null, "is_untiered": true, "is_held_back": true
            }],
            "held": {"cluster": "i", "ids": ["j"], "complete_at_ms": 17}, "disks": [],
            "membership": {"at_ms": 27, "broker_id": 28, "brokers_with_replicas": [29], "has_metadata_manager": true},
            "jobs": {"k": {
                "has_skipped_untiered": true,
                "since_ms": 18, "left": [{"name": NAME, "from": 19, "until": 20, "bytes": 21, "is_settled": true}]
            }},
            "samples": [{"at_ms": 22, "uploaded": 23, "downloaded": 24, "reads": 25, "writes": 26}]
        }"#
        .replace("NAME", r#"{"topic": "t", "topic_id": "j", "number": 0}"#)
        .replace("TALLY", r#"{"cache_hits": 1, "cache_misses": 2, "last_upload_ms": 3, "last_error": null}"#);
        let heartbeat: Heartbeat = serde_json::from_str(&stored).unwrap();
        assert_eq!(serde_json::to_value(heartbeat).unwrap(), stored.parse::<serde_json::Value>().unwrap());
    }
}
