//! Which key holds what.

use super::{Entry, IndexName, SegmentKey};
use crate::kafka::{PartitionId, Topic, Uuid};

pub const MARKER: &str = "archive";
/// An empty `<id>-<name>` for each further store, so that a missing one can be named.
pub const STORES: &str = "control/stores/";
pub const DOCTOR: &str = "control/doctor/";

#[derive(Clone, Copy, Debug)]
pub enum Tree {
    Index,
    Data,
}

impl Tree {
    pub fn root(self) -> &'static str {
        match self {
            Self::Index => "index/",
            Self::Data => "data/",
        }
    }

    /// Wrapped, because `.snapshot` is reserved on HDFS and `a.` is unsafe on Azure.
    pub fn topic(self, topic: &Topic) -> String {
        format!("{}_{topic}_/", self.root())
    }

    pub fn topic_id(self, topic: &Topic, id: Uuid) -> String {
        format!("{}{}/", self.topic(topic), id.hex())
    }

    pub fn partition(self, partition: &PartitionId) -> String {
        format!("{}{:010}/", self.topic_id(&partition.topic, partition.topic_id), partition.number)
    }

    pub fn name(self, partition: &PartitionId, name: &IndexName) -> String {
        format!("{}{name}", self.partition(partition))
    }
}

pub fn topic_of(folder: &str) -> Option<Topic> {
    Topic::new(folder.strip_prefix('_')?.strip_suffix("_/")?).ok()
}

pub fn topic_id_of(folder: &str) -> Option<Uuid> {
    Uuid::from_hex(folder.strip_suffix('/')?)
}

pub fn partition_of(folder: &str) -> Option<i32> {
    folder.strip_suffix('/')?.parse().ok().filter(|number| *number >= 0)
}

pub fn log(partition: &PartitionId, key: &SegmentKey, attempt: u64) -> String {
    format!("{}.log", data_stem(partition, key, attempt))
}

pub fn meta(partition: &PartitionId, entry: &Entry) -> String {
    format!("{}-{:06}.meta", data_stem(partition, &entry.key, entry.attempt), entry.revision)
}

fn data_stem(partition: &PartitionId, key: &SegmentKey, attempt: u64) -> String {
    format!("{}{:020}-{}-{attempt:016x}", Tree::Data.partition(partition), key.start, key.id.hex())
}
