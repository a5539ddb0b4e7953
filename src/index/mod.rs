//! What is where. The listing of a partition's folder is its index; this module keeps a copy of it in memory.

mod archive;
mod by_epoch;
mod catalog;
mod hints;
mod inventory;
mod lineage;
mod objects;
mod partition;
mod replica;
mod setup;
mod view;

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

pub use archive::Archive;
pub use by_epoch::{ByEpoch, Found};
pub use catalog::ArchivedTopic;
pub use hints::Hints;
pub use inventory::{DataObject, Inventory};
pub use lineage::{Lineage, Span};
pub use partition::Partition;
pub use replica::Replica;
pub use setup::{Setup, Site};
pub use view::View;

use crate::kafka::{PartitionId, Topic, Uuid};

/// At this many, the idle ones are forgotten, and listed again when next asked for.
const MAX_PARTITIONS: usize = 100_000;

pub struct Index {
    pub archive: Arc<Archive>,
    shows_deleted: bool,
    partitions: Mutex<BTreeMap<PartitionId, Arc<Partition>>>,
}

impl Index {
    pub fn new(archive: Arc<Archive>) -> Self {
        Self { archive, shows_deleted: false, partitions: Mutex::default() }
    }

    /// For reading what `keep_deleted` holds: an index that sees no tombstone and no log start.
    pub fn showing_deleted(archive: Arc<Archive>) -> Self {
        Self { shows_deleted: true, ..Self::new(archive) }
    }

    /// Those that have been asked for.
    pub fn known_partitions(&self) -> Vec<Arc<Partition>> {
        self.partitions.lock().values().cloned().collect()
    }

    pub fn known_partitions_of(&self, topic: &Topic) -> Vec<Arc<Partition>> {
        let (first, partitions) =
            (PartitionId { topic: topic.clone(), topic_id: Uuid::ZERO, number: 0 }, self.partitions.lock());
        partitions.range(first..).take_while(|(id, _)| id.topic == *topic).map(|(_, known)| known.clone()).collect()
    }

    /// Sends no request.
    pub fn partition(&self, id: &PartitionId) -> Arc<Partition> {
        let mut partitions = self.partitions.lock();
        if let Some(known) = partitions.get(id) {
            return known.clone();
        }
        if partitions.len() >= MAX_PARTITIONS {
            partitions.retain(|_, partition| Arc::strong_count(partition) > 1);
        }
        let partition = Arc::new(Partition::new(id.clone(), self.archive.clone(), self.shows_deleted));
        partitions.insert(id.clone(), partition.clone());
        partition
    }
}
