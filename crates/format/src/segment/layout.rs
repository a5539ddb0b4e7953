//! Formats and parses the object keys and prefixes of an archive. docs/internals/format.md shows the whole layout.

use std::fmt;

use super::{BundleId, Entry, IndexName, SegmentKey};
use crate::kafka::{Offset, PartitionId, Topic, Uuid};

/// The key of the marker at the root of each store.
pub const MARKER: &str = "archive";
/// The prefix of the empty `<id>-<name>` objects, one for each named store. Index entries hold only a store's id, so an
/// error about a missing store gets the name from here.
pub const STORES: &str = "control/stores/";
/// The prefix of the facts about the whole archive.
pub const FACTS: &str = "control/facts/";
/// The prefix of the change notifications, which list the partitions whose index has changed.
pub const CHANGE_NOTIFICATIONS: &str = "control/hints/";
/// The prefix of the control commands, such as a pause or a policy override.
pub const CONTROL_COMMANDS: &str = "control/changes/";
/// The prefix of the sidecars' heartbeats.
pub const HEARTBEATS: &str = "control/sidecars/";
/// The prefix of the mirrors' reports.
pub const MIRRORS: &str = "control/mirrors/";
/// The prefix of the backup processes' reports.
pub const BACKUPS: &str = "control/backups/";
/// The prefix of the bundles' manifests.
pub const BUNDLES: &str = "backup/bundles/";
/// An empty object among the manifests, which shows that a backup has run even if it has folded every bundle.
pub const BACKUP_MARKER: &str = "backup/bundles/started";
/// The prefix of the bundles' data objects, in any store.
pub const BUNDLE_DATA: &str = "backup/data/";
/// The prefix of the checkpoints, which hold a cluster's settings and offsets at one time.
pub const CHECKPOINTS: &str = "backup/checkpoints/";
/// The prefix of the requests of `coldlog restore-cluster`, and of the brokers' progress with them.
pub const RESTORES: &str = "restores/";
/// The prefix of the test objects that `coldlog doctor` writes.
pub const DOCTOR: &str = "control/doctor/";
/// The prefix of the offsets that consumer groups commit to the replay endpoint.
pub const GROUPS: &str = "groups/";

/// The name of an empty object beside a topic's partition directories in the index. It hides the topic from listings
/// while the topic has no segments.
pub const TOPIC_DELETED: &str = "deleted";

/// One of the two directory trees that have a directory for each partition.
#[derive(Clone, Copy, Debug)]
pub enum Tree {
    /// The tree of index entries, which is in the default store only.
    Index,
    /// The tree of `.log` and `.meta` objects.
    Data,
}

impl Tree {
    /// Returns the prefix of the whole tree.
    pub fn root(self) -> &'static str {
        match self {
            Self::Index => "index/",
            Self::Data => "data/",
        }
    }

    /// Returns the prefix of all topics with this name. The name is wrapped in `_`, because some valid topic names are
    /// not safe as directory names: HDFS reserves `.snapshot`, and a final dot is unsafe on Azure.
    pub fn topic(self, topic: &Topic) -> String {
        format!("{}_{topic}_/", self.root())
    }

    /// Returns the prefix of one topic.
    pub fn topic_id(self, topic: &Topic, id: Uuid) -> String {
        format!("{}{}/", self.topic(topic), id.hex())
    }

    /// Returns the prefix of a partition.
    pub fn partition(self, partition: &PartitionId) -> String {
        format!("{}{:010}/", self.topic_id(&partition.topic, partition.topic_id), partition.number)
    }

    /// Returns the key of an index name in a partition's directory.
    pub fn name(self, partition: &PartitionId, name: &IndexName) -> String {
        format!("{}{name}", self.partition(partition))
    }
}

/// Parses the name of a topic's directory, including its trailing slash.
pub fn parse_topic_directory(directory: &str) -> Option<Topic> {
    Topic::new(directory.strip_prefix('_')?.strip_suffix("_/")?).ok()
}

/// Parses the name of a topic id's directory, including its trailing slash.
pub fn parse_topic_id_directory(directory: &str) -> Option<Uuid> {
    Uuid::from_hex(directory.strip_suffix('/')?)
}

/// Parses the name of a partition's directory, including its trailing slash.
pub fn parse_partition_directory(directory: &str) -> Option<i32> {
    directory.strip_suffix('/')?.parse().ok().filter(|number| *number >= 0)
}

/// Returns the key of the `.log` object of an upload attempt.
pub fn log(partition: &PartitionId, key: &SegmentKey, attempt: u64) -> String {
    DataName { start: key.start, id: key.id, attempt, revision: None }.key(partition)
}

/// Returns the key of an entry's `.meta` object.
pub fn meta(partition: &PartitionId, entry: &Entry) -> String {
    DataName::of(entry)[1].key(partition)
}

/// Returns the prefix of a partition's key filters, in any store.
pub fn filters(partition: &PartitionId) -> String {
    format!("filters/_{}_/{}/{:010}/", partition.topic, partition.topic_id.hex(), partition.number)
}

/// Returns the key of a bundle's manifest.
pub fn bundle_manifest(id: BundleId) -> String {
    format!("{BUNDLES}{id}")
}

/// Returns the key of a bundle's data object.
pub fn bundle_data(id: BundleId) -> String {
    format!("{BUNDLE_DATA}{id}")
}

/// Returns the key of the object that describes a restored partition's attached history.
pub fn attachment(partition: &PartitionId) -> String {
    format!("{}attachment", Tree::Data.partition(partition))
}

/// The parsed name of a `.log` or `.meta` object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DataName {
    /// The segment's base offset.
    pub start: Offset,
    /// The segment id.
    pub id: Uuid,
    /// The upload attempt that wrote the object.
    pub attempt: u64,
    /// The revision of a `.meta`, or `None` for a `.log`.
    pub revision: Option<u32>,
}

impl DataName {
    /// Returns the names of an entry's `.log` and `.meta`, in that order.
    pub fn of(entry: &Entry) -> [Self; 2] {
        [None, Some(entry.revision)].map(|revision| Self {
            start: entry.key.start,
            id: entry.key.id,
            attempt: entry.attempt,
            revision,
        })
    }

    /// Returns true if this is the name of the entry's `.log` or `.meta`.
    pub fn belongs_to(&self, entry: &Entry) -> bool {
        Self::of(entry).contains(self)
    }

    /// Parses a name. It accepts only the exact spelling that `Display` produces.
    pub fn parse(name: &str) -> Option<Self> {
        let mut fields = name.split_once('.')?.0.split('-');
        let start = fields.next()?.parse().ok()?;
        let id = Uuid::from_hex(fields.next()?)?;
        let attempt = u64::from_str_radix(fields.next()?, 16).ok()?;
        let parsed = Self { start, id, attempt, revision: fields.next().and_then(|revision| revision.parse().ok()) };
        (parsed.to_string() == name).then_some(parsed)
    }

    /// Returns the object's full key.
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
