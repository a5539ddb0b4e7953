//! What is where. The listing of a partition's prefix is its index; this module keeps a copy of it in memory.

mod admission;
mod archive;
mod broker_state;
mod by_epoch;
mod catalog;
mod cleaned_log;
mod facts;
mod inventory;
mod key_check;
mod lineage;
mod lost_entries;
mod notifications;
mod objects;
mod partition;
mod refusal;
mod replica;
mod setup;
mod stores;
mod view;

use std::{collections::BTreeMap, sync::Arc};

pub use admission::{ArchiveFacts, TAKEOVER_LASTS, WriterAdmission};
pub use archive::Archive;
pub use broker_state::BrokerState;
pub use by_epoch::{ByEpoch, Found};
pub use catalog::ArchivedTopic;
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::{IndexName, PartitionFact},
};
pub use facts::PartitionFacts;
pub use inventory::{DataObject, Inventory};
pub use lineage::{Lineage, SegmentEpochs, Span};
pub use notifications::Hints;
pub use objects::StoredObjects;
use parking_lot::Mutex;
pub use partition::Partition;
pub use refusal::WriteRefusal;
pub use replica::Replica;
pub use setup::{LiveSetup, Setup, Site};
pub use stores::Stores;
pub use view::View;

/// At this many, the idle ones are forgotten, and listed again when next asked for.
const MAX_PARTITIONS: usize = 100_000;

pub struct Index {
    pub archive: Arc<Archive>,
    visibility: Visibility,
    partitions: Mutex<BTreeMap<PartitionId, Arc<Partition>>>,
}

/// What a reader asks to see beyond the current records.
#[derive(Clone, Copy, Default)]
pub struct Visibility {
    /// Ignores tombstones and log starts, to read what `keep_deleted` holds.
    pub deleted: bool,
    /// Ignores the log versions after this one.
    pub log_version: Option<u32>,
    /// Ignores the leader epochs after this one, and the segments that have no other.
    pub leader_epoch: Option<i32>,
}

impl Visibility {
    fn apply(self, name: IndexName) -> Option<IndexName> {
        use IndexName::{Fact, Gone, Live, Start};
        let is_later = |epoch| self.leader_epoch.is_some_and(|last| epoch > last);
        match name {
            Fact(PartitionFact::Epoch { epoch, .. }) if is_later(epoch) => None,
            Live(entry) if is_later(entry.first_epoch) => None,
            Gone(_) | Start(_) | Fact(PartitionFact::Trim(_) | PartitionFact::KafkaStart(_)) if self.deleted => None,
            Fact(PartitionFact::Version { version, .. })
                if self.log_version.is_some_and(|last| version.number > last) =>
            {
                None
            }
            // Segments that were deleted from its start are no gap.
            Fact(PartitionFact::Version { version, cleaned_until, is_partial, .. }) if self.deleted => {
                Some(Fact(PartitionFact::Version { version, start: i64::MAX, cleaned_until, is_partial }))
            }
            name => Some(name),
        }
    }
}

impl Index {
    pub fn new(archive: Arc<Archive>) -> Self {
        Self::showing(archive, Visibility::default())
    }

    /// An index for reading only.
    pub fn showing(archive: Arc<Archive>, visibility: Visibility) -> Self {
        Self { archive, visibility, partitions: Mutex::default() }
    }

    /// Those that have been asked for.
    pub fn known_partitions(&self) -> Vec<Arc<Partition>> {
        self.partitions.lock().values().cloned().collect()
    }

    pub fn known_partitions_of(&self, topic: &Topic) -> Vec<Arc<Partition>> {
        let first = PartitionId { topic: topic.clone(), topic_id: Uuid::ZERO, number: 0 };
        let partitions = self.partitions.lock();
        partitions
            .range(first..)
            .take_while(|(id, _)| id.topic == *topic)
            .map(|(_, partition)| partition.clone())
            .collect()
    }

    /// Sends no request.
    pub fn partition(&self, id: &PartitionId) -> Arc<Partition> {
        let mut partitions = self.partitions.lock();
        if let Some(partition) = partitions.get(id) {
            return partition.clone();
        }
        if partitions.len() >= MAX_PARTITIONS {
            partitions.retain(|_, partition| Arc::strong_count(partition) > 1);
        }
        let partition = Arc::new(Partition::new(id.clone(), self.archive.clone(), self.visibility));
        partitions.insert(id.clone(), partition.clone());
        partition
    }
}
