//! Which key holds what.

use std::fmt;

use super::{Entry, IndexName, SegmentKey};
use crate::kafka::{PartitionId, Topic, Uuid};

pub const MARKER: &str = "archive";
/// An empty `<id>-<name>` for each further store, so that a missing one can be named.
pub const STORES: &str = "control/stores/";
pub const FACTS: &str = "control/facts/";
pub const HINTS: &str = "control/hints/";
pub const RECORDS: &str = "control/changes/";
pub const HEARTBEATS: &str = "control/sidecars/";
pub const MIRRORS: &str = "control/mirrors/";
pub const DOCTOR: &str = "control/doctor/";
pub const GROUPS: &str = "groups/";

/// An empty object beside a topic's partition folders in the index. It takes the topic out of listings once it is empty.
pub const TOPIC_DELETED: &str = "deleted";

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
    DataName { start: key.start, id: key.id, attempt, revision: None }.key(partition)
}

pub fn meta(partition: &PartitionId, entry: &Entry) -> String {
    DataName::of(entry)[1].key(partition)
}

/// The name of a `.log` or a `.meta`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DataName {
    pub start: i64,
    pub id: Uuid,
    pub attempt: u64,
    /// None for the `.log`.
    pub revision: Option<u32>,
}

impl DataName {
    /// The `.log` and the `.meta`.
    pub fn of(entry: &Entry) -> [Self; 2] {
        [None, Some(entry.revision)].map(|revision| Self {
            start: entry.key.start,
            id: entry.key.id,
            attempt: entry.attempt,
            revision,
        })
    }

    pub fn is_of(&self, entry: &Entry) -> bool {
        Self::of(entry).contains(self)
    }

    /// Only the exact spelling that `Display` gives.
    pub fn parse(name: &str) -> Option<Self> {
        let mut fields = name.split_once('.')?.0.split('-');
        let start = fields.next()?.parse().ok()?;
        let id = Uuid::from_hex(fields.next()?)?;
        let attempt = u64::from_str_radix(fields.next()?, 16).ok()?;
        let parsed = Self { start, id, attempt, revision: fields.next().and_then(|revision| revision.parse().ok()) };
        (parsed.to_string() == name).then_some(parsed)
    }

    pub fn key(&self, partition: &PartitionId) -> String {
        format!("{}{self}", Tree::Data.partition(partition))
    }
}

impl fmt::Display for DataName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:020}-{}-{:016x}", self.start, self.id.hex(), self.attempt)?;
        match self.revision {
            Some(revision) => write!(f, "-{revision:06}.meta"),
            None => f.write_str(".log"),
        }
    }
}
